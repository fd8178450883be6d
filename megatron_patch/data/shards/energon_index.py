"""Energon's index and metadata, written from the offsets that the tar writer already knows.

Energon's own `prepare_dataset` would read every shard again, and waits for ever if one of its workers dies.
"""

import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from megatron_patch.data.shards.format import RECORD_MEMBER, SPLITS
from megatron_patch.data.shards.tars import SampleSpan

META = ".nv-meta"
META_FILES = ("index.sqlite", "index.uuid", "split.yaml", "dataset.yaml", ".info.json")
# A sample type of Energon's own, so that its tools read the dataset without this package.
_DATASET_YAML = {
    "sample_type": {"__module__": "megatron.energon", "__class__": "TextSample"},
    "field_map": {"text": RECORD_MEMBER},
}


class EnergonIndex:
    """Energon takes seconds to import, so it is not imported until a shard is complete."""

    def __init__(self, root: Path) -> None:
        self._root, self._meta = root, root / META
        self._database: Any = None
        self._counts: dict[str, int] = {}  # a shard's place here is its id in the database

    def add_shard(self, name: str, spans: Sequence[SampleSpan]) -> None:
        from megatron_patch.data.energon.internals import (
            EPath,
            IndexSample,
            IndexSamplePart,
            SqliteIndexWriter,
            TarIndexWriter,
        )

        with TarIndexWriter(EPath(self._root / name)) as offsets:
            for offset in (*(span.start for span in spans), spans[-1].end):
                offsets.append(offset)
        self._database = self._database or SqliteIndexWriter(EPath(self._meta / "index.sqlite"))
        shard = len(self._counts)
        self._counts[name] = len(spans)
        self._database.append_samples(
            [
                IndexSample(tar_file_id=shard, sample_key=key, sample_index=i, byte_offset=start, byte_size=end - start)
                for i, (key, start, end, _) in enumerate(spans)
            ]
        )
        self._database.append_parts(
            [
                IndexSamplePart(
                    tar_file_id=shard, sample_index=i, part_name=part, content_byte_offset=at, content_byte_size=size
                )
                for i, span in enumerate(spans)
                for part, at, size in span.members
            ]
        )

    def finish(self, shards: Mapping[str, list[str]]) -> None:
        from megatron.energon import __version__

        self._database.close()
        splits = {"split_parts": {split: shards.get(split, []) for split in SPLITS}, "exclude": []}
        info = {"energon_version": __version__, "shard_counts": self._counts}
        (self._meta / "index.uuid").write_text(str(uuid.uuid4()))
        (self._meta / "split.yaml").write_text(yaml.safe_dump(splits, sort_keys=False))
        (self._meta / "dataset.yaml").write_text(yaml.safe_dump(_DATASET_YAML, sort_keys=False))
        (self._meta / ".info.json").write_text(json.dumps(info, indent=2))  # last: Energon knows a dataset by it

    def close(self) -> None:
        """Lets go of an unfinished database."""
        if self._database is not None and self._database.db is not None:
            self._database.db.close()
