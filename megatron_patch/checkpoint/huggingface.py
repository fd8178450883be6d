"""Finding a Hugging Face checkpoint, and reading and writing its tensors."""

import re
from collections.abc import Iterable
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
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
SHARD_BYTES = 1 << 30  # an export holds one file's tensors in memory
FLOAT_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


def is_hub_id(path: str) -> bool:
    """True for owner/name, unless a local folder has the owner's name: a mistyped path must not start a download."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)) and not Path(path).parent.is_dir()


def fetch(path: str, *, weights: bool) -> Path:
    """A local folder as it is, or a hub repository's snapshot."""
    if Path(path).is_dir():
        return Path(path)
    if Path(path).exists():
        raise UserError(f"The model {path} is a file. Give the folder that holds config.json.")
    if not is_hub_id(path):
        raise UserError(f"The model folder {path} does not exist.")
    from huggingface_hub import snapshot_download

    # A checkpoint's code is only ever copied, for an export in a format that needs it.
    patterns = ["*.json", "*.txt", "*.jinja", "*.model", "*.py", "LICENSE*", *(["*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(path, allow_patterns=patterns))
    except Exception as error:  # the hub's client has no common base class for HTTP, network and cache errors
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"The model {path} is not a folder, and the Hugging Face Hub did not give it: {reason}"
        ) from None


def is_adapter(folder: Path) -> bool:
    """Some trainers leave a config.json beside an adapter, but no model's weights."""
    return (folder / ADAPTER_CONFIG).exists() and not any((folder / name).exists() for name in (SINGLE_FILE, INDEX))


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: Shape
    dtype: str


class SafetensorsFolder:
    """A checkpoint's tensors. Opening it reads only the headers."""

    def __init__(self, folder: Path, file_name: str | None = None) -> None:
        """`file_name` is for a file with another name than a model's weights have."""
        self.path = folder
        self.tensors: dict[str, StoredTensor] = {}
        for file in [folder / file_name] if file_name else _weight_files(folder):
            try:
                with safe_open(file, "pt") as opened:
                    for name in opened.keys():  # noqa: SIM118
                        view = opened.get_slice(name)
                        dtype = FLOAT_TYPES.get(view.get_dtype(), view.get_dtype())
                        self.tensors[name] = StoredTensor(file, tuple(view.get_shape()), dtype)
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {file}: {error}. Download or copy it again.") from None

    def read(self, name: str, region: Region = (slice(None),)) -> torch.Tensor:
        """A region of the tensor seen as rows. The file is mapped afresh, so that its pages do not pile up."""
        stored = self.tensors[name]
        with safe_open(stored.file, "pt") as opened:
            rows = opened.get_slice(name)[region[0]]
        return rows.reshape(as_rows(rows.shape))[(slice(None), *region[1:])]


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():  # preferred to an index, as by transformers
        return [folder / SINGLE_FILE]
    if (folder / INDEX).exists():
        files = sorted({folder / name for name in read_json(folder / INDEX).get("weight_map", {}).values()})
        if missing := [file.name for file in files if not file.exists()]:
            raise UserError(
                f"{folder} lacks {len(missing)} of the {len(files)} weight files in its index, such as {missing[0]}. "
                "Finish the download, or set model.init=random to start without weights."
            )
        return files
    if any(folder.glob("pytorch_model*.bin")):
        raise UserError(f"{folder} holds pickled weights. Save them as safetensors first, with save_pretrained.")
    raise UserError(f"{folder} holds no weights ({SINGLE_FILE}). To start without any, set model.init=random.")


def write_tensor_file(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    # safetensors makes files that only their owner can read; a server may run as someone else.
    path.chmod(path.parent.stat().st_mode & 0o666)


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
