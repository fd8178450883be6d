"""The chat task's loaders. None needs a process group."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.data.balance import Exchange
from megatron_patch.data.batches import BatchLoader
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.loader import StepLoader
from megatron_patch.data.rows import RowJobs
from megatron_patch.tasks.chat.batch import Batch
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.sample import TokenizedSample
from megatron_patch.tasks.validation import validation_loaders

#: The work of training on samples of these lengths, with this many labels and these frames (patches high and wide).
type Estimate = Callable[[list[int], int, list[tuple[int, int]]], float]


def open_loader(
    data: str | Path, inputs: ChatInputs, config: DataConfig, *, split: str, batch_size: int, repeat: bool
) -> BatchLoader[Batch]:
    """Never packs."""
    config.validate()
    dataset = require_dataset(data, split, config.swap_red_blue, resampling=config.resampling and split == "train")
    jobs = RowJobs(
        dataset, ChatTaskEncoder(inputs, config.seq_length, augment=split == "train"), seed=0, shuffle=config.shuffle
    )
    return BatchLoader(
        jobs, batch_size=batch_size, workers=config.workers, repeat=repeat, max_skipped=config.max_skipped
    )


def training_loader(
    data: str | Path,
    inputs: ChatInputs,
    config: DataConfig,
    *,
    global_batch_size: int,
    micro_batch_size: int,
    dp_rank: int,
    dp_size: int,
    seed: int,
    estimate: Estimate | None = None,
    exchange: Exchange | None = None,
    encoder: ChatTaskEncoder | None = None,
) -> StepLoader[Batch]:
    config.validate()
    return StepLoader(
        require_dataset(data, "train", config.swap_red_blue, resampling=config.resampling),
        encoder or ChatTaskEncoder(inputs, config.seq_length),
        config,
        global_batch_size=global_batch_size,
        micro_batch_size=micro_batch_size,
        dp_rank=dp_rank,
        dp_size=dp_size,
        seed=seed,
        cost=partial(sample_cost, estimate) if estimate else None,
        exchange=exchange,
    )


def sample_cost(estimate: Estimate, sample: TokenizedSample) -> float:
    frames = [visual.grid[1:] for _, visual in sample.spans for _ in range(visual.grid[0])]
    return estimate([sample.length], int(sample.labelled[1:].sum()), frames)


def validation_batches(
    data: str | Path,
    inputs: ChatInputs,
    config: DataConfig,
    *,
    micro_batch_size: int,
    dp_rank: int,
    dp_size: int,
    encoder: ChatTaskEncoder | None = None,
) -> dict[str, BatchLoader[Batch]]:
    """Per dataset, this rank's share of the validation samples, which may be none. Each can be iterated again."""
    config.validate()
    encoder = encoder or ChatTaskEncoder(inputs, config.seq_length, augment=False)
    return validation_loaders(data, encoder, micro_batch_size, dp_rank, dp_size, config.swap_red_blue)
