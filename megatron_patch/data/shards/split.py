"""Chooses the rows that are held out for validation. Rows that share an image or a video stay together."""

import itertools
import math
import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from megatron_patch.data.shards.format import SPLITS
from megatron_patch.data.shards.media import digest_of
from megatron_patch.data.sources.row import Source
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS
from megatron_patch.errors import UserError


class Holdout:
    """Hears of every training row before it chooses, since the last one may show two images that were apart."""

    def __init__(self, sources: Sequence[Source], fraction: float) -> None:
        self._sources = sources
        # Each dataset of a meta file gives its own share.
        shared = assign_splits(fraction)
        self._draws = [shared if source.listed_as is None else assign_splits(fraction) for source in sources]
        self._datasets, self._drawn = array("i"), array("b")  # for each row
        self._media, self._shown_by = array("q"), array("i")  # the start of each medium's digest, and its row

    def add(self, source: int, number: int, digests: Iterable[bytes]) -> None:
        is_listed = self._sources[source].listed_as is not None
        if is_listed:  # a file may be listed twice
            digests = [*digests, digest_of(ascii((self._sources[source].path, number)).encode())]
        for digest in digests:
            self._media.frombytes(digest[: self._media.itemsize])
            self._shown_by.append(len(self._drawn))
        self._datasets.append(source if is_listed else -1)
        self._drawn.append(next(self._draws[source]) == "val")

    def choose(self) -> np.ndarray:
        """Whether each row is held out."""
        first_rows, drawn = self._first_rows(), np.asarray(self._drawn, dtype=bool)
        groups = np.unique(first_rows)  # each is known by its first row
        sizes, quotas = np.bincount(first_rows), np.bincount(first_rows, drawn)
        datasets = np.asarray(self._datasets)[groups]
        held_out = np.zeros_like(drawn)
        for dataset in np.unique(datasets):
            own = groups[datasets == dataset]
            held_out[own[_fill(sizes[own], drawn[own], quotas[own].sum())]] = True
        if drawn.any() and not held_out.any():
            if len(groups) == 1:
                raise UserError(
                    f"No rows of {self._sources[0].path} can be held out for validation: all {len(drawn):,} are joined "
                    "by the images or videos that they share. Leave the validation fraction out, or add other media."
                )
            held_out[groups[_fill(sizes[groups], drawn[groups], drawn.sum())]] = True
        return held_out[first_rows]

    def _first_rows(self) -> np.ndarray:
        """For each row, the first one that it is joined to by a chain of shared media."""
        earlier = array("i", range(len(self._drawn)))

        def first(row: int) -> int:
            while earlier[row] != row:
                earlier[row] = earlier[earlier[row]]
                row = earlier[row]
            return row

        order = np.argsort(self._media)
        media, rows = np.asarray(self._media)[order], np.asarray(self._shown_by)[order]
        same = media[1:] == media[:-1]
        for one, other in zip(rows[1:][same].data, rows[:-1][same].data, strict=True):
            low, high = sorted((first(one), first(other)))
            earlier[high] = low
        return np.fromiter(map(first, range(len(earlier))), np.int32)


class Overlap:
    """Counts the held-out rows that also occur in training. It keeps 8 bytes for each row and each medium."""

    def __init__(self) -> None:
        self._rows = {split: array("q") for split in SPLITS}
        self._media = {split: array("q") for split in SPLITS}

    def add(self, split: str, content: bytes, media: Sequence[bytes]) -> None:
        self._rows[split].frombytes(content[:8])
        # A held-out row is judged by its first medium, so that rows are counted.
        self._media[split].frombytes(b"".join(digest[:8] for digest in (media if split == "train" else media[:1])))

    def lines(self) -> list[str]:
        lines = []
        for split in HELD_OUT_SPLITS:
            same, shown = (np.isin(each[split], each["train"]).sum() for each in (self._rows, self._media))
            if same or shown:
                lines.append(
                    f"Overlap: {same} of {len(self._rows[split])} {split} rows also occur in training, "
                    f"and {shown} show an image or video that does."
                )
        return lines


def _fill(sizes: np.ndarray, drawn: np.ndarray, quota: float) -> list[int]:
    """Groups whose rows come near the quota: first those that were drawn, then others. The largest always trains."""
    others = np.argsort(-sizes, kind="stable")[1:].tolist()
    smallest = others[-1:]
    random.Random(0).shuffle(others)
    others.sort(key=lambda group: not drawn[group])
    taken, left = [], quota
    for group in others:
        if sizes[group] < 2 * left:
            taken.append(group)
            left -= sizes[group]
    return smallest if quota and not taken else taken


def assign_splits(val_fraction: float) -> Iterator[str]:
    """The split of each row in turn, if none shared its media; the same on every run.

    One row of every 1 / val_fraction is held out, at a random place so that data in a repeating order is sampled
    fairly. The first row trains and the second validates, so that neither split of a small set is empty.
    """
    period = 1 / Fraction(str(val_fraction))
    chance = random.Random(0)
    for block in itertools.count():
        start, end = math.ceil(block * period), math.ceil((block + 1) * period)
        held_out = chance.randrange(start, end) if block else 1
        yield from ("val" if row == held_out else "train" for row in range(start, end))
