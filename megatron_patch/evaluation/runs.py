"""What a model's run knows: its checkpoints, the data that it validated on, and the keys that it did so with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.runs import read_stamp
from megatron_patch.config.data import READING_KEYS, DataConfig
from megatron_patch.config.schema import SECTIONS, Config, all_keys
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.finding.address import Address
from megatron_patch.data.listing import Listed, holds_annotations, listed_in, mixture_of
from megatron_patch.errors import UserError
from megatron_patch.files import real_path
from megatron_patch.inference.chat_model import showing_keys
from megatron_patch.training.request import read_request

OF_MEDIA = ("swap_red_blue", "bit_depth")  #: the keys that say how any dataset's media are stored


@dataclass(frozen=True)
class OwnRun:
    folder: Path
    config: Config

    @classmethod
    def of(cls, model: str) -> "OwnRun | None":
        """That of a run's folder, or of a checkpoint, export or adapter that lies in one."""
        path = real_path(Path(model))
        if path.parent.name == "checkpoints":
            path = path.parent
        folder = path.parent if path.name in ("checkpoints", "hf", "adapter") and not read_stamp(path) else path
        return cls(folder, read_request([str(folder)]).config) if read_stamp(folder) else None

    def has_data(self, data: DataConfig) -> bool:
        """Whether all that is listed is among what the run was given, or the shards that it made of that."""
        listed = listed_in(self.config.data)
        own = [*(each.written for each in listed), *(str(self.folder / each.folder) for each in listed)]
        return set(map(_place, data.paths)) <= set(map(_place, own))

    def trained_on(self, data: DataConfig) -> list[str]:
        """Those listed files of annotations that it took its training rows from."""
        own = set(map(_place, self.config.data.paths))
        whole = (path for path in data.paths if (at := Address.of(path)).is_file and not at.split)
        return [path for path in whole if _place(path) in own and holds_annotations(Address.of(path))]

    def shards(self) -> Mixture:
        """Its data as it read them, whatever has become of the annotations."""
        stamp = read_stamp(self.folder) or {}

        def member(listed: Listed) -> Member:
            if not stamp.get(listed.folder.replace("shards", "sharded")):
                return listed.member()
            if not (shards := self.folder / listed.folder).is_dir():
                raise UserError(f"{shards} is gone, and with it the run's validation rows. Name rows with --data.")
            return listed.member(str(shards))

        return mixture_of(self.config.data, member)

    def reading_keys(self, data: DataConfig) -> dict[str, Any]:
        reads_annotations = any(holds_annotations(Address.of(path)) for path in data.paths)
        return self._set([f"data.{name}" for name in (*OF_MEDIA, *(READING_KEYS if reads_annotations else ()))])

    def validation_keys(self) -> dict[str, Any]:
        names = [f"data.{name}" for name in showing_keys() if name not in (*OF_MEDIA, *READING_KEYS)]
        task = {} if self.config.train.task in (None, "chat") else {"train.task": self.config.train.task}
        return {"data.seq_length": self.config.data.seq_length} | self._set(names) | task

    def task_keys(self) -> dict[str, Any]:
        """They define its loss, on any data."""
        return self._set(task_keys())

    def _set(self, names: list[str]) -> dict[str, Any]:
        unset = Config()
        return {name: self.config[name] for name in names if self.config[name] != unset[name]}


def task_keys() -> list[str]:
    """Those in sections of a family's or a task's own that neither make the model nor add noise to its training."""
    return [
        name
        for name, key in all_keys().items()
        if key.group.section not in SECTIONS
        and key.affects not in ("start", "model")
        and not {"random", "path"}.intersection(key.traits)
    ]


def _place(path: str) -> str:
    address = Address.of(path)
    return address.place if "://" in address.place else str(real_path(Path(address.place)))
