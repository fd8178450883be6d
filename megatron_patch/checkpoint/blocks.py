"""Where a rank's parameters, or any flat part of them, lie in the whole model's tensors."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from megatron_patch.checkpoint.mapping import Shape, as_rows

Placements = dict[torch.nn.Parameter, list[ShardedTensor]]


def placements(modules: Iterable[torch.nn.Module], dp_cp_group: object) -> Placements:
    """Asks Megatron. A parameter's blocks are consecutive rows of it: two for a gated MLP's input, otherwise one."""
    found: Placements = {}
    for module in modules:
        metadata = {"non_homogeneous_layers": True, "dp_cp_group": dp_cp_group}  # a key per layer
        for entry in module.sharded_state_dict(metadata=metadata).values():  # type: ignore[operator]
            if isinstance(entry, ShardedTensor | ShardedTensorFactory):
                blocks = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
                found[entry.data] = [_as_rows(block) for block in blocks]
        missed = [name for name, parameter in module.named_parameters() if parameter not in found]
        assert not missed, f"parameters outside the sharded state dict: {missed}"
    return found


def _as_rows(block: ShardedTensor) -> ShardedTensor:
    """Only modules that are whole on every rank have parameters of more than two dimensions."""
    data = block.data.detach()
    if data.ndim <= 2:
        return replace(block, data=data, allow_shape_mismatch=False)
    return ShardedTensor.from_rank_offsets(block.key, data.view(as_rows(data.shape)), replica_id=block.replica_id)


def cut(blocks: list[ShardedTensor], start: int, flat: torch.Tensor, prefix: str = "") -> Iterator[ShardedTensor]:
    """Views of `flat`, which stands for the elements of a flattened parameter from `start` on, as rectangles.

    The distributed optimizer splits parameters anywhere. Cut this way, each rank saves and loads just what it holds,
    in any layout; Megatron's own reshardable format first gathers the whole optimizer state on every rank.
    """
    for block in blocks:
        size = block.data.numel()
        width = block.local_shape[1] if block.data.ndim == 2 else 1
        at, end = max(start, 0), min(start + len(flat), size)
        while at < end:  # at most: the end of a row, whole rows, the start of a row
            row, column = divmod(at, width)
            whole_rows = 0 if column else (end - at) // width
            shape = (whole_rows, width) if whole_rows else (1, min(width - column, end - at))
            count = shape[0] * shape[1]
            yield ShardedTensor(
                key=prefix + block.key,
                data=flat[at - start : at - start + count].view(shape[: block.data.ndim]),
                dtype=flat.dtype,
                local_shape=shape[: block.data.ndim],
                global_shape=block.global_shape,
                global_offset=tuple(a + b for a, b in zip(block.global_offset, (row, column), strict=False)),
                axis_fragmentations=None,
                replica_id=(*block.replica_id[:2], 0),  # (pipeline, tensor, data): no other data rank holds it
            )
            at += count
        start -= size


def whole(key: str, tensor: torch.Tensor) -> ShardedTensor:
    return ShardedTensor.from_rank_offsets(key, tensor)


def block_at(key: str, data: torch.Tensor, shape: Shape, offset: Shape) -> ShardedTensor:
    """`data` as the part at `offset` of a tensor of `shape`."""
    return ShardedTensor(key, data, data.dtype, tuple(data.shape), shape, offset, axis_fragmentations=None)


def read_whole(
    fill: Callable[[list[ShardedTensor]], None], key: str, shape: Shape, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    fill([whole(key, tensor)])
    return tensor


def fill_from(block: ShardedTensor, tensor: torch.Tensor) -> None:
    """Copies the block's part of the whole `tensor`."""
    region = (slice(at, at + size) for at, size in zip(block.global_offset, block.local_shape, strict=True))
    block.data.copy_(tensor[tuple(region)])
