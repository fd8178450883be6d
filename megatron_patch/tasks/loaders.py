"""A run's training and validation loaders, for any task's encoder. None needs a process group."""

from collections.abc import Callable
from typing import Any

from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.kinds import require_kinds
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.datasets.opening import open_dataset, require_dataset
from megatron_patch.data.loader import BatchLoader, StepLoader, Tokens
from megatron_patch.data.rows import RowEncoder, RowJobs
from megatron_patch.data.sampler import between_loaders
from megatron_patch.data.waiting import fit_waiting_into

#: In an evaluation's forward pass, unless one sample has more. There, a row may be as long as the model's context.
_MOST_JOINED_TOKENS = 8192


def training_loader[BatchT](
    data: Data, encoder: RowEncoder[BatchT], config: Config, cost: Callable[[Any], float], rank: int, ranks: int
) -> StepLoader[BatchT]:
    fit_waiting_into(60 * config.runtime.timeout_minutes)
    dataset = require_dataset(data, "train", config.data)
    require_kinds(dataset, encoder)
    return StepLoader(
        dataset,
        encoder,
        config.data,
        config.train,
        dp_rank=rank,
        dp_size=ranks,
        cost=cost,
        exchange=between_loaders(rank, ranks, config.runtime.timeout_minutes),
        timeout_seconds=60 * config.runtime.timeout_minutes,
    )


def validation_loaders[BatchT](
    data: Data, encoder: RowEncoder[BatchT], config: Config, rank: int, ranks: int
) -> dict[str, BatchLoader[BatchT]]:
    """Per dataset, this rank's share of the validation samples, which may be none. Each can be iterated again.

    They are read in the calling process, so that a rank never has more than `data.workers` workers.
    """
    fit_waiting_into(60 * config.runtime.timeout_minutes)
    dataset = open_dataset(data, "val", config.data)
    if dataset is not None:
        require_kinds(dataset, encoder)
    return {
        name: BatchLoader(
            RowJobs(part, encoder, seed=0, shuffle=False),
            batch_size=config.train.micro_batch_size or Tokens(min(config.data.seq_length, _MOST_JOINED_TOKENS)),
            workers=0,
            repeat=False,
            max_skipped=None,  # an evaluation judges all ranks' skips together
            rank=rank,
            ranks=ranks,
        )
        for name, part in (dataset.parts() if dataset is not None else {}).items()
    }
