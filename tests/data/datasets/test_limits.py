"""Small files that stand for something huge are refused before it is built."""

import io
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import torch

from megatron_patch.data.datasets import foreign, metadataset
from megatron_patch.data.datasets.foreign import decode_file
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.row import RowError
from megatron_patch.errors import UserError
from tests.data.datasets import building


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


OUTSIZED = {
    "repeated text.pkl": pickle.dumps(["x" * 100_000] * 1000),
    "memo index.pkl": b"]r" + struct.pack("<I", 10_000_000) + b".",
    "empty rows.npy": saved(lambda file: np.save(file, np.zeros((5_000_000, 0)))),
    "repeated number.pth": saved(lambda file: torch.save(torch.zeros(1).expand(5_000_000), file)),
    "repeated pixel.pth": saved(lambda file: torch.save(torch.zeros(1).byte().expand(1, 13_000, 13_000), file)),
}


@pytest.mark.parametrize("name", OUTSIZED)
def test_values(name):
    tracemalloc.start()
    try:
        with pytest.raises((RowError, MediaError), match=r"row too large|pixels"):
            decode_file(name, OUTSIZED[name])
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "limit"), [("txt", "MAX_ROW_SIZE"), ("png", "MAX_IMAGE_BYTES")])
def test_an_outsized_file_costs_only_its_sample(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(foreign, limit, 100_000)
    samples = building.captions("a", 3)
    samples["a001"][name] = b"x" * 100_001
    dataset = open_dataset(building.write_tar(tmp_path / "a.tar", samples), "train")
    with pytest.raises(Skip, match=rf"a001: its \.{name} file is larger"):
        dataset.record(1)
    assert [dataset.record(index)[0] for index in (0, 2)] == ["a000", "a002"]
    assert dataset.fingerprint()


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize("text", [ALIASES, "a: &a [*a]", "a: " + "[" * 100 + "]" * 100], ids=["wide", "loop", "deep"])
def test_yaml(tmp_path, text):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(UserError, match="more than 2,000,000 values or 64 levels"):
        open_dataset(tmp_path / "m.yaml", "train")


def test_blends_of_blends(tmp_path, monkeypatch):
    monkeypatch.setattr(metadataset, "_MAX_DATASETS", 50)
    for level in range(30):
        inner = f"{level - 1}.yaml" if level else "data"
        path = building.metadataset(tmp_path / f"{level}.yaml", train={"blend": [{"path": inner}] * 2})
    with pytest.raises(UserError, match="more than 50 datasets"):
        open_dataset(path, "train")


def test_a_range_of_names(tmp_path):
    with pytest.raises(UserError, match="more than 1,000,000 names"):
        open_dataset(tmp_path / "{0..9999999}.tar", "train")
