"""Each kind of dataset gives the same tensors under Energon's loaders as under ours."""

import io
import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from megatron.energon import (
    CaptioningSample,
    Cooker,
    CrudeJsonlDatasetFactory,
    basic_sample_keys,
    prepare_metadataset,
    stateless,
)
from megatron.energon.cli.main import main as energon
from PIL import Image

from megatron_patch import ChatMLSample, ChatTaskEncoder, UserError, open_loader
from megatron_patch.data.energon.internals import EPath
from megatron_patch.data.shards.format import MARKER_NAME
from tests.data.datasets.building import PAI_YAML, metadataset, pai_sample, png, prepare, typed, write_yaml
from tests.data.datasets.test_no_code import Touch
from tests.data.samples import encoded, picture, tiny_folder
from tests.released.stored import RELEASES, expected, unpack
from tests.tasks.chat.routes import CUT_JPEG, MARKS, both_routes, by_key, documented, take, train_loader, val_loader

pytestmark = MARKS
CRUDE = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
CAPTIONING = typed("CaptioningSample", image="png", caption="txt")
VQA = typed("VQASample", image="png", context="json[q]", answers="json[a]", answer_weights="npy")


def described(dataset, description):
    write_yaml(dataset / ".nv-meta/dataset.yaml", description)
    return dataset


def trained_text(encoder, batch):
    return encoder._inputs.tokenizer.decode(batch.target[batch.target >= 0])


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return {release: unpack(release, tmp_path_factory.mktemp(release)) for release in RELEASES.values()}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Its files fit every sample type, so a test only has to describe it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = picture(56, 84).convert("RGBA")
    clear.putalpha(picture(56, 84, 1).convert("L"))
    images = {
        "turned": encoded(picture(56, 84), "JPEG", exif=exif),
        "clear": encoded(clear),
        "grey": encoded(picture(56, 84).convert("L"), "JPEG"),
        "damaged": CUT_JPEG,
        "nothing": b"not a picture",
    }
    weights = io.BytesIO()
    np.save(weights, np.array([1.0, 2.0, 3.0, 0.0]))
    samples = {
        key: {
            "png": image,
            "txt": f"A {key} picture. " * 9,
            "json": {"q": "Is <image> it?", "a": list("abcd"), "parts": ["Before ", "png.png", " after."]},
            "npy": weights.getvalue(),
        }
        for key, image in images.items()
    }
    for key, files in samples.items():
        files["png.png"] = files["png"]
        files["json"]["marked"] = "<image> or <image>?" if key == "grey" else "No marker?"
    samples["bare"] = {"txt": '{"turns": [], "text": "<image>"}'}
    return prepare(tmp_path_factory.mktemp("foreign"), CAPTIONING, a=samples)


@pytest.fixture(scope="module")
def pai(tmp_path_factory):
    root = tmp_path_factory.mktemp("pai")
    samples = {
        "image": pai_sample(),
        "video": pai_sample("<video>Colour?", 0, [4], [0.25]),
        "miscounted": pai_sample("<video>Colour?", 0, [4], [0.5, 0.5]),
        "class": pai_sample() | {"jpgs": pickle.dumps([Counter()])},
    }
    return prepare(root, PAI_YAML, a=samples)


@pytest.mark.parametrize(("release", "name"), [("b8c6f47", "chat"), ("3382108", "chat"), ("3382108", "objects")])
def test_released_shards_give_the_tokens_that_their_release_read(released, release, name):
    root = released[release]
    batches, encoder = both_routes(root / "shards" / name, root / "models/chat")
    assert encoder.counts["stripped_reasoning"] == (name == "objects")
    then = expected(release)["shards"][f"shards/{name}"]["train"]["samples"]
    tokens = {batch.__key__[0]: " ".join(map(str, batch.text[0].tolist())) for batch in batches}
    assert tokens == {sample["key"]: sample["tokens"] for sample in then}


def test_a_meta_files_repeats_hold(released):
    root = released["3382108"]
    batches, _ = both_routes(root / "shards/repeated", root / "models/chat", workers=2)
    assert set(Counter(batch.__key__[0] for batch in batches).values()) == {1, 2}


def test_records_are_never_trained_as_text(released, tmp_path):
    shards = shutil.copytree(released["b8c6f47"] / "shards/chat", tmp_path / "shards")
    (shards / MARKER_NAME).unlink()
    with pytest.raises(UserError, match=r"Every sample was skipped.*not_text"):
        take(train_loader(shards, ChatTaskEncoder.from_pretrained(tiny_folder())), 1)


def test_captions_keep_their_rotation_and_transparency(foreign):
    batches, encoder = both_routes(described(foreign, CAPTIONING), workers=2)
    grids = {batch.__key__[0]: batch.image_thw_grids.tolist() for batch in batches}
    assert grids == {"turned": [[1, 4, 6]], "clear": [[1, 6, 4]], "grey": [[1, 6, 4]]}
    assert encoder.skipped == {"bad_media/image": 1, "bad_media/unknown": 1, "missing_field/unknown": 1}


def test_texts_are_documents_in_several_rows(foreign):
    batches, encoder = both_routes(described(foreign, typed("TextSample", text="txt")), seq_length=64)
    assert len(by_key(batches)["turned"]) == 3
    (bare,) = (batch for batch in batches if batch.__key__ == ["bare"])
    assert trained_text(encoder, bare) == '"turns": [], "text": "<image>"}<|endoftext|>'


def test_a_sequence_finds_files_that_field_map_does_not_name(foreign):
    batches, encoder = both_routes(described(foreign, typed("InterleavedSample", sequence="json[parts]")))
    assert {(trained_text(encoder, batch), len(batch.imgs)) for batch in batches} == {
        ("efore  after.<|endoftext|>", 24)
    }


def test_answers_are_drawn_as_our_loader_draws_them_in_each_pass(foreign):
    encoder = ChatTaskEncoder.from_pretrained(tiny_folder())
    batches = take(train_loader(described(foreign, VQA), encoder), 24)
    assert by_key(batches) == by_key(take(open_loader(foreign, tiny_folder(), shuffle=False), 24))
    assert {trained_text(encoder, batch)[0] for batch in batches} == set("abc")
    assert len({trained_text(encoder, batch) for batch in batches if batch.__key__ == ["grey"]}) > 1
    validation = val_loader(foreign, encoder, split_part="train")
    assert by_key(validation) == by_key(validation) == by_key(batches[:3])


def test_a_question_has_one_place_for_its_image(foreign):
    description = typed("VQASample", image="png", context="json[marked]", answers="txt")
    batches, encoder = both_routes(described(foreign, description))
    assert (len(batches), encoder.skipped["media_mismatch/image"]) == (2, 1)


def test_other_sample_types_are_refused_at_once(foreign):
    with pytest.raises(UserError, match="ImageSample, which cannot be trained on"):
        train_loader(
            described(foreign, typed("ImageSample", image="png")), ChatTaskEncoder.from_pretrained(tiny_folder())
        )


@pytest.mark.parametrize(
    "description",
    [
        PAI_YAML,
        PAI_YAML | {"__module__": "megatron_patch.data.multimodal_dataset"},
        {"sample_type": {"__module__": PAI_YAML["__module__"], "__class__": "ChatMLSample"}}
        | {"field_map": PAI_YAML["field_map"]},
        CRUDE,
    ],
)
def test_pais_shards(pai, description):
    batches, encoder = both_routes(described(pai, description), swap_red_blue=True)
    assert encoder.skipped == {"bad_number/unknown": 1, "refused_pickle/unknown": 1}
    assert [second for batch in batches for second in batch.second_per_grid_ts.tolist()] == [0.5]
    assert strongest_colours(batches) == {0}


def strongest_colours(batches):
    patches = (batch.imgs if len(batch.imgs) else batch.videos for batch in batches)
    return {int(each.view(len(each), 3, -1).float().mean((0, 2)).argmax()) for each in patches}


def test_the_subflavor_wins_over_the_key_and_neither_is_refused(pai, foreign, tmp_path):
    entry = {"path": str(described(pai, PAI_YAML)), "subflavors": {"swap_red_blue": False}}
    assert strongest_colours(both_routes(metadataset(tmp_path / "m.yaml", train=entry), swap_red_blue=True)[0]) == {2}
    with pytest.raises(UserError, match="swaps red and blue"):
        train_loader(pai, ChatTaskEncoder.from_pretrained(tiny_folder()))
    with pytest.raises(UserError, match="has none"):
        train_loader(described(foreign, CAPTIONING), ChatTaskEncoder.from_pretrained(tiny_folder(), swap_red_blue=True))


def as_caption(decode):
    @stateless
    def cook(crude):
        return CaptioningSample(**basic_sample_keys(crude), image=decode(crude["png"]), caption=crude["txt"])

    return cook


def cooking(cook):
    return type("Cooking", (ChatTaskEncoder,), {"cookers": [Cooker(cook)]}).from_pretrained(tiny_folder())


def without_bare(foreign, *others):
    excluded = [f"a.tar/{key}" for key in ("bare", *others)]
    write_yaml(foreign / ".nv-meta/some.yaml", {"split_parts": {"train": ["a.tar"]}, "exclude": excluded})
    return {"split_config": "some.yaml", "repeat": False}


def test_the_cooker_in_the_docs(foreign):
    exec(documented("### Your own cooker"), names := {})
    encoder = names["MyEncoder"].from_pretrained(tiny_folder())
    batches = list(train_loader(described(foreign, CRUDE), encoder, **without_bare(foreign)))
    assert trained_text(encoder, batches[0]) == "A turned picture. " * 9 + "<|im_end|>"
    assert encoder.skipped == {"bad_media/image": 1, "bad_media/unknown": 1}


def test_a_cooker_may_give_energons_types_with_decoded_pictures(foreign):
    ours = by_key(open_loader(described(foreign, CAPTIONING), tiny_folder(), repeat=False))
    options = without_bare(described(foreign, CRUDE), "damaged", "nothing")
    opened = cooking(as_caption(lambda data: Image.open(io.BytesIO(data))))
    assert by_key(train_loader(foreign, opened, **options)) == ours
    levels = cooking(
        as_caption(lambda data: torch.tensor(np.array(Image.open(io.BytesIO(data)).convert("L")))[None] / 255)
    )
    assert by_key(train_loader(foreign, levels, **options))["grey"] == ours["grey"]


def test_a_join_and_json_lines(foreign, tmp_path):
    copies = [shutil.copytree(foreign, tmp_path / name) for name in "ab"]
    for copy in copies:
        described(copy, typed("TextSample", text="txt"))
    joiner = {"__module__": "megatron.energon", "__class__": "TextSample"}
    joined = metadataset(tmp_path / "m.yaml", train={"join": [{"path": "a"}, {"path": "b"}], "joiner": joiner})
    prepare_metadataset(EPath(joined))
    encoder = ChatTaskEncoder.from_pretrained(tiny_folder())
    ours = by_key(open_loader(copies[0], tiny_folder(), repeat=False))
    assert by_key(train_loader(joined, encoder, repeat=False)) == ours

    (lines := tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Q", "answer": "A"}) + "\n")
    CrudeJsonlDatasetFactory.prepare_dataset(lines)
    with pytest.raises(UserError, match="can only be read by a cooker"):
        train_loader(lines, encoder)
    encoder = cooking(stateless(lambda crude: ChatMLSample.from_row(crude, crude["json"])))
    assert trained_text(encoder, take(train_loader(lines, encoder), 1)[0]) == "A<|im_end|>"


@pytest.mark.filterwarnings("ignore")
def test_energon_lint_accepts_released_shards(released):
    lint = CliRunner().invoke(energon, ["lint", str(released["b8c6f47"] / "shards/chat"), "--parallel", "0"])
    assert (lint.exit_code, "100%" in lint.output, "Error" in lint.output) == (0, True, False)


def test_no_pickle_runs(tmp_path):
    """tests/data/datasets/test_no_code.py shows that Energon's own decoder runs this one."""
    marker = tmp_path / "ran"
    samples = {key: {"png": png(), "pkl": pickle.dumps(text)} for key, text in (("x", Touch(marker)), ("y", "Fine."))}
    mapped = typed("CaptioningSample", image="png", caption="pkl")
    dataset = prepare(tmp_path / "d", mapped, a=samples)
    cook = stateless(lambda crude: ChatMLSample.from_row(crude, {"text": crude["pkl"]}))
    own_decoder = {"decoder": {"__module__": "megatron.energon", "__class__": "SampleDecoder"}}
    for description in (mapped, mapped | own_decoder, CRUDE):
        encoder = cooking(cook)
        assert list(by_key(train_loader(described(dataset, description), encoder, repeat=False))) == ["y"]
        assert encoder.skipped == {"refused_pickle/unknown": 1}
    assert not marker.exists()
