"""Each payload only creates a marker file, and is first shown to do so under the usual reader."""

import io
import json
import pickle
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
from megatron.energon import load_dataset

from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.foreign import decode_file
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.sources.row import RowError
from megatron_patch.errors import UserError
from tests.data.datasets.building import (
    PAI_YAML,
    captions,
    metadataset,
    pai_sample,
    png,
    prepare,
    read_with_energon,
    typed,
    write_tar,
    write_yaml,
)

CAPTIONING = typed("CaptioningSample", image="png", caption="txt")
FOREIGN = {"__module__": "marker_module", "__class__": "CaptioningSample"}


@pytest.fixture
def marker(tmp_path, monkeypatch):
    (tmp_path / "marker_module.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "ran"
    sys.modules.pop("marker_module", None)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def assert_only_theirs_runs(marker, path, message, theirs):
    with pytest.raises(UserError, match=message):
        open_dataset(path, "train", DataConfig(swap_red_blue=False))
    assert not marker.exists()
    with suppress(Exception):
        theirs()
    assert marker.exists()


@pytest.mark.parametrize("prepared", [True, False])
def test_pais_pickles(tmp_path, marker, prepared):
    samples = {"x": pai_sample() | {"jpgs": pickle.dumps([Touch(marker)])}}
    path = prepare(tmp_path / "d", PAI_YAML, a=samples) if prepared else write_tar(tmp_path / "a.tar", samples)
    assert_only_theirs_runs(marker, path, "a pickle names", lambda: pickle.loads(samples["x"]["jpgs"]))


def test_a_mapped_pickle(tmp_path, marker):
    samples = {"x": {"png": png(), "pkl": pickle.dumps(Touch(marker))}}
    path = prepare(tmp_path / "d", typed("CaptioningSample", image="png", caption="pkl"), a=samples)
    assert_only_theirs_runs(marker, path, "a pickle names", lambda: read_with_energon(path))


def test_pickles_inside_other_formats_and_endless_ones(marker):
    tensor_file, array_file, loop = io.BytesIO(), io.BytesIO(), []
    torch.save(Touch(marker), tensor_file)
    np.save(array_file, np.array([Touch(marker)]))
    loop.append(loop)
    for name, content in (("pth", tensor_file.getvalue()), ("npy", array_file.getvalue()), ("pkl", pickle.dumps(loop))):
        with pytest.raises(RowError):
            decode_file(name, content)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample_type": FOREIGN}, "`__module__: marker_module` names code"),
        (FOREIGN, "`__module__: marker_module` names code"),
        ({"decoder": FOREIGN}, "`decoder` cannot be honoured"),
        ({"field_map": None, "sample_loader": "s.py:load", "part_filter": "s.py:parts"}, "`sample_loader` is a script"),
    ],
)
def test_dataset_yaml(tmp_path, marker, change, message):
    path = prepare(tmp_path / "d", CAPTIONING | change, a=captions("a", 1))
    (path / ".nv-meta/s.py").write_text(f"open({str(marker)!r}, 'w').close()")
    assert_only_theirs_runs(marker, path, message, lambda: read_with_energon(path))


def test_a_metadatasets_module(tmp_path, marker):
    path = write_yaml(tmp_path / "m.yaml", FOREIGN | {"splits": {"train": {"path": "d"}}})
    assert_only_theirs_runs(marker, path, "names code", lambda: load_dataset(path))


def test_a_metadatasets_function(tmp_path, marker):
    joiner = {"__module__": "marker_module", "__function__": "join"}
    path = metadataset(tmp_path / "m.yaml", train={"join": [{"path": "d"}], "joiner": joiner})
    assert_only_theirs_runs(marker, path, "`join` cannot be honoured", lambda: load_dataset(path))


def test_other_places_for_code(tmp_path, marker):
    path = prepare(tmp_path / "d", CAPTIONING, a=captions("a", 1))
    function = {"__module__": "marker_module", "__function__": "join"}
    with pytest.raises(UserError, match="`__function__` names code"):
        open_dataset(metadataset(tmp_path / "m.yaml", train={"path": "d"} | function), "train")
    (tmp_path / "tag.yaml").write_text(f"splits: !!python/object/apply:builtins.open [{marker}, w]")
    with pytest.raises(UserError, match="not valid YAML: could not determine a constructor"):
        open_dataset(tmp_path / "tag.yaml", "train")
    info = path / ".nv-meta/.info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | FOREIGN))
    assert (
        len(open_dataset(metadataset(tmp_path / "m.yaml", train={"path": "d", "subflavors": function}), "train")) == 1
    )
    assert not marker.exists()
