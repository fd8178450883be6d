"""What a Megatron checkpoint holds beside its tensors, so that it stands alone and damage shows."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, write_json

if TYPE_CHECKING:
    from megatron_patch.checkpoint.experts import ExpertLayout
    from megatron_patch.checkpoint.mapping import Shape

FORMAT_VERSION = 4  #: the newest, which adds `carried` and a run's `counts`. A checkpoint with neither has format 3
MANIFEST = "checkpoint.json"
DESCRIPTIONS = "huggingface"  #: the folder with the source's config, tokenizer and processor files, unchanged


class DamagedCheckpointError(UserError):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}.")


@dataclass
class Manifest:
    tensor_types: dict[str, str]  #: the source's tensor names and types, which an export restores
    patches: Patches  #: what an export changes in the source's files
    files: dict[str, int] = field(default_factory=dict)  #: relative path -> CRC-32
    training: dict[str, Any] | None = None  #: None after `convert`
    tuning: dict[str, Any] | None = None  #: the adapter and the new tokens' ids, if there are any
    expert_layout: "ExpertLayout" = "fused"  #: of the source's files. `tensor_types` has the names of the fused one
    carried: dict[str, tuple[str, "Shape"]] = field(default_factory=dict)  #: `Carried.tensors`

    def write(self, folder: Path) -> None:
        is_newest = self.carried or "counts" in (self.training or {})
        content = {"format_version": FORMAT_VERSION if is_newest else 3, **asdict(self)}
        if not self.carried:
            del content["carried"]
        write_json(folder / MANIFEST, {"checksum": _own_checksum(content), **content})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            stored = read_json(folder / MANIFEST)
            checksum, version = stored.pop("checksum"), stored.pop("format_version")
            covered = stored | {"format_version": version} if version >= 3 else stored
        except (UserError, KeyError, TypeError):
            raise DamagedCheckpointError(folder, f"{MANIFEST} is missing or unreadable") from None
        if checksum != _own_checksum(covered):
            raise DamagedCheckpointError(folder, f"{MANIFEST} does not match its checksum")
        if version > FORMAT_VERSION:
            raise UserError(f"{folder} has checkpoint format {version}, newer than ours. Upgrade megatron-patch.")
        return cls(**stored)

    def check(self, folder: Path, share: int = 0, shares: int = 1) -> None:
        """Compares files with their checksums; ranks may each take a share."""
        names = sorted(self.files)[share::shares]
        found = checksums(folder, (folder / name for name in names))
        for name in names:
            if name not in found:
                raise DamagedCheckpointError(folder, f"{name} is missing")
            if found[name] != self.files[name]:
                raise DamagedCheckpointError(folder, f"{name} does not match its checksum")


def is_megatron_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / DESCRIPTIONS / "config.json").exists()


def checksums(folder: Path, files: Iterable[Path]) -> dict[str, int]:
    from megatron_patch.checkpoint.streaming import in_threads  # it imports torch

    present = [file for file in files if file.is_file()]
    return dict(zip((str(file.relative_to(folder)) for file in present), in_threads(_checksum, present), strict=True))


def _own_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _checksum(path: Path) -> int:
    value, buffer = 0, memoryview(bytearray(1 << 19))  # small enough to be summed from the processor's cache
    with path.open("rb") as file:
        while size := file.readinto(buffer):
            value = zlib.crc32(buffer[:size], value)
    return value


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step_{step:07}"


def saved_checkpoints(run_dir: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    steps = {path.name.removeprefix("step_"): path for path in (run_dir / "checkpoints").glob("step_*")}
    return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))
