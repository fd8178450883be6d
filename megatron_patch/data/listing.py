"""From the `data.*` keys to the datasets that they list."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.finding.address import HELD_OUT, Address
from megatron_patch.data.finding.folders import could_give_rows, endings_of, files_at, files_of, lasting_name
from megatron_patch.data.finding.opening import open_sources
from megatron_patch.data.shards.format import COMPRESSED_TARS, SPLITS
from megatron_patch.data.shards.report import ShardReport
from megatron_patch.data.sources.reading import Reading
from megatron_patch.data.sources.row import Source
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS
from megatron_patch.errors import UserError

_TARS = (".tar", *COMPRESSED_TARS)
_HELD_OUT_FIRST = (*HELD_OUT_SPLITS, "train")


@dataclass(frozen=True, eq=False)
class Listed:
    """One entry of `data.path` or `data.val_path`."""

    written: str
    name: str
    folder: str  #: of its shards within a run, if it needs any
    config: DataConfig
    weight: float | None = None
    validates: bool = False  #: whether `data.val_path` lists it

    @cached_property
    def address(self) -> Address:
        """It is kept, so that its folder is listed once."""
        return Address.of(self.written)

    @property
    def val_fraction(self) -> float:
        return 0.0 if self.validates or self.address.used_as not in (None, "train") else self.config.val_fraction

    def to_read(self) -> Address:
        """A folder brings no file that `data.val_path` names, whatever that is called."""
        address = self.address
        if self.validates:
            return replace(address, split=address.split or HELD_OUT)
        files: set[Path] = set()
        for other in listed_in(self.config):
            if other.validates and other.address.on_hub == address.on_hub:
                with suppress(UserError):  # it is no annotation, or says itself what is wrong with it
                    files.update(files_of(other.to_read()))
        return replace(address, without=frozenset(map(lasting_name, files)))

    def sources(self, address: Address | None = None) -> list[Source]:
        return open_sources([address or self.to_read()], Reading.of(self.config))

    def describe(self, report: ShardReport) -> str:
        used = next(split for split in _HELD_OUT_FIRST if getattr(report, split))
        return f"{self.written}: {report.summary()}" + f"\nIts {used} samples are for validation." * self.validates

    def member(self, shards: str | None = None) -> Member:
        """With the `shards` of its annotations, which have followed its address already, or else as it lies."""
        member = Member(self.name, shards, self.weight) if shards else self._as_it_lies()
        if self.validates:
            return replace(member, splits=member.splits or _HELD_OUT_FIRST, used_as="val")
        return member

    def _as_it_lies(self) -> Member:
        address = self.address
        if address.config or (address.split and not address.kinds):
            raise UserError(f"{address.place} has no configs, and only the splits {', '.join(SPLITS)}.")
        is_pattern = not (address.is_file or "://" in address.place or Path(address.place).is_dir())
        if is_pattern and not address.place.endswith(_TARS) and not files_at(address)[1]:
            raise UserError(f"The pattern {address.place} matches no file. Check it.")
        member = Member(self.name, address.place, self.weight, address.rows)
        if address.split:
            return replace(member, splits=(str(address.kinds[0]),), used_as=address.used_as)
        if address.used_as == "train":
            return replace(member, trains_on_any=True)
        return replace(member, splits=_HELD_OUT_FIRST, used_as=address.used_as) if address.used_as else member


def listed_in(config: DataConfig) -> list[Listed]:
    """Those of `data.path`, but for any of weight 0, and then those of `data.val_path`."""
    paths, weights = config.paths, config.weights
    if weights and (len(weights) != len(paths) or not any(weights)):
        raise UserError(
            f"data.weights has {len(weights)} entries for {len(paths)} in data.path. Give one each, not all 0."
        )
    listed = []
    for validates, written, stem in ((False, paths, "shards"), (True, config.val_paths, "shards-val")):
        for number, (path, name) in enumerate(zip(written, _names(written), strict=True), 1):
            weight = weights[number - 1] if weights and not validates else None
            if weight != 0:
                listed.append(
                    Listed(path, name, stem if number == 1 else f"{stem}-{number}", config, weight, validates)
                )
    return listed


def _names(paths: Sequence[str]) -> list[str]:
    """The last part of each path, or as many parts as tell it from the others."""
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise UserError(f"{twice[0]} is listed twice. List it once; data.weights sets its share.")
    endings = [endings_of(PurePath(Address.of(path).place).parts or (".",)) for path in paths]
    uses = Counter(ending for own in endings for ending in own)
    return [next((each for each in own if uses[each] == 1), path) for path, own in zip(paths, endings, strict=True)]


def holds_annotations(address: Address) -> bool:
    """Rather than shards, tars or a blend, which are read where they lie."""
    place = address.place
    if address.on_hub:
        return True
    if "://" in place or place.lower().endswith((".yaml", ".yml", *_TARS)):
        return False
    if address.is_file:
        return os.path.isfile(place)  # noqa: PTH113 (a name may be too long)
    names = files_at(address)[1]
    return any(map(could_give_rows, names)) and not any(name.endswith(".tar") for name in names)


def mixture_of(listed: Sequence[Listed], member: Callable[[Listed], Member]) -> Mixture:
    members = tuple(member(each) for each in listed if not each.validates)
    return Mixture(members, tuple(member(each) for each in listed if each.validates))
