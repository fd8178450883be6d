"""Which format reads a dataset's samples, under our loader and under Energon's."""

import json
from collections.abc import Mapping
from typing import Any

from megatron_patch.data.datasets.decoding import Files
from megatron_patch.data.datasets.foreign import ForeignFormat
from megatron_patch.data.datasets.stored import Stored
from megatron_patch.data.datasets.tars import SampleFormat
from megatron_patch.data.record import Record
from megatron_patch.data.shards.format import RECORD_MEMBER
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError

SWAP = "swap_red_blue"
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def format_of(stored: Stored, swap_red_blue: bool | None) -> SampleFormat:
    return ForeignFormat(stored.read, stored.settings, swap_red_blue) if stored.read else _OwnFormat()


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

    def record(self, key: str, files: Files, origin: tuple[str, str, int]) -> Record:
        try:
            return Record.from_json(json.loads(files[RECORD_MEMBER]))
        except (KeyError, TypeError, ValueError) as error:
            raise Skip("bad_record", f"{key}.json is not a record ({error!r})") from None

    def members(self, key: str, files: Files) -> Files:
        return files
