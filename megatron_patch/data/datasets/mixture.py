"""Several datasets, as `data.path` and `data.val_path` list them, once any annotations among them are sharded."""

from dataclasses import dataclass
from pathlib import Path

from megatron_patch.data.datasets.base import Dataset


@dataclass(frozen=True)
class Member:
    name: str  #: in the metrics; no two members share one
    path: str  #: of shards, tars or a blend
    weight: float | None = None
    rows: int | None = None  #: the most that it gives to a split
    splits: tuple[str, ...] = ()  #: if it gives only one of its splits: the first of these that has samples
    used_as: str | None = None  #: the split that this one becomes
    trains_on_any: bool = False  #: even on tars and samples that are marked as held out
    estimated_scale: float = 1.0  #: in a dry run: its training rows, over those that were sharded

    def splits_for(self, split: str) -> tuple[str, ...]:
        if self.used_as:
            return self.splits if split == self.used_as else ()
        return (split,) if split in self.splits or not self.splits else ()


@dataclass(frozen=True)
class Mixture:
    members: tuple[Member, ...]
    validation: tuple[Member, ...] = ()  #: in place of the members' val splits
    stated_splits: bool = True  #: False for a run that began before more than a few words in a tar's name counted

    def __str__(self) -> str:
        return " + ".join(member.name for member in self.members)


type Data = str | Path | Mixture | Dataset  #: one that is open already stands for any split
