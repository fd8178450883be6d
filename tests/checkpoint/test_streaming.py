"""Our readers and writers of tensor files, against torch's and safetensors' own."""

import threading
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save, save_file

from megatron_patch.checkpoint import distributed, streaming
from megatron_patch.checkpoint.distributed import TensorReader, block_at, write_lazily
from megatron_patch.checkpoint.huggingface import SafetensorsFolder, write_tensor_file
from megatron_patch.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
MATRIX = torch.arange(7 * 6.0).view(7, 6)


def write_in_pieces(folder, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_VALUES", 12)
    monkeypatch.setattr(distributed, "FILE_BYTES", 90)
    return write_lazily({"w": MATRIX.to("meta")}, lambda _, piece: MATRIX[piece.offset[0] :][: piece.shape[0]], folder)


def test_torch_reads_what_threads_wrote_in_pieces(tmp_path, monkeypatch):
    summed = write_in_pieces(tmp_path, monkeypatch)
    assert len(summed) > 1
    assert summed == {file: zlib.crc32(file.read_bytes()) for file in tmp_path.glob("*.distcp")}
    dcp.load(loaded := {"w": torch.empty(7, 6)}, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(loaded["w"], MATRIX)
    assert torch.serialization.get_crc32_options()


@pytest.mark.parametrize("writer", ["ours", "torch's", "torch's, by columns"])
def test_any_block_is_read_into_any_tensor(tmp_path, monkeypatch, writer):
    if writer == "ours":
        write_in_pieces(tmp_path, monkeypatch)
    else:
        stored = MATRIX.T.contiguous().T if "columns" in writer else MATRIX
        dcp.save({"before": torch.ones(3), "w": stored}, checkpoint_id=tmp_path, no_dist=True)
    reader = TensorReader(tmp_path)
    for row, column, rows, columns in [(0, 0, 7, 6), (1, 0, 4, 6), (3, 2, 4, 3), (6, 5, 1, 1), (0, 4, 7, 1)]:
        plain = torch.empty(rows, columns)
        for target in (plain, plain.bfloat16(), torch.empty(columns, rows).T, torch.empty(rows, 6)[:, :columns]):
            reader.fill([block_at("w", target.fill_(-1), (7, 6), (row, column))])
            assert torch.equal(target.float(), MATRIX[row : row + rows, column : column + columns])


def test_a_file_that_is_cut_while_it_is_open_fills_nothing_in_silence(tmp_path, monkeypatch):
    files = write_in_pieces(tmp_path, monkeypatch)
    reader, blocks = TensorReader(tmp_path), [block_at("w", torch.empty(7, 6), (7, 6), (0, 0))]
    reader.fill(blocks)
    max(files).write_bytes(b"")
    with pytest.raises(UserError, match="ends early"):
        reader.fill(blocks)


def test_a_tensor_file_has_the_bytes_that_safetensors_writes(tmp_path):
    tensors = {"b": MATRIX, "a": MATRIX[0, :3].bfloat16(), "ü": MATRIX.view(7, 2, 3).double(), "c": MATRIX.T}
    write_tensor_file(tensors, tmp_path / "ours")
    save_file({name: value.contiguous() for name, value in tensors.items()}, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "as early releases of safetensors wrote it"])
def test_rows_are_read_wherever_the_values_begin(tmp_path, shift):
    content = save({"a": torch.ones(3).double(), "w": MATRIX})
    size = int.from_bytes(content[:8], "little")
    header = (size + shift).to_bytes(8, "little") + content[8 : 8 + size] + b" " * shift
    (tmp_path / "model.safetensors").write_bytes(header + content[8 + size :])
    assert torch.equal(SafetensorsFolder(tmp_path).read("w", (slice(2, 5), slice(1, 3))), MATRIX[2:5, 1:3])


def test_a_failure_in_a_thread_is_raised_and_leaves_nothing_behind():
    before = torch.get_num_threads(), threading.active_count()
    with pytest.raises(ZeroDivisionError):
        streaming.in_threads(lambda number: 1 / number, range(-5, 100))
    assert (torch.get_num_threads(), threading.active_count()) == before
