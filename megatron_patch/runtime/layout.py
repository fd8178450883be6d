"""How a run is spread over its ranks, with every default resolved."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


def stage_ranges(stage_layers: Sequence[int]) -> list[range]:
    """From each stage's number of layers to the layers that it holds."""
    return [range(first, end) for first, end in pairwise([0, *accumulate(stage_layers)])]


@dataclass(frozen=True)
class Layout:
    device: str  #: "cpu" or "cuda"
    precision: str  #: "bf16" or "fp32"
    recompute: str | int  #: a number of layers, or "none", "selective", "full" or "auto"
    recompute_tower: str | int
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
    expert: int = 1  #: the ranks of a stage that hold one copy of its experts, whatever else they share

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.context * self.data

    @property
    def expert_copies(self) -> int:
        """The ranks that hold the same experts."""
        return self.ranks // (self.pipeline * self.expert)

    @property
    def value_bytes(self) -> int:
        return 2 if self.precision == "bf16" else 4

    def runnable_count(self, count: int, forward_only: bool = False) -> int:
        """The micro-batches that the schedule takes for so many. Blank ones make up the difference."""
        if self.virtual_pipeline == 1:
            return max(count, 1)
        # Virtual stages take micro-batches in rounds. With a single round the first rank never leaves its warm-up,
        # and the exchange of shapes deadlocks with the others' backward passes.
        return max(count + -count % self.pipeline, self.pipeline * (1 if forward_only else 2))

    def __str__(self) -> str:
        parts = [f"TP{self.tensor}{'+SP' if self.sequence else ''}", f"PP{self.pipeline}"]
        if self.pipeline > 1:
            parts[-1] += f" (layers {'+'.join(map(str, self.stage_layers))})"
        parts += [f"CP{self.context}", f"DP{self.data}"]
        experts = f", EP{self.expert}" if self.expert > 1 else ""
        tower = ", tower replicated" if self.replicated_tower else ""
        return f"{' x '.join(parts)}{experts}{tower}, {self.precision} on {self.device}"
