"""This rank's place in the layout, and the process groups that go with it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_patch.runtime import cpu_shim
from megatron_patch.runtime.layout import Layout


@dataclass(frozen=True)
class Groups:
    layout: Layout
    device: torch.device
    megatron: Any  #: its ProcessGroupCollection, with tp, pp, cp, dp, dp_cp, ep and expt_dp
    alone: dist.ProcessGroup  #: this rank by itself, for a module that is not sharded
    everyone: dist.ProcessGroup  #: a `long_timeout_group`
    replica: dist.ProcessGroup  #: the ranks that hold one copy of the model, over gloo

    @property
    def reads_data(self) -> bool:
        """One rank per replica runs a loader. It is on the first stage."""
        return self.replica.rank() == 0


def init_groups(layout: Layout, everyone: dist.ProcessGroup, timeout_minutes: int = 30) -> Groups:
    if layout.device == "cpu":
        cpu_shim.install()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.virtual_pipeline if layout.virtual_pipeline > 1 else None,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=timeout_minutes,
        create_gloo_process_groups=False,  # only its own optimizer checkpoints use them, and each takes many sockets
    )
    model_parallel_cuda_manual_seed(0)
    megatron = ProcessGroupCollection.use_mpu_process_groups()
    replica_of = from_all_ranks(everyone, megatron.dp.rank())
    replicas = [[rank for rank, at in enumerate(replica_of) if at == replica] for replica in range(layout.data)]
    replica, _ = dist.new_subgroups_by_enumeration(replicas, timedelta(minutes=timeout_minutes), backend="gloo")
    alone, _ = dist.new_subgroups(group_size=1)
    device = torch.device("cuda", torch.cuda.current_device()) if layout.device == "cuda" else torch.device("cpu")
    return Groups(layout, device, megatron, alone, everyone, cast(dist.ProcessGroup, replica))


def long_timeout_group() -> dist.ProcessGroup:
    """All ranks over gloo, for waits that may take hours: sharding, a download, a save or an export."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timedelta(days=1)))


def on_first_rank[T](group: dist.ProcessGroup, work: Callable[[], T]) -> T:
    """Runs `work` on the group's first rank, and gives every rank its result."""
    box: list[Any] = [work() if group.rank() == 0 else None]
    if group.size() > 1:
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def from_all_ranks[T](group: dist.ProcessGroup, value: T) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values
