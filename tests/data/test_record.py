import json
from dataclasses import replace
from unittest.mock import ANY

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.masks import checked_rle, decode_mask, encode_mask
from megatron_patch.data.record import Box, ImageEntry, Mask, Point, Record, Reference, Region, Settings, Turn
from megatron_patch.data.shards.format import read_marker
from tests.data.shards.sharding import GOOD_ROW, add_pictures, read_samples, shard_files, write_rows

FORMAT_1 = (
    b'{"id":"2","source":"rows.jsonl","row":1,"kind":"chat","turns":[{"role":"user","parts":[{"modality":"image"},'
    b'{"modality":"video"},"Who?"]},{"role":"assistant","parts":["Me."]}],'
    b'"images":[{"member":"image0.png","width":10,"height":6}],'
    b'"videos":[{"members":["video0_frame0.png"],"container":false,"width":20,"height":6,"frames":1,"fps":null}],'
    b'"answers":[],"answer_weights":[]}'
)


def test_format_1_is_still_written_byte_for_byte_and_read_whole(tmp_path):
    add_pictures(tmp_path)
    row = {"id": 2, "image": "a.png", "video": ["b.png"], "query": "Who?", "response": "Me."}
    out, _ = shard_files(tmp_path, write_rows(tmp_path / "rows.jsonl", [row]))
    assert read_samples(out)[0]["json"] == FORMAT_1
    assert read_marker(out) == {"format_version": 1, "samples": {"train": 1, "val": 0}, "checksums": ANY}
    _, record = open_dataset(out, "train").record(0)
    assert json.loads(json.dumps(record.to_json())) == json.loads(FORMAT_1)
    out, _ = shard_files(tmp_path, write_rows(tmp_path / "rows.jsonl", [row | {"reasoning_content": "Hm."}, GOOD_ROW]))
    assert read_marker(out)["format_version"] == 2


def test_each_new_field_survives_storage_and_needs_format_2():
    old = Record.from_json(json.loads(FORMAT_1))
    masks = (None, Mask(rle="0"), Mask(polygons=((0, 0, 3, 0, 3, 3),)))
    regions = tuple(Region("1", (0, 0, 1, 1), ("a",), mask, "mug", "handle", crowd=True) for mask in masks)
    for changes in (
        *({"turns": (Turn("user", (part,)),)} for part in (Reference("a"), Box(0, (0, 0, 1, 1)), Point(0, (0, 0)))),
        {"turns": (Turn("assistant", (), "Hm."),)},
        {"videos": (replace(old.videos[0], fps=2, clip=(0, 1)),)},
        {"settings": Settings(augment=False)},
        {"kind": "regions", "regions": regions, "task": "caption", "phrasing": "instances", "absent": ("b",)},
    ):
        record = replace(old, **changes)
        assert Record.from_json(json.loads(json.dumps(record.to_json()))) == record
        assert record.format_version == 2


@pytest.mark.parametrize("seed", range(10))
def test_runs_are_checked_as_pycocotools_writes_them(seed):
    rng = np.random.default_rng(seed)
    height, width = map(int, rng.integers(1, 300, 2))
    pixels = rng.random((height, width)) < rng.choice([0, 0.001, 0.5, 0.999])
    text = coco_masks.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    edges = np.flatnonzero(np.diff(pixels.T.ravel(), prepend=False))
    listed = np.diff([0, *edges, pixels.size]).tolist()
    for counts in (text, listed):
        mask = checked_rle(counts, width, height)
        assert mask == encode_mask(pixels)
        assert (decode_mask(mask, ImageEntry("", width, height)) == pixels).all()
        assert checked_rle(counts, width + 1, height) is None
    for damaged in (text + "P", text + "é", "", [-1, pixels.size + 1], None):
        assert checked_rle(damaged, width, height) is None
