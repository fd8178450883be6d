"""The decoder that takes the place of Energon's, which runs whatever a pickle names and drops EXIF rotation."""

from typing import Any

from megatron.energon import SampleDecoder

from megatron_patch.data.datasets.decoding import decode_file
from megatron_patch.data.datasets.foreign import skipping


class PlainDecoder(SampleDecoder):
    """Text, JSON, arrays and pickles become plain values. Images and videos stay bytes."""

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        files = {name: content for name, content in sample.items() if isinstance(content, bytes)}
        with skipping(sample["__key__"]):
            return sample | {name: decode_file(name, content) for name, content in files.items()}

    def config(self) -> dict[str, Any]:
        return {"decoder": type(self).__name__}
