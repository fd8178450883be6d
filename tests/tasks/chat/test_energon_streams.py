"""Energon's workers, packing, blends and saved state, and the keys of `from_pretrained`."""

import itertools
import pickle
import re
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForImageTextToText

from megatron_patch import ChatTaskEncoder, UserError, open_loader
from tests.data.datasets.building import captions, metadataset, prepare, typed, write_yaml
from tests.data.families import family_folder, patch
from tests.data.samples import exchange, picture, shard, tiny_folder, write_video
from tests.support import ROOT
from tests.tasks.chat.routes import (
    CUT_JPEG,
    MARKS,
    both_routes,
    by_key,
    content,
    documented,
    take,
    train_loader,
    val_loader,
    worker_config,
)

pytestmark = MARKS


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = []
    for copy in range(3):
        image, video = f"{copy}.jpg", f"{copy}.mp4"
        picture(90, 60, copy).save(folder / image)
        write_video(folder / video, [picture(64, 48, seed + copy) for seed in range(12)])
        rows += [
            exchange("<image>What?", "A cat.", images=[image]),
            exchange("<video>", "Moves.", videos=[video]),
            {"image": image, "question": "Which?", "answers": ["a", "bb", "ccc"]},
            {"texts": ["one " * 40, None, "two " * 40, None, "end"], "images": [None, image, None, image, None]},
            exchange("long " * 40, "No."),
        ]
    return shard(folder, rows, val_fraction=0.3)


@pytest.fixture(scope="module")
def blends(shards):
    samples = captions("c", 4) | {"damaged": {"png": CUT_JPEG, "txt": "Lost."}}
    prepare(shards.with_name("captions"), typed("CaptioningSample", image="png", caption="txt"), a=samples)
    entries = [{"path": "shards", "weight": 2}, {"path": "captions"}]
    first = {"__module__": "megatron.energon", "__class__": "Metadataset", "splits": {"train": {"datasets": entries}}}
    repeated = [{"path": "shards"}, {"path": "captions", "repetitions": 2}]
    return {
        "v1": write_yaml(shards.with_name("v1.yaml"), first),
        "v2": metadataset(shards.with_name("v2.yaml"), train={"blend": entries}),
        "epochs": metadataset(shards.with_name("epochs.yaml"), train={"blend_epochized": repeated}),
    }


def chat_encoder(**keys):
    return ChatTaskEncoder.from_pretrained(tiny_folder(), **{"seq_length": 128, **keys})


def augmenting_encoder():
    return ChatTaskEncoder.from_pretrained(family_folder("original"), seq_length=192, augment=True, video_max_frames=4)


def test_new_shards_from_workers(shards):
    batches, encoder = both_routes(shards, workers=2, seq_length=128)
    assert max(map(len, by_key(batches).values())) > 1
    assert any(len(batch.videos) for batch in batches)
    assert list(encoder.skipped) == ["too_long/text"]


def test_one_encoder_augments_training_as_ours_does_and_not_validation(shards):
    keys = {"seq_length": 192, "video_max_frames": 4}
    model = family_folder("original")
    batches, encoder = both_routes(shards, model, augment=True, **keys)
    assert by_key(batches) != by_key(open_loader(shards, model, shuffle=False, repeat=False, **keys))
    training = train_loader(shards, encoder, repeat=False)
    plain = by_key(open_loader(shards, model, "val", shuffle=False, repeat=False, **keys))
    assert by_key(val_loader(shards, encoder)) == plain
    assert by_key(training) == by_key(batches)


def test_two_ranks_share_a_pass_and_the_seed_changes_the_draws(shards):
    def one_pass(**config):
        return by_key(train_loader(shards, augmenting_encoder(), config=worker_config(**config), repeat=False))

    assert one_pass(rank=0, world_size=2) | one_pass(rank=1, world_size=2) == one_pass() != one_pass(seed_offset=1)


def test_validation_starts_again_after_a_skipped_last_sample(tmp_path):
    data = shard(tmp_path, [exchange("?", "Yes."), exchange("long " * 40, "No.")], split="val")
    loader = val_loader(data, chat_encoder())
    assert [len(list(loader)) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("blend", "workers", "packing", "saving"),
    [
        ("v1", 0, None, None),
        ("epochs", 0, 4, None),
        ("v2", 2, None, {"checkpoint_every_sec": 0, "checkpoint_every_min_n_samples": 1}),
        ("v2", 2, 4, None),
    ],
)
def test_saved_state_restores_the_stream(blends, blend, workers, packing, saving):
    def loader():
        sizes = {"batch_size": 2, "shuffle_buffer_size": 3, "packing_buffer_size": packing}
        return train_loader(blends[blend], augmenting_encoder(), workers, saving=saving, **sizes)

    first = loader()
    batches, states = [], {}
    for step, batch in enumerate(itertools.islice(first, 13), 1):
        batches.append(content(batch))
        if step in ((5,) if workers else (2, 3, 4, 5)):
            states[step] = pickle.dumps(first.save_state_rank())
    keys = {key for batch in batches for row in batch["key"] for key in row.split(",")}
    assert {key[0] for key in keys} == {"0", "c"}
    assert any(len(row) > 1 for batch in batches for row in batch["sample_lengths"]) == bool(packing)
    for step, state in states.items():
        second = loader()
        second.restore_state_rank(pickle.loads(state))
        assert [content(batch) for batch in take(second, 13 - step)] == batches[step:]


def test_a_resume_between_a_documents_rows_keeps_its_augmentation(tmp_path):
    picture(90, 60).save(tmp_path / "a.jpg")
    data = shard(tmp_path, [{"text": "<image>".join(["word " * 30] * 5), "images": ["a.jpg"] * 4}])
    first, second = (train_loader(data, augmenting_encoder()) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.restore_state_rank(first.save_state_rank())
    assert list(map(content, take(second, 6))) == list(map(content, take(batches, 6)))


def test_packs_hold_the_rows_of_our_loader(blends):
    encoder = chat_encoder()
    packed = list(train_loader(blends["epochs"], encoder, batch_size=2, packing_buffer_size=6, repeat=False))
    rows = []
    for batch in packed:
        for text, target, lengths in zip(batch.text, batch.target, batch.sample_lengths, strict=True):
            rows += zip(*(each[: sum(lengths)].split(lengths) for each in (text, target)), strict=True)
    ours = open_loader(blends["epochs"], tiny_folder(), shuffle=False, repeat=False, seq_length=128)
    assert sorted((text.tolist(), target.tolist()) for text, target in rows) == sorted(
        (batch.text[0].tolist(), batch.target[0].tolist()) for batch in ours
    )
    assert encoder.skipped == ours.skipped


def test_a_pack_whose_media_all_fail_gives_no_row(blends):
    loader = train_loader(blends["v1"].with_name("captions"), chat_encoder(), packing_buffer_size=1, repeat=False)
    assert sorted(by_key(loader)) == ["c000", "c001", "c002", "c003"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_with_nothing_to_train_on_stops(shards, workers):
    config = worker_config(workers, global_error_handler=lambda *ignored: None)
    with pytest.raises(UserError, match=r"Every sample was skipped.*too_long.*Raise data.seq_length"):
        take(train_loader(shards, chat_encoder(seq_length=2), config=config), 200)


def test_one_bad_sample_of_a_small_dataset_never_adds_up_but_many_do(shards):
    encoder = chat_encoder(max_skipped=0.003)
    assert take(train_loader(shards, encoder, packing_buffer_size=150), 1)
    assert encoder.skipped["too_long/text"] > 20
    with pytest.raises(UserError, match=r"more than data.max_skipped=0.0 allows"):
        list(train_loader(shards, chat_encoder(max_skipped=0), repeat=False))


def test_a_template_that_drops_text_stops_the_stream(shards, tmp_path):
    model = patch(
        shutil.copytree(tiny_folder(), tmp_path / "model"), {"chat_template.json": {"chat_template": "<|im_end|>"}}
    )
    config = worker_config(global_error_handler=lambda *ignored: None)
    with pytest.raises(UserError, match=r"the template is at fault.*model\.chat_template"):
        list(train_loader(shards, ChatTaskEncoder.from_pretrained(model), config=config, repeat=False))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_pixel": 1}, "Unknown key max_pixel. Did you mean max_pixels?"),
        ({"data.seq_length": 9}, "Did you mean seq_length?"),
        ({"lr": 1}, "The keys read here are seq_length, "),
        ({"path": "a"}, "Give the path to get_train_dataset"),
        ({"workers": 2}, "num_workers"),
        ({"shuffle": True}, "shuffle_buffer_size"),
        ({"packing": False}, "packing_buffer_size"),
        ({"seq_length": "long"}, "data.seq_length=long is not valid"),
        ({"max_pixels": True}, "data.max_pixels=True is not valid"),
        ({"seq_length": 1}, "greater than or equal to 2"),
        ({"max_tiles": 2}, "data.max_tiles cannot be used"),
    ],
)
def test_keys_that_are_refused(keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        ChatTaskEncoder.from_pretrained(tiny_folder(), **keys)


def test_the_example_in_the_docs(shards, monkeypatch):
    example = documented("## Energon's loaders")
    assert len(example.splitlines()) <= 10
    monkeypatch.chdir(shards.parent)
    for name, target in {"data/shards": shards, "Qwen/Qwen2-VL-2B-Instruct": tiny_folder()}.items():
        (shards.parent / name).parent.mkdir()
        (shards.parent / name).symlink_to(target)
    exec(example, names := {})
    model = AutoModelForImageTextToText.from_pretrained(tiny_folder())
    with torch.no_grad():
        assert model(**names["batch"].to_transformers()).loss.isfinite()
    assert names["state"].worker_states


def test_the_package_is_lazy_and_the_route_never_imports_megatron_core(shards):
    program = f"""
import sys, megatron_patch
assert "torch" not in sys.modules
from tests.tasks.chat.routes import ChatTaskEncoder, take, train_loader
take(train_loader({str(shards)!r}, ChatTaskEncoder.from_pretrained({str(tiny_folder())!r})), 5)
assert "megatron.core" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_only_one_module_uses_energons_internals():
    sources = (ROOT / "megatron_patch").rglob("*.py")
    users = [path.name for path in sources if re.search(r"(from|import) megatron\.energon\.\w", path.read_text())]
    assert users == ["internals.py"]
