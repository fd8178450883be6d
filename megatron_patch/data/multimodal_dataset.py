"""Where the newer shards of Pai-Megatron-Patch tell Energon to find their classes."""

from megatron_patch.data.energon.chatml import ChatMLSample, ChatMLWebdataset

__all__ = ["ChatMLSample", "ChatMLWebdataset"]
