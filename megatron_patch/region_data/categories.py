"""The `categories` of a COCO-style file."""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.json_files import rows_under
from megatron_patch.data.sources.row import RowError, as_id, as_list, as_text, show
from megatron_patch.data.sources.tables import keyed
from megatron_patch.errors import UserError
from megatron_patch.region_data.common import Entry
from megatron_patch.region_data.dialect import names_of

_ABSENT = 8  #: names drawn for each image
_PART = re.compile(r"([^:\s]+):([^:\s]+)")  # PACO's "mug:handle"


class Categories:
    def __init__(self, path: Path) -> None:
        self._by_id: dict[str, tuple[str, str | None]] = {}
        self._federated = False  # as in LVIS, where a category without a box may still be in the image
        for row in rows_under(path, "categories"):
            try:
                key, entry = keyed(row, "id")
                if key in self._by_id:
                    raise RowError("ambiguous row", f"two categories have the id {key}. Give each its own.")
                name = as_text(entry.get("name"), "a category's name")
            except RowError as error:
                raise UserError(f"{path}, line {row.line}: {error}") from None
            part = _PART.fullmatch(name)
            if part or "synset" in entry:
                self._federated = True
                name = name.replace("_", " ")
            whole, _, piece = name.partition(":") if part else (name, "", "")
            self._by_id[key] = whole, piece or None
        self._ids = list(self._by_id)

    def fields(self, annotation: Entry) -> Entry:
        category, part = self._find(annotation.get("category_id"))
        return {"category": category, "part": part}

    def absent(self, image: Entry, annotations: Sequence[Entry]) -> list[str]:
        present = {self._find(annotation.get("category_id")) for annotation in annotations}
        if self._federated or "neg_category_ids" in image:
            candidates, wanted = as_list(image.get("neg_category_ids")), None
        else:
            chance = random.Random(f"absent/{as_id(image['id'])}")
            candidates, wanted = chance.sample(self._ids, min(_ABSENT + len(present), len(self._ids))), _ABSENT
        others = (found for found in map(self._find, candidates) if found not in present)
        return [name for found in others for name in names_of(*found)[:1]][:wanted]

    def _find(self, key: Any) -> tuple[str, str | None]:
        found = self._by_id.get(as_id(key) or "")
        if found is None:
            raise RowError("unknown category", f"`categories` has no entry with the id {show(key)}. Add it.")
        return found
