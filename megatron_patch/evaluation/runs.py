"""What a model's run knows: its checkpoints, the data that it validated on, and the keys that it did so with."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.runs import read_stamp
from megatron_patch.config.data import READING_KEYS, DataConfig
from megatron_patch.config.parse import by_entry
from megatron_patch.config.schema import SECTIONS, Config, all_keys
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.finding.address import Address
from megatron_patch.data.finding.folders import files_of
from megatron_patch.data.listing import Listed, holds_annotations, listed_in, mixture_of
from megatron_patch.errors import UserError
from megatron_patch.files import real_path
from megatron_patch.inference.chat_model import showing_keys
from megatron_patch.registry import PAYLOADS
from megatron_patch.training.request import read_request
from megatron_patch.training.starts import own_shards

OF_MEDIA = ("swap_red_blue", "bit_depth")  #: the keys that say how any dataset's media are stored


@dataclass(frozen=True)
class OwnRun:
    folder: Path
    config: Config

    @classmethod
    def of(cls, model: str) -> "OwnRun | None":
        return cls(folder, read_request([str(folder)]).config) if (folder := run_folder(model)) else None

    def has_data(self, data: DataConfig) -> bool:
        """Whether all that is listed is among what the run was given, or the shards that it made of that."""
        written = [each.written for each in listed_in(self.config.data)]
        own = set(map(place_of, written))
        others = [path for path in data.paths if place_of(path) not in own and not self.sharded_from(path)]
        files = set().union(*map(_files, written)) if others else set()
        return all((named := _files(path)) and named <= files for path in others)

    def sharded_from(self, shards: str) -> Listed | None:
        """If they are shards that it made."""
        listed = listed_in(self.config.data)
        return next((each for each in listed if place_of(str(self.folder / each.folder)) == place_of(shards)), None)

    def shards(self) -> Mixture:
        """Its data as it read them, whatever has become of the annotations."""
        return mixture_of(listed_in(self.config.data), self.member)

    def member(self, listed: Listed) -> Member:
        if not (shards := own_shards(self.folder, listed.folder)):
            return listed.member()
        if not shards.is_dir():
            raise UserError(f"{shards} is gone, and with it the run's validation rows. Name rows with --data.")
        return listed.member(str(shards))

    def reading_keys(self, of_annotations: bool) -> dict[str, Any]:
        return self._set([f"data.{name}" for name in (*OF_MEDIA, *(READING_KEYS if of_annotations else ()))])

    def showing_keys(self) -> dict[str, Any]:
        """Its row length, its media budgets, and how its turns are written and labelled."""
        names = [f"data.{name}" for name in showing_keys() if name not in (*OF_MEDIA, *READING_KEYS)]
        return {"data.seq_length": self.config.data.seq_length} | self._set([*names, "data.last_answer_only"])

    def validation_keys(self) -> dict[str, Any]:
        task = {} if self.config.train.task in (None, "chat") else {"train.task": self.config.train.task}
        return self.showing_keys() | task

    def lent_keys(self, with_task_keys: bool) -> dict[str, Any]:
        """For another model on its rows, which may be of a kind that only its task takes."""
        if not takes_own_records(task := self.config.train.task):
            return self.showing_keys()
        return self.showing_keys() | {"train.task": task} | (self.task_keys() if with_task_keys else {})

    def task_keys(self) -> dict[str, Any]:
        """They define its loss, on any data."""
        return self._set(task_keys())

    def _set(self, names: list[str]) -> dict[str, Any]:
        unset = Config()
        return by_entry({name: self.config[name] for name in names if self.config[name] != unset[name]})


def run_folder(model: str) -> Path | None:
    """That of a run's folder, or of a checkpoint, export or adapter that lies in one."""
    path = real_path(Path(model))
    if path.parent.name == "checkpoints":
        path = path.parent
    folder = path.parent if path.name in ("checkpoints", "hf", "adapter") and not read_stamp(path) else path
    return folder if read_stamp(folder) else None


def task_keys() -> list[str]:
    """Those in sections of a family's or a task's own that neither make the model nor add noise to its training."""
    return [
        name
        for name, key in all_keys().items()
        if key.group.section not in SECTIONS
        and key.affects not in ("start", "model")
        and not {"random", "path"}.intersection(key.traits)
    ]


def takes_own_records(task: str | None) -> bool:
    return task is not None and any(payload.trained_by == task for payload in PAYLOADS.values())


def place_of(path: str) -> str:
    address = Address.of(path)
    return address.place if "://" in address.place else str(real_path(Path(address.place)))


def _files(path: str) -> set[Path]:
    """Of local annotations."""
    with suppress(UserError):  # whoever reads them says what is wrong with them
        if not (address := Address.of(path)).on_hub and holds_annotations(address):
            return set(map(real_path, files_of(address)))
    return set()
