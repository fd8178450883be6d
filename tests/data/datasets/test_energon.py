import io
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image

from megatron_patch import open_loader
from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config, TrainConfig
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.media.image import decode_image
from megatron_patch.data.media.pixels import image_tensor
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.tasks.loaders import training_loader
from tests.data.datasets.building import (
    PAI_YAML,
    captions,
    metadataset,
    pai_sample,
    png,
    prepare,
    read_with_energon,
    spelled,
    typed,
    write_tar,
    write_yaml,
)
from tests.data.samples import encoded, picture, tiny_encoder, tiny_folder

CAPTIONING = typed("CaptioningSample", image="png", caption="txt")


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def as_energon_decodes(dataset, index):
    members = dataset.members(index)
    return [image_tensor(members[image.member]) / 255 for image in dataset.record(index)[1].images]


def test_vqa_samples_equal_energons(tmp_path):
    weights = saved(lambda file: np.save(file, np.array([0.25, 0.75])))
    samples = {
        f"q{n}": {"jpg" if n % 2 else "png": png(n), "json": {"q": [f" Why {n}? "], "a": ["é", f"{n}"]}, "npy": weights}
        for n in range(6)
    }
    description = typed("VQASample", image="jpg,png", context="json[q][0]", answers="json[a]", answer_weights="npy")
    halves = dict(list(samples.items())[:3]), dict(list(samples.items())[3:])
    dataset = open_dataset(prepare(tmp_path, description, a=halves[0], b=halves[1]), "train")
    expected = read_with_energon(tmp_path)
    assert len(dataset) == len(expected) == 6
    for index, theirs in enumerate(expected):
        key, record = dataset.record(index)
        assert (key, record.kind, spelled(record)) == (theirs.__key__, "vqa", f"[image]{theirs.context}")
        assert (list(record.answers), list(record.answer_weights)) == (theirs.answers, list(theirs.answer_weights))
        torch.testing.assert_close(as_energon_decodes(dataset, index), [theirs.image])


def test_captions_equal_energons_and_exclusions_hold(tmp_path):
    prepare(tmp_path, CAPTIONING, a=captions("a", 3), b=captions("b", 2), c=captions("c", 2))
    splits = {"split_parts": {"train": ["{a,b,c}.tar"]}, "exclude": ["b.tar", "a.tar/a001"]}
    write_yaml(tmp_path / ".nv-meta/split.yaml", splits)
    dataset = open_dataset(tmp_path, "train")
    with pytest.raises(Skip, match=r"excludes a\.tar/a001"):
        dataset.record(1)
    ours = [dataset.record(index)[1] for index in range(len(dataset)) if index != 1]
    assert [spelled(record) for record in ours] == [f"[image]{each.caption}" for each in read_with_energon(tmp_path)]
    assert {record.kind for record in ours} == {"document"}


def test_interleaved_samples_equal_energons(tmp_path):
    sequence = ["One <image> ", image_tensor(png(1)) / 255, " two", image_tensor(png(2)) / 255]
    samples = {"x": {"pth": saved(lambda file: torch.save(sequence, file))}}
    dataset = open_dataset(prepare(tmp_path, typed("InterleavedSample", sequence="pth"), a=samples), "train")
    (theirs,) = read_with_energon(tmp_path)
    assert dataset.record(0)[1].turns[0].parts[::2] == tuple(theirs.sequence[::2])
    torch.testing.assert_close(as_energon_decodes(dataset, 0), theirs.sequence[1::2])


def test_a_sequence_may_name_its_files(tmp_path):
    samples = {
        "x": {"json": ["x.b.png", "See a.png", "a.png"], "a.png": png(1), "b.png": png(2)},
        "y": {"json": ["gone.png", "Text"]},
        "z": {"json": ["<image>", "Text"], "png": png()},
    }
    dataset = open_dataset(prepare(tmp_path, typed("InterleavedSample", sequence="json"), a=samples), "train")
    assert spelled(dataset.record(0)[1]) == "[image]See a.png[image]"
    assert list(dataset.members(0).values()) == [png(2), png(1)]
    with pytest.raises(Skip, match=r"a\.tar/y.*gone\.png"):
        dataset.record(1)
    with pytest.raises(Skip, match=r"a\.tar/z.*no place for \['png'\]"):
        dataset.record(2)


def test_crude_datasets_follow_the_rules_of_raw_tars(tmp_path):
    crude = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
    dataset = open_dataset(prepare(tmp_path / "a", crude, a=captions("a", 1) | {"b": {"txt": "Lost."}}), "train")
    with pytest.raises(Skip, match="no image"):
        dataset.record(1)
    dataset = open_dataset(
        prepare(tmp_path / "b", crude, a={"x": pai_sample()}), "train", DataConfig(swap_red_blue=True)
    )
    (image,) = dataset.members(0).values()
    assert decode_image(image).getpixel((0, 0))[0] > 200


def test_sizes_are_upright_in_every_format(tmp_path):
    images = []
    for form in ("JPEG", "PNG", "WEBP", "TIFF"):
        for orientation in (1, 3, 5, 6):
            exif = Image.Exif()
            exif[0x0112] = orientation
            images.append(encoded(picture(56, 84), form, exif=exif))
    samples = {str(n): {"jpg": image, "txt": "Caption"} for n, image in enumerate(images)}
    dataset = open_dataset(write_tar(tmp_path / "a.tar", samples), "train")
    sizes = [(image.width, image.height) for n in range(len(images)) for image in dataset.record(n)[1].images]
    assert sizes == [decode_image(image).size for image in images] == ([(56, 84)] * 2 + [(84, 56)] * 2) * 4


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("captioned"), CAPTIONING, a=captions("a", 3))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (typed("OCRSample", image="png", text="txt"), "OCRSample cannot be trained on"),
        (typed("CaptioningSample", image="png"), "where `caption` is"),
        (typed("CaptioningSample", image="png", captions="txt"), "Did you mean caption"),
        (typed("CaptioningSample", image="jpg", caption="txt"), "None of the 3 samples.*asks for jpg"),
        (typed("CaptioningSample", image="txt", caption="txt"), "not the content of an image"),
        (CAPTIONING | {"image_decode": "l8"}, "`image_decode` cannot be honoured"),
        (CAPTIONING | {"subflavors": {"swap_red_blue": True}}, "is for Pai-Megatron-Patch"),
    ],
)
def test_descriptions_that_cannot_be_honoured(captioned, description, message):
    write_yaml(captioned / ".nv-meta/dataset.yaml", description)
    with pytest.raises(UserError, match=message):
        open_dataset(captioned, "train")


def test_older_and_crude_descriptions_read_the_same(captioned):
    older = {
        "__module__": "megatron.energon",
        "__class__": "CaptioningWebdataset",
        "field_map": CAPTIONING["field_map"],
    }
    for description in (older, {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}):
        write_yaml(captioned / ".nv-meta/dataset.yaml", description)
        assert spelled(open_dataset(captioned, "train").record(2)[1]) == "[image]a number 2"


@pytest.fixture(scope="module")
def pai(tmp_path_factory):
    samples = {
        "image": pai_sample(),
        "video": pai_sample("<video>Colour?", 0, [4], [0.25]),
        "untimed": pai_sample("<video>Colour?", 0, [4]),
        "miscounted": pai_sample("<video>Colour?", 0, [4], [0.5, 0.5]),
        "sound": pai_sample() | {"mp3s": pickle.dumps([b"ID3"])},
        "strings": pai_sample() | {"jpgs": pickle.dumps(["/etc/hostname"])},
    }

    return prepare(tmp_path_factory.mktemp("pai"), PAI_YAML, a=samples)


def colours(data, **keys):
    """The strongest channel of the image and of the video, and the videos' times."""
    image, video, untimed = (
        batch for batch, _ in zip(open_loader(data, tiny_folder(), shuffle=False, **keys), range(3), strict=False)
    )
    channels = [int(each.view(len(each), 3, -1).float().mean((0, 2)).argmax()) for each in (image.imgs, video.videos)]
    return channels, video.second_per_grid_ts.tolist() + untimed.second_per_grid_ts.tolist()


def test_pais_time_is_doubled_and_its_colours_swap_on_request(pai, tmp_path):
    for data in (pai, pai / "a.tar"):
        with pytest.raises(UserError, match=r"swaps red and blue.*Set data\.swap_red_blue"):
            colours(data)
    assert colours(pai, swap_red_blue=False) == ([2, 2], [0.5, 1.0])
    swapped = metadataset(tmp_path / "m.yaml", train={"path": str(pai), "subflavors": {"swap_red_blue": True}})
    assert colours(swapped) == ([0, 0], [0.5, 1.0])
    by_key, stored = (
        open_dataset(pai, "train", DataConfig(swap_red_blue=swap)).fingerprint() for swap in (True, False)
    )
    assert open_dataset(swapped, "train").fingerprint() == by_key != stored


@pytest.mark.parametrize(("index", "message"), [(3, "second_per_grid_ts"), (4, "sound"), (5, "not the content")])
def test_pais_faulty_samples_are_skipped_by_name(pai, index, message):
    with pytest.raises(Skip, match=message):
        open_dataset(pai / "a.tar", "train", DataConfig(swap_red_blue=False)).record(index)


def test_one_of_several_captions_is_drawn_for_each_pass(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"x": {"png": png(), "json": {"captions": ["A", "BBBB"]}}})
    key, record = open_dataset(tar, "train").record(0)
    pieces = [tiny_encoder().tokenize(key, record, random.Random(seed))[0] for seed in range(12)]
    decode = tiny_encoder()._inputs.tokenizer.decode
    assert {decode(piece.ids[piece.labelled]) for piece in pieces} == {"A<|endoftext|>", "BBBB<|endoftext|>"}


def test_the_key_swaps_pais_colours_in_training_and_is_refused_elsewhere(pai, tmp_path):
    keys = DataConfig(swap_red_blue=True, shuffle=False, workers=0)
    arguments = (tiny_encoder(4096), Config(data=keys, train=TrainConfig(global_batch_size=1)), lambda _: 1, 0, 1)
    (batch,) = training_loader(pai, *arguments).next_step().batches
    assert batch.image_patches.view(len(batch.image_patches), 3, -1).float().mean((0, 2)).argmax() == 0
    with pytest.raises(UserError, match="has none"):
        training_loader(write_tar(tmp_path / "a.tar", captions("a", 1)), *arguments)
