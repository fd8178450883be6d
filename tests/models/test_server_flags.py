"""The flags that an export prints, as a shell would pass them on."""

import json
import re
import shlex
import shutil

import pytest

from megatron_patch import api
from tests.data.families import patch
from tests.models.tuning.peers import write_peft_adapter
from tests.support import edit_json, train

VIDEO = "video_preprocessor_config.json"


def flags(said, server):
    words = shlex.split(" ".join(re.findall(rf"give {server}: (.*)", said)))
    return {flag: json.loads(value) for flag, value in zip(words[::2], words[1::2], strict=True)}


def exported(model, tmp_path, capsys, format="transformers"):
    api.convert(str(model), tmp_path / "out", format=format)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "stored", "sampling", "pixels"),
    [
        ("qwen2_5_vl", {}, {}, (3136, 50176, 50176 * 384)),
        ("qwen2_vl", {"fps": 0.5, "max_frames": 16}, {"fps": 0.5, "max_frames": 16}, (3136, 50176, 50176 * 8)),
        ("qwen3_vl", {"num_frames": 6}, {"min_frames": 6, "max_frames": 6}, (1024, 50176, 25088)),
    ],
)
def test_qwens_video_settings(noisy_models, tmp_path, capsys, family, stored, sampling, pixels):
    size = {"size": {"shortest_edge": 3136, "longest_edge": 50176}}
    model = patch(shutil.copytree(noisy_models(family), tmp_path / "model"), {VIDEO: size | stored})
    said = exported(model, tmp_path, capsys)
    assert flags(said, "vLLM") == ({"--media-io-kwargs": {"video": sampling}} if sampling else {})
    limits = dict(zip(("min_pixels", "max_pixels", "total_pixels"), pixels, strict=True))
    assert flags(said, "SGLang") == {"--mm-process-config": {"video": sampling | limits}}


def test_a_run_gives_the_video_keys_that_opengvlabs_format_does_not_store(noisy_models, chat_shards, tmp_path, capfd):
    keys = "train.steps=1 data.seq_length=400 data.max_tiles=2 data.video_fps=1 data.video_max_frames=6 lora.rank=20"
    train(noisy_models("internvl_chat"), chat_shards, tmp_path, keys)
    of_model, of_adapter = re.findall(r".*give vLLM.*", said := capfd.readouterr().out)
    assert flags(of_model, "vLLM") == (video := {"--media-io-kwargs": {"video": {"num_frames": 6, "fps": 1}}})
    assert flags(of_adapter, "vLLM") == video | {"--max-lora-rank": 32}
    assert "training changed config.json" in said and "SGLang cannot make tiles of 56 pixels" in said


@pytest.mark.parametrize(("ranks", "expected"), [({}, None), ({"v_proj": 100}, 128)])
def test_the_largest_rank_is_rounded_up_to_one_that_vllm_takes(noisy_models, tmp_path, capsys, ranks, expected):
    settings = {"target_modules": ["q_proj", "v_proj"], "rank_pattern": ranks}
    write_peft_adapter(noisy_models("qwen2_vl"), tmp_path / "adapter", **settings)
    api.convert(str(tmp_path / "adapter"), tmp_path / "out", adapter=True)
    assert flags(capsys.readouterr().out, "vLLM").get("--max-lora-rank") == expected


def test_a_model_that_comes_back_as_it_was_says_what_servers_would_misread(noisy_models, tmp_path, capsys):
    model = shutil.copytree(noisy_models("internvl_chat"), tmp_path / "model")
    edit_json(model / "config.json", select_layer=2, pad2square=True)
    api.convert(str(model), tmp_path / "megatron")
    assert "vLLM" not in capsys.readouterr().out
    api.convert(str(tmp_path / "megatron"), tmp_path / "back")
    assert "another block" in capsys.readouterr().out
    said = exported(tmp_path / "back", tmp_path, capsys, "original")
    assert "another block" not in said and "never pad" in said
