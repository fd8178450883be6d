"""Reading and writing the tensors of a Hugging Face checkpoint."""

import itertools
import json
import math
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from megatron_patch.checkpoint.mapping import Region, Shape, as_rows
from megatron_patch.checkpoint.streaming import bytes_of, start_write_back
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, write_json

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
PICKLED_FILE = "pytorch_model.bin"
MODEL_FILES = ("model.safetensors", "model*-of-*.safetensors", PICKLED_FILE, "pytorch_model-*-of-*.bin")
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
OWN_BASE = "base"  #: the folder within an adapter's that holds its base, if no other can
WEIGHT_FILES = tuple(f"*.{kind}" for kind in "safetensors bin pt pth ckpt gguf onnx h5 msgpack npz npy".split())  # noqa: SIM905
#: They are named like weights, but hold what transformers' Trainer and accelerate need to resume.
TRAINER_FILES = ("optimizer*", "*-optimizer.*", "scheduler*", "scaler*", "rng_state*", "sampler*", "*_args.bin")
SHARD_BYTES = 1 << 30
_WRITE_BACK_BYTES = 1 << 20  # smaller writes go to the disk with the next large one
FLOAT_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
WRITTEN_TYPES = {
    **FLOAT_TYPES,
    **{"I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64", "U8": "uint8", "BOOL": "bool"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
}


def is_adapter(folder: Path) -> bool:
    """Also if it holds a whole model: transformers then applies the adapter to that."""
    return (folder / ADAPTER_CONFIG).exists()


def holds_model(folder: Path) -> bool:
    """Some trainers leave a config.json beside an adapter, but no model's weights."""
    return (folder / "config.json").exists() and any(any(folder.glob(pattern)) for pattern in MODEL_FILES)


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: Shape
    dtype: str
    start: int | None = None  #: in its file, in bytes, if its values can be mapped from there


class TensorFolder(Protocol):
    tensors: dict[str, StoredTensor]

    def read(self, name: str, region: Region = ...) -> torch.Tensor: ...

    def read_many(self, names: Iterable[str]) -> Iterator[torch.Tensor]: ...


class SafetensorsFolder:
    """A checkpoint's tensors, in safetensors' files or torch's. Opening it reads only the headers."""

    def __init__(self, folder: Path, file_name: str | None = None) -> None:
        """`file_name` is for a file with another name than a model's weights have."""
        self.path = folder
        self.tensors: dict[str, StoredTensor] = {}
        self.metadata: dict[str, str] = {}
        self._unpickled: dict[str, torch.Tensor] = {}
        listed = [folder / file_name] if file_name else _listed_files(folder)
        self.lacks_index = not listed  #: so transformers cannot read it
        for file in listed or _shards_without_index(folder):
            (self._open_safetensors if file.suffix == ".safetensors" else self._open_pickled)(file)

    def read(self, name: str, region: Region = (slice(None),)) -> torch.Tensor:
        """A region of the tensor seen as rows. The file is mapped afresh, so that its pages do not pile up."""
        stored = self.tensors[name]
        if name in self._unpickled:
            rows = self._unpickled[name][region[0]]
        elif stored.start is not None:  # safetensors would parse the whole header for each read
            dtype = getattr(torch, stored.dtype)
            end = stored.start + math.prod(stored.shape) * dtype.itemsize
            content = torch.from_file(str(stored.file), shared=False, size=end, dtype=torch.uint8)
            rows = content[stored.start :].view(dtype).view(stored.shape)[region[0]]
        else:
            with safe_open(stored.file, "pt") as opened:
                rows = opened.get_slice(name)[region[0]]
        return rows.reshape(as_rows(rows.shape))[(slice(None), *region[1:])]

    def read_many(self, names: Iterable[str]) -> Iterator[torch.Tensor]:
        """Whole tensors. Neighbours share one opening of their file, which takes longer than mapping a small one."""
        for file, some in itertools.groupby(names, lambda name: self.tensors[name].file):
            if file.suffix == ".safetensors":
                with safe_open(file, "pt") as opened:
                    yield from map(opened.get_tensor, some)
            else:
                yield from map(self._unpickled.__getitem__, some)

    def _open_safetensors(self, file: Path) -> None:
        try:
            with safe_open(file, "pt") as opened:
                self.metadata |= opened.metadata() or {}
                header, values = _read_header(file)
                for name in opened.keys():  # noqa: SIM118
                    entry = header[name]
                    dtype, start = FLOAT_TYPES.get(entry["dtype"], entry["dtype"]), values + entry["data_offsets"][0]
                    is_plain = entry["dtype"] in FLOAT_TYPES and start % getattr(torch, dtype).itemsize == 0
                    self.tensors[name] = StoredTensor(file, tuple(entry["shape"]), dtype, start if is_plain else None)
        except (SafetensorError, OSError) as error:
            raise UserError(f"Cannot read {file}: {error}. Download or copy it again.") from None

    def _open_pickled(self, file: Path) -> None:
        try:  # only the format from before torch 1.6 cannot be mapped
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except pickle.UnpicklingError:
            raise UserError(
                f"{file} is damaged, or holds Python objects beside tensors, and loading those could run code. "
                "Download it again, or save the model with save_pretrained."
            ) from None
        except Exception as error:  # a damaged pickle can raise any type
            reason = str(error).partition(". ")[0] or "it ends early"
            raise UserError(f"Cannot read {file}: {reason}. Download or copy it again.") from None
        for name, value in content.items() if isinstance(content, dict) else [("its content", None)]:
            if not (isinstance(name, str) and torch.is_tensor(value) and value.is_cpu and not value.is_sparse):
                raise UserError(
                    f"In {file}, {name} is no named tensor with values. Save the model with save_pretrained."
                )
            self._unpickled[name] = value.detach()
            self.tensors[name] = StoredTensor(file, tuple(value.shape), str(value.dtype).removeprefix("torch."))


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Of a file that safetensors has accepted, and where its values begin."""
    with path.open("rb") as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()


def _listed_files(folder: Path) -> list[Path]:
    """In transformers' order of preference."""
    for name in (SINGLE_FILE, PICKLED_FILE):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return _all_present(folder, set(read_json(index).get("weight_map", {}).values()), "in its index")
    return []


def _shards_without_index(folder: Path) -> list[Path]:
    """Their names say how many there are."""
    for stem, suffix in (name.split(".") for name in (SINGLE_FILE, PICKLED_FILE)):
        found = (re.fullmatch(rf"{stem}-(\d{{1,6}})-of-(\d{{1,6}})\.{suffix}", each.name) for each in folder.glob("*"))
        series = {(len(match[1]), match[2]) for match in found if match}
        if len(series) > 1:
            raise UserError(
                f"{folder} holds shards of several saves, and no {stem}.{suffix}.index.json to say which are the "
                "model's. Restore that file, or remove the other shards."
            )
        for digits, count in series:
            names = {f"{stem}-{number + 1:0{digits}}-of-{count}.{suffix}" for number in range(int(count))}
            return _all_present(folder, names, "that its shards' names count")
    raise UserError(f"{folder} holds no weights ({SINGLE_FILE}). To start without any, set model.init=random.")


def _all_present(folder: Path, names: set[str], which: str) -> list[Path]:
    files = sorted(folder / name for name in names)
    if missing := [file.name for file in files if not file.exists()]:
        raise UserError(
            f"{folder} lacks {len(missing)} of the {len(files)} weight files {which}, such as {missing[0]}. "
            "Finish the download, or set model.init=random to start without weights."
        )
    return files


class TensorFile:
    """A safetensors file that threads fill in any order. The library's writer needs all the tensors in memory."""

    def __init__(self, path: Path, outlines: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
        """`outlines` give each tensor's shape and type."""
        self.path, self._spans, end = path, {}, 0
        codes = {getattr(torch, name): code for code, name in WRITTEN_TYPES.items()}
        header: dict[str, Any] = {"__metadata__": dict(sorted(({"format": "pt"} | (metadata or {})).items()))}
        for name in sorted(outlines, key=lambda name: (-outlines[name].itemsize, name)):  # so that each is aligned
            outline = outlines[name]
            self._spans[name] = span = (end, end := end + outline.nbytes)
            header[name] = {"dtype": codes[outline.dtype], "shape": outline.shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        self._start = path.write_bytes(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, rows: torch.Tensor, first_row: int = 0) -> None:
        start, end = self._spans[name]
        start += first_row * rows[0].nbytes
        assert start + rows.nbytes <= end, f"the rows do not fit into {name}"
        with self.path.open("r+b") as file:
            file.seek(self._start + start)
            file.write(bytes_of(rows.contiguous()))
            if rows.nbytes >= _WRITE_BACK_BYTES:
                start_write_back(file)


def write_tensor_file(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    file = TensorFile(path, tensors, metadata)
    for name, tensor in tensors.items():
        file.write(name, tensor)


def begin_model_files(outlines: dict[str, torch.Tensor], folder: Path) -> dict[str, TensorFile]:
    """Files of up to SHARD_BYTES and their index, with the values still to be written. Returns each tensor's file."""
    shards: list[dict[str, torch.Tensor]] = [{}]
    filled = 0
    for name, outline in outlines.items():
        if filled and filled + outline.nbytes > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name] = outline
        filled += outline.nbytes
    if len(shards) == 1:
        return dict.fromkeys(outlines, TensorFile(folder / SINGLE_FILE, outlines))
    files: dict[str, TensorFile] = {}
    for number, shard in enumerate(shards, 1):
        files |= dict.fromkeys(shard, TensorFile(folder / f"model-{number:05}-of-{len(shards):05}.safetensors", shard))
    size = {"total_size": sum(outline.nbytes for outline in outlines.values())}
    write_json(folder / INDEX, {"metadata": size, "weight_map": {name: file.path.name for name, file in files.items()}})
    return files


def finite_as(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor in that type, or a refusal that names it."""
    cast = tensor.to(dtype)
    if _is_finite(cast):
        return cast
    if not _is_finite(tensor):
        raise UserError(
            f"{name} holds NaN or infinite values, so the model is broken. "
            "If a run diverged, take an earlier checkpoint, or train again with a lower optimizer.lr."
        )
    raise UserError(
        f"{name} holds values up to {tensor.abs().max().item():.3g}, which {str(dtype).removeprefix('torch.')} cannot "
        "hold. Choose --dtype bfloat16 or --dtype float32; `megatron-patch convert` takes it for an export."
    )


def _is_finite(tensor: torch.Tensor) -> bool:
    # The extremes are NaN if any value is, and unlike `isfinite` they need no second tensor of this size.
    return not tensor.numel() or all(extreme.isfinite() for extreme in tensor.aminmax())
