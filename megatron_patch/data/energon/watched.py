"""Energon's tar readers, made to stop at a shard that has changed or cannot be read."""

from typing import Any

from megatron_patch.data.datasets.integrity import ShardWatch
from megatron_patch.data.datasets.tar_files import unreadable
from megatron_patch.data.energon.internals import READ_ERRORS, ITarReader, RawSample


class WatchedReader:
    def __init__(self, reader: ITarReader) -> None:
        self._reader = reader
        self._watch = ShardWatch(dict(zip(reader.tar_filenames, reader.tar_filepaths, strict=True)))

    def __getitem__(self, index: int) -> RawSample | None:
        try:
            sample = self._reader[index]
        except READ_ERRORS as error:
            self._watch.check_all()
            raise unreadable(self._reader.base_path, error) from None
        if sample is not None:  # unless split.yaml excludes it
            self._watch.check(sample["__shard__"])
        return sample

    def __len__(self) -> int:
        return len(self._reader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_reader"), name)
