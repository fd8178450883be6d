"""The `data.*` keys."""

from dataclasses import dataclass

from megatron_patch.errors import UserError


@dataclass
class DataConfig:
    path: str | None = None  #: shards, an Energon metadataset, or an annotation file
    shuffle: bool = True
    packing: bool = False
    seq_length: int = 4096  #: the most tokens in one row
    val_fraction: float = 0.0  #: held out when `path` is an annotation file
    workers: int = 2  #: loader processes per data-parallel rank
    max_pixels: int | None = None  #: per image; None takes the checkpoint's setting
    decode: str = "exact"
    streams: int | None = None  #: fixed for a run's life; None fits the global batch and the dataset

    def validate(self) -> None:
        if self.seq_length < 2:
            raise UserError(f"data.seq_length must be at least 2, not {self.seq_length}.")
