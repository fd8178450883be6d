"""Images of which a plain decoding loses most: few bits in a 16-bit file, several pages, or outsized metadata."""

import io
import json
import random
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, PngImagePlugin, TiffImagePlugin

from megatron_patch import open_loader
from megatron_patch.data.datasets.foreign import record_of_row
from megatron_patch.data.media.pixels import image_tensor
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip
from tests.data.datasets.building import write_tar
from tests.data.families import family
from tests.data.samples import encoded, picture, tiny_folder
from tests.data.shards.sharding import GOOD_ROW, read_samples, records_of, rejection_of, shard_files, write_rows

COLOUR = np.array(picture(56, 56))
GREY = COLOUR[..., 0]
ORIGIN = ("id", "rows", 1)


def deep(levels, depth=12):
    """The same picture with more bits."""
    return levels.astype(np.uint16) << depth - 8 | 1


def grey_file(levels, format="PNG", **options):
    return encoded(Image.fromarray(levels), format, **options)


def by_ffmpeg(levels, codec, format, **options):
    frame = av.VideoFrame(56, 56, format)
    rows = np.zeros((56, frame.planes[0].line_size // 2), ">u2" if format.endswith("be") else "<u2")
    rows[:, : levels[0].size] = levels.reshape(56, -1)
    frame.planes[0].update(rows.tobytes())
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.options, encoder.thread_count = 56, 56, format, options, 1
    return b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))


def with_sbit(png, *bits):
    chunk = b"sBIT" + bytes(bits)
    return png[:33] + struct.pack(">I", len(bits)) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]


def packed_tiff(levels):
    """Two pixels in three bytes."""
    left, right = levels.reshape(-1, 2).T
    strip = np.stack([left >> 4, (left & 15) << 4 | right >> 8, right & 255], axis=1).astype(np.uint8).tobytes()
    tags = {256: 56, 257: 56, 258: 12, 262: 1, 273: 8, 278: 56, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


def read_both_ways(folder, data, bit_depth=None):
    """The depth and the pixels, which are the same from shards and in place."""
    (folder / "scan").write_bytes(data)
    (record,) = records_of(folder, {"image": "scan", **GOOD_ROW}, bit_depth=bit_depth)
    in_place, _ = record_of_row({"image": data, **GOOD_ROW}, ORIGIN, bit_depth=bit_depth)
    depth = record.images[0].bit_depth
    assert in_place.images[0].bit_depth == depth and record.format_version == (3 if depth else 2)
    return depth, image_tensor(data, depth).permute(1, 2, 0).numpy()


def refusals(folder, data):
    (folder / "scan").write_bytes(data)
    with pytest.raises(Skip) as skipped:
        record_of_row({"image": data, **GOOD_ROW}, ORIGIN)
    return rejection_of(folder, {"image": "scan", **GOOD_ROW})["reason"], skipped.value.detail


STATED = {
    "sBIT": (with_sbit(grey_file(deep(GREY)), 12), 12, GREY),
    "sBIT of colours": (with_sbit(by_ffmpeg(deep(COLOUR, 10), "png", "rgb48be"), 10, 10, 10), 10, COLOUR),
    "sBIT, shifted": (with_sbit(grey_file(deep(GREY) << 4), 12), None, GREY),
    "sBIT, shifted and dark": (with_sbit(grey_file(deep(GREY) >> 4 << 4), 12), None, GREY >> 4),
    "BitsPerSample": (packed_tiff(deep(GREY)), 12, GREY),
    "MaxSampleValue": (grey_file(deep(GREY, 14), "TIFF", tiffinfo={281: 16383}), 14, GREY),
    "wrong MaxSampleValue": (grey_file(deep(GREY, 16), "TIFF", tiffinfo={281: 255}), None, GREY),
    "maxval": (b"P5 56 56 4095 " + deep(GREY).astype(">u2").tobytes(), None, GREY),
    "precision": (by_ffmpeg(deep(GREY), "jpeg2000", "gray12le", pred="dwt53"), None, GREY),
    "black": (grey_file(np.zeros((56, 56), np.uint16)), None, 0 * GREY),
    "bright colours": (by_ffmpeg(deep(COLOUR, 16), "png", "rgb48be"), None, COLOUR),
}
OPAQUE = np.full((56, 56), 0xFFFF, np.uint16)
UNSTATED = {
    **{format: (grey_file(deep(GREY), format), GREY) for format in ("PNG", "TIFF", "PPM", "JPEG2000")},
    "colour PNG": (by_ffmpeg(deep(COLOUR), "png", "rgb48be"), COLOUR),
    "colour TIFF": (by_ffmpeg(deep(COLOUR), "tiff", "rgb48le"), COLOUR),
    "colour PPM": (by_ffmpeg(deep(COLOUR), "ppm", "rgb48be"), COLOUR),
    "RGBA": (by_ffmpeg(np.dstack([deep(COLOUR), OPAQUE]), "png", "rgba64be"), COLOUR),
    "grey with opacity": (by_ffmpeg(np.dstack([deep(GREY), OPAQUE]), "png", "ya16be"), GREY),
    "turned": (grey_file(np.rot90(deep(GREY)), "TIFF", tiffinfo={274: 6}), GREY),
}


@pytest.mark.parametrize("name", STATED)
def test_levels_are_scaled_by_the_depth_that_the_file_states(tmp_path, name):
    data, depth, expected = STATED[name]
    found, pixels = read_both_ways(tmp_path, data)
    assert found == depth and (pixels == np.atleast_3d(expected)).all()


@pytest.mark.parametrize("name", UNSTATED)
def test_an_almost_black_picture_needs_its_depth_named(tmp_path, name):
    data, expected = UNSTATED[name]
    assert all("almost black" in each and "--bit-depth" in each for each in refusals(tmp_path, data))
    depth, pixels = read_both_ways(tmp_path, data, bit_depth=12)
    assert depth == 12 and (pixels == np.atleast_3d(expected)).all()


def test_a_named_depth_gives_way_to_a_stated_one_and_never_clips(tmp_path):
    assert read_both_ways(tmp_path, STATED["sBIT"][0], bit_depth=14)[0] == 12
    assert read_both_ways(tmp_path, grey_file(GREY), bit_depth=12)[0] is None
    assert read_both_ways(tmp_path, UNSTATED["PNG"][0], bit_depth=16)[0] is None
    with pytest.raises(Skip, match="beyond the given bit depth of 10"):
        record_of_row({"image": UNSTATED["PNG"][0], **GOOD_ROW}, ORIGIN, bit_depth=10)


def test_a_dark_frame_shares_the_depth_of_its_video(tmp_path):
    frames = [grey_file(deep(GREY)), grey_file(deep(GREY, 16))]
    for number, frame in enumerate(frames):
        (tmp_path / f"{number}.png").write_bytes(frame)
    (record,) = records_of(tmp_path, {"video": ["0.png", "1.png"], **GOOD_ROW})
    assert record.bit_depths == record_of_row({"videos": [frames], **GOOD_ROW}, ORIGIN)[0].bit_depths == {}


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm", "original"])
def test_the_depth_reaches_the_patches_of_images_and_frames(tmp_path, name):
    (tmp_path / "8.png").write_bytes(grey_file(GREY))
    (tmp_path / "12.png").write_bytes(grey_file(deep(GREY)))
    rows = [{"image": file, "video": [file, "8.png"], **GOOD_ROW} for file in ("8.png", "12.png")]
    out, _ = shard_files(tmp_path, write_rows(tmp_path / "rows.jsonl", rows), bit_depth=12)
    encoder, batches = family(name)[1], []
    for sample in read_samples(out):
        (piece,) = encoder.tokenize("key", Record.from_json(json.loads(sample["json"])), random.Random(0))
        batches.append(encoder.collate([encoder.add_pixels(piece, sample)]))
    assert batches[0].image_patches.equal(batches[1].image_patches)
    assert batches[0].video_patches.equal(batches[1].video_patches)


def test_the_key_names_the_depth_of_a_dataset_read_in_place(tmp_path):
    files = {"a": {"png": grey_file(GREY), "txt": "A"}, "b": {"png": grey_file(deep(GREY)), "txt": "A"}}
    first, second = open_loader(write_tar(tmp_path / "0.tar", files), tiny_folder(), repeat=False, bit_depth=12)
    assert first.imgs.equal(second.imgs)


def test_the_depth_outlasts_a_swap_of_colours_and_a_decoded_picture():
    _, members = record_of_row({"image": STATED["sBIT of colours"][0], **GOOD_ROW}, ORIGIN, swap_red_blue=True)
    assert (image_tensor(members["media0"], 10).permute(1, 2, 0).numpy() == COLOUR[..., ::-1]).all()
    with pytest.raises(Skip, match="almost black"):
        record_of_row({"image": Image.fromarray(deep(GREY)), **GOOD_ROW}, ORIGIN)


def several(format):
    return encoded(picture(56, 56), format, save_all=True, append_images=[picture(56, 56, 1)])


def tiff_of(*directories):
    """Each is a side and a NewSubfileType."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for side, kind in directories:
            picture(side, side).save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
    return file.getvalue()


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_no_image(tmp_path, format):
    assert all("several frames. Give it as a video" in each for each in refusals(tmp_path, several(format)))


@pytest.mark.parametrize("directories", [[(56, 0), (28, 0)], [(56, 2), (14, 1), (56, 2)], [(14, 1), (56, 0)]])
def test_several_pages_are_refused_but_those_in_shards_still_decode(tmp_path, directories):
    data = tiff_of(*directories)
    assert all("several pages. Save each page" in each for each in refusals(tmp_path, data))
    assert image_tensor(data).shape[1] == directories[0][0]


@pytest.mark.parametrize("data", [several("MPO"), tiff_of((56, 0), (28, 1), (14, 1), (56, 4))], ids=["MPO", "TIFF"])
def test_previews_and_masks_are_not_pages(tmp_path, data):
    assert np.abs(read_both_ways(tmp_path, data)[1].astype(int) - COLOUR).mean() < 8


@pytest.mark.parametrize("limit", ["MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"])
def test_large_metadata_are_read_up_to_a_limit_that_is_named(tmp_path, monkeypatch, limit):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    data = encoded(Image.fromarray(COLOUR), pnginfo=text, icc_profile=bytes(2**21))
    assert (read_both_ways(tmp_path, data)[1] == COLOUR).all()
    monkeypatch.setattr(PngImagePlugin, limit, 2**20)
    assert all("metadata that unpack to more than" in each for each in refusals(tmp_path, data))
