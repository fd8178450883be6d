"""The files of torch's distributed checkpoints: chunks that `torch.save` wrote end to end, and an index of them.

torch's own reader loads a whole chunk for any part of it, and its writer keeps a file's tensors until it closes it.
"""

import math
import os
import pickle
import zlib
from collections.abc import Buffer
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.checkpoint.utils import _create_file_view
from torch.futures import Future
from torch.utils.serialization import config as serialization

from megatron_patch.checkpoint.mapping import Shape
from megatron_patch.checkpoint.streaming import bytes_of, in_threads, start_write_back
from megatron_patch.errors import UserError, os_error_in

_WRITE_BACK_BYTES = 1 << 23
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float16", "bfloat16", "float32", "float64", "uint8"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class ChunkWriter(dcp.FileSystemWriter):
    def __init__(self, folder: Path, file_bytes: float = math.inf) -> None:
        """A rank begins another file after `file_bytes`, and writes its files side by side."""
        super().__init__(folder)
        self._file_bytes = file_bytes
        self.checksums: dict[Path, int] = {}  #: the CRC-32 of each file of chunks that this rank wrote

    def write_data(self, plan: Any, planner: Any) -> Future[list[WriteResult]]:
        files: dict[Path, list[Any]] = {}
        filled = math.inf
        for item in plan.items:
            if filled >= self._file_bytes:
                filled, path = 0, Path(self.path, f"{plan.storage_data.prefix}{len(files)}.distcp")
            files.setdefault(path, []).append(item)
            if tensor := item.tensor_data:
                filled += tensor.chunk.sizes.numel() * tensor.properties.dtype.itemsize
        try:  # torch never reads the checksums that it would work out, and ours cover the same bytes
            with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
                written = in_threads(lambda path: self._write_file(path, files[path], planner), files)
        except RuntimeError as error:
            # torch.save reports a failed write as a position mismatch, and the chain does not reach the other ranks.
            raise os_error_in(error) or error from None
        done: Future[list[WriteResult]] = Future()
        done.set_result([result for results in written for result in results])
        return done

    def _write_file(self, path: Path, items: list[Any], planner: Any) -> list[WriteResult]:
        results = []
        with path.open("wb") as file:
            stream: Any = _SummingStream(file)
            for item in items:
                start, data = stream.size, planner.resolve_data(item)
                if torch.is_tensor(data):
                    torch.save(_standing_alone(data), stream)
                else:
                    stream.write(data.getbuffer())
                place = _StorageInfo(path.name, start, stream.size - start)
                results.append(WriteResult(item.index, place.length, place))
            file.flush()
            os.fsync(file.fileno())
        self.checksums[path] = stream.checksum
        return results


def _standing_alone(tensor: torch.Tensor) -> torch.Tensor:
    """Of a view, torch.save would write all that lies beneath it."""
    tensor = tensor.detach().cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


class _SummingStream:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = self.checksum = self._sent = 0

    def write(self, data: Buffer) -> None:
        content = memoryview(data)
        for start in range(0, len(content), _WRITE_BACK_BYTES):
            part = content[start : start + _WRITE_BACK_BYTES]
            self.checksum = zlib.crc32(part, self.checksum)
            self.size += self._file.write(part)
            if self.size - self._sent >= _WRITE_BACK_BYTES:
                start_write_back(self._file)
                self._sent = self.size

    def flush(self) -> None:
        """torch.save asks for it after each chunk. Once at the file's end is enough."""


@dataclass(frozen=True)
class _Chunk:
    """Plain values: tensors, even meta ones, would pin the gaps between large allocations for good."""

    file: Path
    start: int  #: of its first value, in bytes
    strides: tuple[int, ...]
    dtype: torch.dtype


class ChunkReader:
    """Threads may share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._located: dict[tuple[str, Shape], _Chunk] = {}
        try:
            with (folder / ".metadata").open("rb") as file:
                index = _MetadataUnpickler(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(f"Cannot read the checkpoint index {folder / '.metadata'}: {error}.") from None
        self.entries, self._places = index.state_dict_metadata, index.storage_data

    def read_into(self, target: torch.Tensor, key: str, offset: Shape) -> None:
        """Fills `target` with the part of the stored tensor that begins at `offset`."""
        filled = 0
        for stored in self.entries[key].chunks:
            first = tuple(map(max, offset, stored.offsets))
            ends = map(min, _ends(offset, target.shape), _ends(stored.offsets, stored.sizes))
            region = tuple(slice(start - at, end - at) for start, end, at in zip(first, ends, offset, strict=True))
            if all(each.start < each.stop for each in region):
                part = target[region]
                corner = tuple(start - at for start, at in zip(first, stored.offsets, strict=True))
                self._read(self._locate(key, stored.offsets), corner, part)
                filled += part.numel()
        if filled != target.numel():
            raise UserError(f"The checkpoint {self._folder} is damaged: its index does not cover {key}.")

    def _locate(self, key: str, offset: Shape) -> _Chunk:
        if (name := (key, tuple(offset))) not in self._located:
            place = self._places[MetadataIndex(key, offset)]
            with (path := self._folder / place.relative_path).open("rb") as file:
                saved: Any = _create_file_view(file, place.offset, place.length)
                outline = torch.load(saved, map_location="meta", weights_only=True)
                saved.seek(0)
                values = torch._C.PyTorchFileReader(saved).get_record_offset("data/0")  # type: ignore[attr-defined]
            start = place.offset + values + outline.storage_offset() * outline.itemsize
            self._located[name] = _Chunk(path, start, outline.stride(), outline.dtype)
        return self._located[name]

    def _read(self, chunk: _Chunk, corner: Shape, target: torch.Tensor) -> None:
        """Only the bytes from the first wanted value to the last, and straight into `target` if they fit it."""
        lies_alike = target.is_contiguous() and target.stride() == chunk.strides
        fits = lies_alike and target.is_cpu and target.dtype == chunk.dtype
        span = 1 + math.sumprod([size - 1 for size in target.shape], chunk.strides)
        values = target if fits else torch.empty(int(span), dtype=chunk.dtype)
        with chunk.file.open("rb") as file:
            file.seek(chunk.start + int(math.sumprod(corner, chunk.strides)) * chunk.dtype.itemsize)
            if file.readinto(bytes_of(values)) != values.nbytes:
                raise UserError(f"The checkpoint {self._folder} is damaged: {chunk.file.name} ends early.")
        if not fits:
            target.copy_(values.as_strided(target.shape, chunk.strides))


def _ends(offset: Shape, shape: Shape) -> list[int]:
    return [start + size for start, size in zip(offset, shape, strict=True)]


class _MetadataUnpickler(pickle.Unpickler):
    """torch's reader unpickles the index without limits, which would let a checkpoint run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a checkpoint has no use for")
        return super().find_class(module, name)
