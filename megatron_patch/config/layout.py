"""How a run is spread over its ranks, with every default resolved."""

from dataclasses import dataclass

from megatron_patch.config.schema import Config, Precision, Recompute
from megatron_patch.errors import UserError


@dataclass(frozen=True)
class Layout:
    device: str  #: "cpu" or "cuda"
    precision: Precision
    recompute: Recompute
    tensor: int
    sequence: bool
    pipeline: int
    virtual_pipeline: int
    context: int
    data: int
    replicated_tower: bool  #: `parallel.vision=data`
    stage_layers: tuple[int, ...]  #: decoder layers; stage i runs on pipeline rank i % pipeline
    overlap: bool
    transformer_engine: bool

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.context * self.data

    def __str__(self) -> str:
        parts = [f"TP{self.tensor}{'+SP' if self.sequence else ''}", f"PP{self.pipeline}"]
        if self.pipeline > 1:
            parts[-1] += f" (layers {'+'.join(map(str, self.stage_layers))})"
        parts += [f"CP{self.context}", f"DP{self.data}"]
        tower = ", tower replicated" if self.replicated_tower else ""
        return f"{' x '.join(parts)}{tower}, {self.precision} on {self.device}"


def data_parallel_size(config: Config, ranks: int) -> int:
    """The number of model copies. Refuses ranks and batch sizes that do not divide."""
    parallel, train = config.parallel, config.train
    if ranks % parallel.replica_size:
        raise UserError(
            f"parallel.tensor={parallel.tensor} x parallel.pipeline={parallel.pipeline} x "
            f"parallel.context={parallel.context} does not divide the number of ranks, {ranks}. "
            f"Start a multiple of {parallel.replica_size} (--nproc), or change the layout."
        )
    replicas = ranks // parallel.replica_size
    rows = replicas * train.micro_batch_size
    if train.global_batch_size % rows:
        raise UserError(
            f"train.micro_batch_size={train.micro_batch_size} x {replicas} data-parallel ranks does not divide "
            f"train.global_batch_size={train.global_batch_size}. Make the global batch a multiple of {rows}."
        )
    return replicas
