"""WebDataset shards as a dataset, and the format that reads its samples under our loader and under Energon's."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megatron_patch.data.datasets.base import Dataset, spaced_indices
from megatron_patch.data.datasets.fetched import Fetched
from megatron_patch.data.datasets.foreign import Files, ForeignFormat, size_limit
from megatron_patch.data.datasets.tar_files import Checksums, Stored, TarFiles
from megatron_patch.data.record import Record
from megatron_patch.data.shards.format import RECORD_MEMBER
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.finishing import Origin
from megatron_patch.errors import UserError

#: How a sample's files become a record and its media. `record` raises Skip for a bad sample, and needs only the
#: `record_files`, or all if that is None. `identity` differs where the same files would be read differently.
type SampleFormat = ForeignFormat | _OwnFormat

_FINGERPRINT_RECORDS = 256
_FINGERPRINT_MEDIA = 8
SWAP = "swap_red_blue"
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


class TarDataset(Dataset):
    def __init__(self, stored: Stored, sample_format: SampleFormat) -> None:
        self.name = stored.name
        self.media_checked = stored.read is None
        self._files = TarFiles(stored)
        self.is_remote = self._files.is_remote
        self._files.check_shards()
        self._checksums = Checksums(stored.shards)
        self._checksums.check_files()
        self._excluded = stored.excluded
        self._format = sample_format
        self._fingerprint: str | None = None
        self._kinds = stored.kinds

    def __len__(self) -> int:
        return self._files.samples

    def record(self, index: int) -> tuple[str, Record]:
        shard, key, files = self._read(index, self._format.record_files)
        place = f"{shard}/{key}"
        if place in self._excluded:
            raise Skip("excluded", f"split.yaml excludes {place}")
        self._checksums.check_record(index, key, files)
        return key, self._format.record(key, files, (place, self.name, index + 1))

    def members(self, index: int) -> Mapping[str, bytes]:
        _, key, files = self._read(index, None)
        self._checksums.check_media(index, files)
        return self._format.members(key, files)

    def fetched(self, index: int, whole: bool) -> Fetched | None:
        if self.is_remote and whole:
            self._read(index, None)
        return self._files.fetched(index)

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or self._digest()  # each part of a meta file's shards asks for it
        return self._fingerprint

    def kinds(self) -> Mapping[str, str]:
        """Shards of ours that do not list them are of a format that holds none for a task of its own."""
        self._kinds = self._kinds or (self._kinds_among(1) if self.media_checked else super().kinds())
        return self._kinds

    def _digest(self) -> str:
        """Covers every shard's size and count and the content of evenly spaced samples, since all would take hours."""
        digest = hashlib.sha256(repr(self._files.sizes()).encode())
        digest.update(os.fsencode("\n".join([self._format.identity, *sorted(self._excluded)])))
        small = self._format.record_files or frozenset({"json", "txt"})
        for samples, wanted in ((_FINGERPRINT_RECORDS, small), (_FINGERPRINT_MEDIA, None)):
            for index in spaced_indices(samples, len(self)):
                with suppress(Skip):
                    for _, content in sorted(self._read(index, wanted)[2].items()):
                        digest.update(content)
        return digest.hexdigest()[:32]

    def _read(self, index: int, names: frozenset[str] | None) -> tuple[str, str, dict[str, bytes]]:
        outsized = []

        def wanted(name: str, size: int) -> bool:
            if not self.media_checked and size > size_limit(name):
                outsized.append(name)
            return not outsized and (names is None or name in names)

        shard, key, files = self._files.read(index, wanted, names)
        if outsized:
            limit = size_limit(outsized[0]) >> 20
            raise Skip("row_too_large", f"{shard}/{key}: its .{outsized[0]} file is larger than {limit:,} MiB")
        return shard, key, files


def format_of(stored: Stored, swap_red_blue: bool | None, bit_depth: int | None) -> SampleFormat:
    return ForeignFormat(stored.read, stored.settings, swap_red_blue, bit_depth) if stored.read else _OwnFormat()


def swaps_red_blue(root: object, is_pai: bool, subflavors: Mapping[str, Any], default: bool | None) -> bool | None:
    """`default` is the key, over which a subflavor wins. None if it matters and neither says."""
    swap = default if is_pai else False
    if SWAP in subflavors:
        swap = _BOOLEANS.get(str(subflavors[SWAP]).lower())
        if swap is None:
            raise UserError(f"The subflavor {SWAP} of {root} is {subflavors[SWAP]!r}. Give true or false.")
        if swap and not is_pai:
            raise UserError(f"{SWAP} is for Pai-Megatron-Patch's shards, and {root} has none. Remove it.")
    return swap


def colours_unknown(root: object) -> UserError:
    return UserError(
        f"{root} has Pai-Megatron-Patch's format, whose converter swaps red and blue, and nothing says whether these "
        f"images went through it. `megatron-patch inspect` shows both readings. Set data.{SWAP}, or the subflavor of "
        "that name, to true or false."
    )


def nothing_to_swap(data: object) -> UserError:
    return UserError(f"data.{SWAP} is for Pai-Megatron-Patch's shards, and {data} has none. Remove the key.")


class _OwnFormat:
    record_files = frozenset({RECORD_MEMBER})
    identity = ""

    def record(self, key: str, files: Files, origin: Origin) -> Record:
        try:
            return Record.from_json(json.loads(files[RECORD_MEMBER]))
        except (KeyError, TypeError, ValueError) as error:
            raise Skip("bad_record", f"{key}.json is not a record ({error!r})") from None

    def members(self, key: str, files: Files) -> Files:
        return files
