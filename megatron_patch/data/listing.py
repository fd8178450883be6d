"""From the `data.*` keys to the datasets that they list, and shards of annotations that last for one command."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from tempfile import mkdtemp

from megatron_patch.config.data import READING_KEYS, DataConfig
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.finding.address import HELD_OUT, Address
from megatron_patch.data.finding.folders import could_give_rows, endings_of, files_at, files_of, lasting_name
from megatron_patch.data.finding.opening import open_sources
from megatron_patch.data.shards.format import COMPRESSED_TARS, SPLITS
from megatron_patch.data.shards.report import ShardReport, is_failed_run
from megatron_patch.data.shards.write import DRAWN, write_dataset
from megatron_patch.data.sources.reading import Reading
from megatron_patch.data.sources.row import Source
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS, splits_of_tars
from megatron_patch.errors import UserError

logger = logging.getLogger(__name__)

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


def check_keys(config: DataConfig) -> None:
    """Refuses those that would have no effect. What is gone may be annotations that a run has sharded."""
    if config.val_fraction and config.val_paths:
        raise UserError("data.val_path replaces the validation rows that data.val_fraction holds out. Remove one.")
    places = [each.address for each in listed_in(config)]
    given = [name for name in ("val_fraction", *READING_KEYS) if getattr(config, name)]
    if given and all(os.path.exists(each.place) and not holds_annotations(each) for each in places):  # noqa: PTH110
        option = f"--{given[0].replace('_', '-')}"
        raise UserError(
            f"data.{given[0]} is for annotations, but {places[0].place} is a dataset with splits of its own. "
            f"Remove the key, or shard again with {option}."
        )


def check_new_run(config: DataConfig) -> None:
    """Refuses a file that two entries bring, and warns of files that a folder of tars does not."""
    brought: dict[Path, Listed] = {}
    everything = listed_in(config)
    for listed in (each for each in everything if not each.validates):
        if not holds_annotations(listed.address):
            _check_tars(listed, [each.address for each in everything if each.validates])
        elif len(config.paths) > 1 and not listed.address.split:
            for file in {lasting_name(source.path) for source in listed.sources()}:
                if (other := brought.setdefault(file, listed)) is not listed:
                    raise UserError(f"{other.written} and {listed.written} both bring {file.name}. Leave one out.")


def _check_tars(listed: Listed, held_out: Sequence[Address]) -> None:
    if "://" in listed.address.place or listed.address.is_file:
        return
    held_out = [each for each in held_out if "://" not in each.place]
    root, names = files_at(listed.address)
    tars = splits_of_tars(root, (name for name in names if name.endswith(".tar")))
    trained = {lasting_name(root / name) for name, split in tars.items() if split == "train"}
    for other in held_out if trained else ():
        other_root, others = (Path(), [other.place]) if other.is_file else files_at(other)
        if both := trained.intersection(lasting_name(other_root / name) for name in others):
            raise UserError(f"{min(both)} of data.val_path would also train, in {root}. Put val into its name.")
    stems = {name.removesuffix(".tar") for name in tars}  # img2dataset keeps a table beside each tar
    tables = [
        name for name in names if name.endswith((".jsonl", ".csv", ".parquet")) and name.rpartition(".")[0] not in stems
    ]
    if tars and tables:
        logger.warning("Only the tars in %s are read, and not %s. To train on such files, name them.", root, tables[0])


def mixture_of(config: DataConfig, member: Callable[[Listed], Member]) -> Mixture:
    listed = listed_in(config)
    members = tuple(member(each) for each in listed if not each.validates)
    return Mixture(members, tuple(member(each) for each in listed if each.validates))


def require_training_rows(listed: Listed, sources: Sequence[Source]) -> None:
    """Before hours go into shards that the run would then refuse."""
    if listed.validates or len(listed.config.paths) > 1:
        return
    if all(source.usual_split in HELD_OUT_SPLITS for source in sources):
        why = sources[0].split.why if sources[0].split and not listed.address.used_as else "as asked"
        raise UserError(
            f"{listed.written} has no rows to train on: they are all held out, {why}. "
            f"To train on them anyway, write data.path={listed.written}#as=train."
        )


class TemporaryShards(ExitStack):
    """They last as long as the block."""

    def __init__(self, first_rows: int | None = None, to_train: bool = False) -> None:
        """With `first_rows`, only so many of each split are read, and the number of the others is estimated."""
        super().__init__()
        self._first_rows, self._to_train = first_rows, to_train
        self.cut: list[str] = []  #: the names of those that were not read to their end

    def member(self, listed: Listed) -> Member:
        if not holds_annotations(listed.address):
            return listed.member()
        address = listed.to_read()
        if self._to_train:
            require_training_rows(listed, listed.sources(address))
        if self._first_rows and self._first_rows < (address.rows or self._first_rows + 1):
            shards, report = self._write(listed, replace(address, rows=self._first_rows))
            marked = sum(
                count for stated, count in report.placed.items() if stated.split != "train" and stated != DRAWN
            )
            if listed.validates or report.read - marked < self._first_rows:
                return listed.member(shards)
            scale = min(1 / report.share_read, (address.rows or float("inf")) / self._first_rows)
            self.cut.append(listed.name)
            return replace(listed.member(shards), estimated_scale=scale)
        return listed.member(self._write(listed, address)[0])

    def _write(self, listed: Listed, address: Address) -> tuple[str, ShardReport]:
        shards = Path(mkdtemp(prefix="megatron-patch-"), PurePath(address.place).stem.strip(".") or "shards")
        self.callback(_remove, shards)
        report = write_dataset([address], shards, val_fraction=listed.val_fraction, reading=Reading.of(listed.config))
        if report.rejected or report.changes.total() or report.remarks.lines("rows") or report.names_splits:
            logger.warning(listed.describe(report))
        return str(shards), report


def _remove(shards: Path) -> None:
    if not is_failed_run(shards):  # the error names its list of rejected rows
        shutil.rmtree(shards.parent, ignore_errors=True)


@contextmanager
def temporary_data(config: DataConfig) -> Iterator[Mixture]:
    check_keys(config)
    with TemporaryShards() as shards:
        yield mixture_of(config, shards.member)
