"""Every kind of dataset, from its files to a training step."""

import json
import shutil

import pytest
import yaml

from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.errors import UserError
from tests.data.datasets.building import (
    PAI_YAML,
    captions,
    keys_in_order,
    metadataset,
    pai_sample,
    png,
    prepare,
    typed,
    write_tar,
)
from tests.data.samples import tiny_folder
from tests.support import read_metrics, train, write_shards

KINDS = ("own", "vqa", "captions", "interleaved", "raw", "pai")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Two samples of each kind, behind the file-backed profile msc://store."""
    home = tmp_path_factory.mktemp("msc")
    root = home / "store"
    shutil.move(write_shards(home, rows=2), root / "own")
    vqa = {key: {"png": png(), "json": {"q": "Why?", "a": ["So."]}} for key in "xy"}
    prepare(root / "vqa", typed("VQASample", image="png", context="json[q]", answers="json[a]"), a=vqa)
    prepare(root / "captions", typed("CaptioningSample", image="png", caption="txt"), a=captions("c", 2))
    sequences = {key: {"png": png(), "json": ["Before", f"{key}.png", "after"]} for key in "xy"}
    prepare(root / "interleaved", typed("InterleavedSample", sequence="json"), a=sequences)
    write_tar(root / "raw/deep/a.tar", captions("r", 2))
    prepare(root / "pai", PAI_YAML, a={"x": pai_sample(), "y": pai_sample("<video>?", 0, [4], [0.5])})
    val = {"blend": [{"path": kind, "split_part": "train"} for kind in KINDS]}
    metadataset(root / "all.yaml", train={"blend_epochized": [{"path": kind} for kind in KINDS]}, val=val)
    profile = {"storage_provider": {"type": "file", "options": {"base_path": str(root)}}}
    (home / "msc.yaml").write_text(yaml.safe_dump({"profiles": {"store": profile}}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSC_CONFIG", str(home / "msc.yaml"))
        patch.setenv("MEGATRON_PATCH_CACHE", str(home / "cache"))
        yield root


@pytest.mark.parametrize("name", [*KINDS, "all.yaml", "raw/deep/a.tar", "raw/*/{a,b}.tar"])
def test_a_remote_dataset_equals_the_local_one(store, name):
    files = set(store.rglob("*"))
    remote = open_dataset(f"msc://store/{name}", "train", DataConfig(swap_red_blue=False))
    assert set(store.rglob("*")) == files
    local = open_dataset(store / name, "train", DataConfig(swap_red_blue=False))
    assert keys_in_order(remote, seed=1) == keys_in_order(local, seed=1)
    assert remote.fingerprint() == local.fingerprint()


def test_remote_paths_that_lead_nowhere(store):
    with pytest.raises(UserError, match="MSC_CONFIG"):
        open_dataset("msc://unconfigured/own", "train")
    with pytest.raises(UserError, match="msc://store/gone does not exist"):
        open_dataset("msc://store/gone", "train")


def test_every_kind_trains_in_one_remote_blend_on_two_ranks(store, tmp_path):
    settings = "train.steps=1 train.global_batch_size=12 data.workers=1 data.swap_red_blue=true data.packing=false"
    (step,) = train(tiny_folder(), "msc://store/all.yaml", tmp_path, settings, nproc=2)
    assert step["epoch"] == 1 and not step["skipped"] and step["grad_norm"] > 0
    _, evaluation = read_metrics(tmp_path, having="eval_loss")
    assert {name: each["eval_samples"] for name, each in evaluation["datasets"].items()} == dict.fromkeys(KINDS, 2)


def test_every_real_annotation_file_trains(fixtures, tmp_path):
    """One step of a blend that holds each sample of each file once."""
    inputs = [
        ["llama-factory/mllm_demo.json"],
        ["llama-factory/mllm_video_demo.json"],
        ["internvl/mllm_sft_media_example_data.jsonl"],
        ["internvl/mllm_sft_single_image_example_data.jsonl"],
        ["qwen-vl-finetune/demo/single_images.json", "qwen-vl-finetune/demo/video.json"],
        ["vqav2/questions.json", "vqav2/annotations.json"],
    ]
    samples = 0
    for number, names in enumerate(inputs):
        paths = [fixtures / "data" / name for name in names]
        samples += write_dataset(paths, tmp_path / str(number), max_rejected=0.5, workers=0, progress=False).train
    rejected = [
        json.loads(line) for path in tmp_path.glob("*/rejected.jsonl") for line in path.read_text().splitlines()
    ]
    videos = [row["video"] for row in json.loads((fixtures / "data" / inputs[4][1]).read_bytes())]
    assert all(video in row["reason"] for video, row in zip(videos, rejected, strict=True))

    path = metadataset(tmp_path / "all.yaml", train={"blend_epochized": [{"path": str(n)} for n in range(len(inputs))]})
    settings = f"train.steps=1 train.global_batch_size={samples} data.seq_length=2048 data.max_pixels=3136"
    (step,) = train(tiny_folder(), path, tmp_path / "run", f"{settings} data.packing=false")
    assert step["epoch"] == 1 and not step["skipped"] and step["grad_norm"] > 0
