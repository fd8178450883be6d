"""Validation batches, for any task's encoder."""

from pathlib import Path

from megatron_patch.data.batches import BatchLoader
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.rows import RowEncoder, RowJobs


def validation_loaders[BatchT](
    data: str | Path,
    encoder: RowEncoder[BatchT],
    batch_size: int,
    rank: int,
    ranks: int,
    swap_red_blue: bool | None = None,
) -> dict[str, BatchLoader[BatchT]]:
    """Per dataset, this rank's share of the validation samples, which may be none. Each can be iterated again.

    They are read in the calling process, so that a rank never has more than `data.workers` workers.
    """
    dataset = open_dataset(data, "val", swap_red_blue)
    sizes = {"batch_size": batch_size, "workers": 0, "rank": rank, "ranks": ranks}
    return {
        name: BatchLoader(RowJobs(part, encoder, seed=0, shuffle=False), repeat=False, max_skipped=None, **sizes)
        for name, part in (dataset.parts() if dataset is not None else {}).items()
    }
