"""Tensors in Megatron's distributed format ("torch_dist"), which any layout can read."""

import io
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies.checkpointable import CheckpointableShardedTensor, LocalShardsContainer
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata

from megatron_patch.checkpoint.blocks import whole
from megatron_patch.errors import UserError

FROZEN = "frozen"  #: a checkpoint within a LoRA run's, with the weights that never change
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float16", "bfloat16", "float32", "float64"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def write_blocks(blocks: Iterable[ShardedTensor], folder: Path, group: dist.ProcessGroup) -> None:
    """Every rank of `group` writes its blocks. They must cover each tensor exactly once, replicas aside."""
    planner = MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    _write([block for block in blocks if is_main_replica(block.replica_id)], folder, planner, group)


def write_lazily(outlines: dict[str, torch.Tensor], make: Callable[[str], torch.Tensor], folder: Path) -> None:
    """Writes in one process, a tensor at a time. `outlines` are meta tensors with each key's shape and type."""

    class Planner(MCoreSavePlanner):
        def resolve_data(self, item: Any) -> Any:
            return make(item.index.fqn) if item.index.fqn in outlines else super().resolve_data(item)

    planner = Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
    _write([whole(key, outline) for key, outline in outlines.items()], folder, planner, None)


class TensorReader:
    """Reads any blocks of a checkpoint's tensors, with no process group."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._reader = folder, _Reader(folder)
        self._frozen = TensorReader(folder / FROZEN) if (folder / FROZEN).is_dir() else None

    def __contains__(self, key: str) -> bool:
        return key in self._reader.metadata.state_dict_metadata or bool(self._frozen and key in self._frozen)

    def fill(self, blocks: Iterable[ShardedTensor]) -> None:
        if frozen := self._frozen:
            blocks = list(blocks)
            frozen.fill(block for block in blocks if block.key in frozen)
            blocks = [block for block in blocks if block.key not in frozen]
        # In rounds, because a request can name a block only once, and a tied weight is wanted twice.
        rounds: dict[int, list[ShardedTensor]] = defaultdict(list)
        seen: dict[tuple[str, tuple[int, ...]], int] = defaultdict(int)
        for block in blocks:
            self._check(block)
            rounds[seen[block.key, block.global_offset]].append(block)
            seen[block.key, block.global_offset] += 1
        for some in rounds.values():
            with _plain_errors():
                dcp.load(_state_dict(some), storage_reader=self._reader, no_dist=True)

    def _check(self, block: ShardedTensor) -> None:
        stored = getattr(self._reader.metadata.state_dict_metadata.get(block.key), "size", None)
        if stored != block.global_shape:
            found = "is missing" if stored is None else f"has shape {tuple(stored)}"
            raise UserError(f"In {self._reader.path}, {block.key} {found}; the config needs {block.global_shape}.")


def _write(blocks: list[ShardedTensor], folder: Path, planner: Any, group: dist.ProcessGroup | None) -> None:
    first = group is None or group.rank() == 0
    state = _state_dict(blocks)
    if first:  # Megatron's own `load` expects this entry; our other state is JSON beside the tensors
        common = state[ShardedObject("common_state", None, (1,), (0,)).unique_key] = io.BytesIO()
        torch.save([{}], common)
    # The writer keeps a file's tensors until it closes it, so a lone process writes a file per tensor.
    writer = _Writer(folder, single_file_per_rank=group is not None, per_thread_copy_ahead=0)
    with _plain_errors():
        dcp.save(state, storage_writer=writer, planner=planner, process_group=group, no_dist=group is None)
    if first:
        save_config(CheckpointingConfig("torch_dist", 1), str(folder))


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


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save reports a failed write as a position mismatch, and the chain does not reach the other ranks.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a checkpoint has no use for")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's reader unpickles the index without limits, which would let a checkpoint run code."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self.metadata: Metadata = _MetadataUnpickler(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(f"Cannot read the checkpoint index {folder / '.metadata'}: {error}.") from None

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self.metadata
