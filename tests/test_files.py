import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

from megatron_patch.errors import UserError
from megatron_patch.files import free_path, require_free, set_aside, staged_folder, write_text
from tests.storage import full_disk


def test_the_working_directory_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with staged_folder(Path()) as folder:
        (folder / "result").write_text("whole")
        assert not Path("result").exists()
    assert [entry.name for entry in Path().iterdir()] == ["result"]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(4096)),
        lambda path: write_text(path, "x" * 4096),
        lambda path: save_file({"weight": torch.ones(4096)}, path),
        lambda path: torch.save(torch.ones(40960), path.open("wb", buffering=0)),
        lambda path: Tokenizer(BPE({str(number): number for number in range(999)}, [])).save(str(path)),
    ],
    ids=["bytes", "text", "safetensors", "torch", "tokenizers"],
)
def test_a_full_disk_is_a_message_whichever_library_meets_it(tmp_path, write):
    message = f"Cannot make {tmp_path}/out: File too large"
    with pytest.raises(UserError, match=message), full_disk(1000), staged_folder(tmp_path / "out") as folder:
        write(folder / "file")
    assert not list(tmp_path.iterdir())


def test_a_missing_input_is_not_blamed_on_the_output(tmp_path):
    with pytest.raises(FileNotFoundError), staged_folder(tmp_path / "out") as folder:
        shutil.copyfile(tmp_path / "gone", folder / "copy")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_earlier_file_and_names_it(tmp_path):
    write_text(path := tmp_path / "file", "earlier")
    with pytest.raises(OSError, match=f"{path}'"), full_disk(10):
        write_text(path, "x" * 11)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_of_two_writers_to_one_folder_the_first_to_end_wins(tmp_path):
    with pytest.raises(UserError, match="by something else meanwhile"), staged_folder(tmp_path / "out") as slower:
        (slower / "slower").touch()
        with staged_folder(tmp_path / "out") as faster:
            (faster / "faster").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["faster", "out"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("file/out", "not a folder"), ("file/a/b", "not a folder"), ("loop", "not a folder"), ("new/..", "not empty")],
)
def test_a_place_that_cannot_be_used_is_refused_at_once(tmp_path, name, message):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UserError, match=message):
        require_free(tmp_path / name)


def test_the_longest_name_can_be_staged(tmp_path):
    with staged_folder(tmp_path / ("x" * 255)) as folder:
        write_text(folder / ("y" * 255), "whole")
    assert (tmp_path / ("x" * 255) / ("y" * 255)).read_text() == "whole"


def test_a_folder_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, (tmp_path / "out").exists())))
    with staged_folder(tmp_path / "out") as folder:
        (folder / "inner").mkdir()
        (folder / "inner/file").write_text("12")
        (folder / "file").write_text("1")
    assert sorted(synced) == [(1, False), (2, False)]


def test_taken_names_get_numbers(tmp_path):
    for expected in ("a.txt", "a-2.txt", "a-3.txt"):
        (path := free_path(tmp_path / "a.txt")).symlink_to("nowhere")
        assert path.name == expected
    for expected in ("hf.previous", "hf.previous2"):
        (tmp_path / "hf").mkdir()
        assert set_aside(tmp_path / "hf", "previous").name == expected
