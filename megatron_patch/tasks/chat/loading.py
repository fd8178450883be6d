"""Chat batches for a loop of the user's own."""

from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.data.batches import BatchLoader
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.rows import RowJobs
from megatron_patch.tasks.chat.batch import Batch
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.inputs import ChatInputs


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
