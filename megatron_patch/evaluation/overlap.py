"""Whether a run trained on the rows that it is measured on, by files and fingerprints rather than by content."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron_patch.data.browsing import sample_at
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.datasets.mixture import Mixture
from megatron_patch.data.finding.address import HELD_OUT
from megatron_patch.data.listing import Listed, holds_annotations, listed_in
from megatron_patch.data.sources.row import Source
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS
from megatron_patch.errors import UserError
from megatron_patch.evaluation.runs import OwnRun, place_of
from megatron_patch.files import real_path
from megatron_patch.inference.selection import Selection


def overlap_notes(runs: Sequence[OwnRun], rows: Selection, owner: OwnRun | None) -> Iterator[str]:
    """`owner` is the run that gave `rows` their shards, or their keys."""
    listed = [] if rows.sharded else listed_in(rows.config)
    stored = [rows.sharded] if rows.sharded else [each for each in listed if not holds_annotations(each.address)]
    shown = [part for data in stored for part in _parts(partial(rows.dataset, data))]
    for run in runs:
        for trained in (each for each in listed_in(run.config.data) if not each.validates):
            training, held_out = (
                _split_of(run, trained, split) if shown else [] for split in ("train", rows.split or "val")
            )
            if _fingerprints(shown) & _fingerprints(training):
                names = [trained.written]
            elif _fingerprints(shown) & _fingerprints(held_out):
                names = []
            else:
                names = list(map(str, _files_in_common(trained, rows, owner)))
                if names and held_out and _places(shown) <= _places(held_out):  # the same rows, read with other keys
                    names = []
            if names:
                more = ", among other files" * (len(names) > 1)
                remedy = " Without --data, only its validation rows count." * (run == owner and not rows.sharded)
                yield f"{run.folder} trained on rows of {names[0]}{more}, so its figures may be too good.{remedy}"


def _parts(open_it: Callable[[], Dataset]) -> list[Dataset]:
    with suppress(UserError):  # it is gone, or lacks the split
        return list(open_it().parts().values())
    return []


def _split_of(run: OwnRun, listed: Listed, split: str) -> list[Dataset]:
    return _parts(lambda: Selection(run.config.data, split).dataset(Mixture((run.member(listed),))))


def _fingerprints(parts: Sequence[Dataset]) -> set[str]:
    return {part.fingerprint() for part in parts}


def _places(parts: Sequence[Dataset]) -> set[tuple[str, int | None]]:
    samples = (sample_at(part, index, part.name) for part in parts for index in range(len(part)))
    return {(sample.source, sample.row) for sample in samples}


def _files_in_common(trained: Listed, rows: Selection, owner: OwnRun | None) -> list[Path]:
    common: dict[Path, Path] = {}
    for listed, open_sources in _origins(rows, owner):
        on_hub = listed.address.on_hub or trained.address.on_hub
        if on_hub and place_of(listed.written) != place_of(trained.written):  # which spares a download
            continue
        # Rows that are marked as held out train only if the run asked for that.
        are_marked = not listed.val_fraction and {rows.split, *listed.address.kinds[:1]} & set(HELD_OUT_SPLITS)
        with suppress(UserError):
            if holds_annotations(trained.address) and holds_annotations(listed.address):
                own = (each for each in trained.sources() if each.usual_split == "train")
                files = {real_path(each.path) for each in own if each.used_as or not are_marked}
                common |= {file: each.path for each in open_sources() if (file := real_path(each.path)) in files}
    return list(common.values())


def _origins(rows: Selection, owner: OwnRun | None) -> Iterator[tuple[Listed, Callable[[], list[Source]]]]:
    """The entries that the rows come from, each with a way to its files. The owner's shards stand for what it read."""

    def held_out(listed: Listed) -> list[Source]:
        address = listed.to_read()
        return listed.sources(address if listed.val_fraction else replace(address, split=address.split or HELD_OUT))

    if owner and rows.sharded:
        validates = bool(rows.sharded.validation) and rows.split in (None, "val")
        own = (each for each in listed_in(owner.config.data) if each.validates == validates)
        yield from ((each, partial(held_out, each)) for each in own)
        return
    for listed in listed_in(rows.config):
        read = owner.sharded_from(listed.written) if owner else None
        yield (read, partial(held_out, read)) if read else (listed, partial(rows.sources, listed))
