"""Tensors in Megatron's distributed format ("torch_dist"), which any layout can read.

A block is a rectangle of a whole tensor: one rank's part of a parameter, or of its optimizer state.
"""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, ShardedTensorFactory, is_main_replica
from megatron.core.dist_checkpointing.strategies.checkpointable import CheckpointableShardedTensor, LocalShardsContainer
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner
from torch.distributed.checkpoint.api import CheckpointException

from megatron_patch.checkpoint.chunks import ChunkReader, ChunkWriter
from megatron_patch.checkpoint.mapping import Shape, as_rows
from megatron_patch.checkpoint.streaming import Piece, pieces
from megatron_patch.errors import UserError

Placements = dict[torch.nn.Parameter, list[ShardedTensor]]
FROZEN = "frozen"  #: a checkpoint within a run's, with what never changes: an adapter's base, or a task's reference
REFERENCE = "reference."  #: before the key of a tensor as it was when the run began
FILE_BYTES = 1 << 28  #: of a conversion, whose threads each write a file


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


def read_block(
    fill: Callable[[list[ShardedTensor]], None], key: str, shape: Shape, piece: Piece, dtype: torch.dtype
) -> torch.Tensor:
    """That piece of the tensor of `shape`."""
    tensor = torch.empty(piece.shape, dtype=dtype)
    fill([block_at(key, tensor, shape, piece.offset)])
    return tensor


def write_blocks(blocks: Iterable[ShardedTensor], folder: Path, group: dist.ProcessGroup) -> dict[Path, int]:
    """Every rank of `group` writes its blocks. They must cover each tensor exactly once, replicas aside.

    Returns the checksums of this rank's files of tensors.
    """
    planner = MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    return _write([block for block in blocks if is_main_replica(block.replica_id)], ChunkWriter(folder), planner, group)


def write_lazily(
    outlines: dict[str, torch.Tensor], make: Callable[[str, Piece], torch.Tensor], folder: Path
) -> dict[Path, int]:
    """As `write_blocks`, in one process whose threads `make` a piece at a time. `outlines` are meta tensors."""

    class Planner(MCoreSavePlanner):
        def resolve_data(self, item: Any) -> Any:
            if item.index.fqn not in outlines:
                return super().resolve_data(item)
            chunk = item.tensor_data.chunk
            return make(item.index.fqn, Piece(tuple(chunk.offsets), tuple(chunk.sizes)))

    blocks = [
        block_at(key, outline.new_empty(piece.shape), tuple(outline.shape), piece.offset)
        for key, outline in outlines.items()
        for piece in pieces(outline.shape)
    ]
    planner = Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
    return _write(blocks, ChunkWriter(folder, FILE_BYTES), planner, None)


class TensorReader:
    """Reads any blocks of a checkpoint's tensors, with no process group."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._chunks = folder, ChunkReader(folder)
        self._frozen = TensorReader(folder / FROZEN) if (folder / FROZEN).is_dir() else None

    def __contains__(self, key: str) -> bool:
        return key in self._chunks.entries or bool(self._frozen and key in self._frozen)

    def fill(self, blocks: Iterable[ShardedTensor]) -> None:
        for block in blocks:
            if self._frozen and block.key in self._frozen:
                self._frozen.fill([block])
                continue
            self._check(block)
            target = block.data.detach()[(None,) * block.prepend_axis_num]
            self._chunks.read_into(target, block.key, block.global_offset)

    def _check(self, block: ShardedTensor) -> None:
        stored = getattr(self._chunks.entries.get(block.key), "size", None)
        if stored != block.global_shape:
            found = "is missing" if stored is None else f"has shape {tuple(stored)}"
            raise UserError(f"In {self.folder}, {block.key} {found}; the config needs {block.global_shape}.")


class ReferenceReader(TensorReader):
    """Gives a run's tensors as they were when it began. Those that do not train are stored only once."""

    @property
    def has_reference(self) -> bool:
        return bool(self._frozen and any(key.startswith(REFERENCE) for key in self._frozen._chunks.entries))

    def fill(self, blocks: Iterable[ShardedTensor]) -> None:
        super().fill(replace(b, key=REFERENCE + b.key) if REFERENCE + b.key in self else b for b in blocks)


def _write(
    blocks: list[ShardedTensor], writer: ChunkWriter, planner: Any, group: dist.ProcessGroup | None
) -> dict[Path, int]:
    first = group is None or group.rank() == 0
    state = _state_dict(blocks)
    if first:  # Megatron's own `load` expects this entry; our other state is JSON beside the tensors
        common = state[ShardedObject("common_state", None, (1,), (0,)).unique_key] = io.BytesIO()
        torch.save([{}], common)
    with _plain_errors():
        dcp.save(state, storage_writer=writer, planner=planner, process_group=group, no_dist=group is None)
    if first:
        save_config(CheckpointingConfig("torch_dist", 1), str(writer.path))
    return writer.checksums


def _state_dict(blocks: list[ShardedTensor]) -> dict[str, Any]:
    """As Megatron hands blocks to torch. Its own function for this needs a process group."""
    entries = defaultdict(list)
    for block in blocks:
        entries[block.key].append(CheckpointableShardedTensor.from_sh_ten(block))
    return {key: LocalShardsContainer(some) if len(some) > 1 else some[0] for key, some in entries.items()}


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps every rank's failure in a BaseException; callers want the cause, such as a full disk."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as failures:
        error, _ = next(iter(failures.failures.values()))
        raise error from None
