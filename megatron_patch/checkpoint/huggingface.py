"""Reading and writing the tensors of a Hugging Face checkpoint."""

import itertools
import json
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from megatron_patch.checkpoint.mapping import Region, Shape, as_rows
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, write_json

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
PICKLED_FILE = "pytorch_model.bin"
MODEL_FILES = ("model.safetensors", "model-*-of-*.safetensors", PICKLED_FILE, "pytorch_model-*-of-*.bin")
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
OWN_BASE = "base"  #: the folder within an adapter's that holds its base, if no other can
WEIGHT_FILES = tuple(f"*.{kind}" for kind in "safetensors bin pt pth ckpt gguf onnx h5 msgpack npz npy".split())  # noqa: SIM905
#: They are named like weights, but hold what transformers' Trainer and accelerate need to resume.
TRAINER_FILES = ("optimizer*", "*-optimizer.*", "scheduler*", "scaler*", "rng_state*", "sampler*", "*_args.bin")
SHARD_BYTES = 1 << 30  # an export holds one file's tensors in memory
FLOAT_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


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
        if name in self._unpickled:
            rows = self._unpickled[name][region[0]]
        else:
            with safe_open(self.tensors[name].file, "pt") as opened:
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
                for name in opened.keys():  # noqa: SIM118
                    view = opened.get_slice(name)
                    dtype = FLOAT_TYPES.get(view.get_dtype(), view.get_dtype())
                    self.tensors[name] = StoredTensor(file, tuple(view.get_shape()), dtype)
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


def write_tensor_file(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file(tensors, path, metadata={"format": "pt"} | (metadata or {}))
    if metadata:
        _sort_metadata(path)
    # safetensors makes files that only their owner can read; a server may run as someone else.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _sort_metadata(path: Path) -> None:
    """safetensors writes the keys in a random order, but equal tensors should give equal files."""
    with path.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())


def write_safetensors(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """Writes tensors as they come, in files of about SHARD_BYTES."""
    names_by_file: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    total_bytes = 0

    def flush() -> None:
        write_tensor_file(pending, folder / f"{len(names_by_file)}.partial")
        names_by_file.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        pending[name] = tensor
        total_bytes += tensor.nbytes
    flush()
    count = len(names_by_file)
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [SINGLE_FILE]
    for number, file in enumerate(files):
        (folder / f"{number}.partial").rename(folder / file)
    if count > 1:
        weight_map = {name: file for file, names in zip(files, names_by_file, strict=True) for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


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
