"""What is to be planned: a model, its keys and its rows, whatever the GPUs and the layout."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from megatron_patch.config.schema import Config
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import Tuning, plan_tuning
from megatron_patch.models.tuning.selection import piece_of
from megatron_patch.planning.memory import ModelMemory, Peak, Recomputed
from megatron_patch.planning.sizes import Sizes
from megatron_patch.planning.workload import Work, Workload, with_config
from megatron_patch.runtime.layout import Layout
from megatron_patch.tasks.base import Task, make_task
from megatron_patch.tasks.chat.task import ChatTask, image_tokens


@dataclass(frozen=True)
class Job:
    source: ModelSource
    config: Config
    task: Task
    workload: Workload
    _dearest: dict[tuple[int | None, ...], Sizes] = field(default_factory=dict, init=False)

    @cached_property
    def tuning(self) -> Tuning:
        return plan_tuning(self.source, self.config)

    @cached_property
    def memory(self) -> ModelMemory:
        return ModelMemory(self.source, self.tuning)

    @cached_property
    def entries(self) -> dict[str, int]:
        """Of each tensor, whole."""
        rules = [*self.source.mapping.rules, *(rule for rule, _ in self.tuning.added.values())]
        return {rule.key: math.prod(rule.shape) for rule in rules}

    @cached_property
    def trained(self) -> Counter[str]:
        """The entries that train in each part, and in the experts."""
        pieces: Counter[str] = Counter()
        for key in self.tuning.rates:
            pieces[piece_of(self.tuning.host(key), self.source.mapping)] += self.entries[key]
        return pieces

    @property
    def _minds_layout(self) -> bool:
        """The plain chat task is the same in all, so it need not be asked or made again."""
        return type(self.task) is not ChatTask

    def changed(self, keys: Mapping[str, Any]) -> "Job":
        return replace(self, config=with_keys(self.config, keys))

    def dearest(self, config: Config) -> Sizes:
        """`config` may have another layout and micro-batch size than the job's."""
        rows, parallel = config.train.micro_batch_size, config.parallel
        key = (rows, parallel.tensor, parallel.context) if self._minds_layout else (rows,)
        if key not in self._dearest:
            if made_up := with_config(self.task, config).dearest_micro_batch():
                self._dearest[key] = Sizes.of(made_up)
            else:
                tower, length = self.source.architecture.tower, config.data.seq_length
                self._dearest[key] = Sizes.dearest(tower, length, rows or 1, image_tokens(tower, config))
        return self._dearest[key]

    def micro_batches(self, config: Config, replicas: int) -> tuple[int, Work]:
        """How many the busiest replica has in a step, and their mean."""
        count, work = self.workload.micro_batches(config, replicas)
        if self._minds_layout and config.parallel.context != self.config.parallel.context:
            # A task may run other tokens when its samples are split.
            surveyed = replace(config, parallel=self.config.parallel)
            work = work._replace(tokens=work.tokens * self.dearest(config).tokens / self.dearest(surveyed).tokens)
        return count, work

    def usual(self, config: Config, replicas: int) -> Sizes:
        if not self.workload.joins_rows:
            return self.dearest(config)
        work, merge = self.micro_batches(config, replicas)[1], self.source.architecture.tower.merge
        count = math.ceil(work.frames)
        side = merge * max(1, round(math.sqrt(work.patches / max(count, 1)) / merge))
        return Sizes(lengths=(math.ceil(work.tokens),), labelled=round(work.labelled), frames=((side, side),) * count)

    def dearest_peak(self, config: Config, layout: Layout, rank: int, total: float | None) -> tuple[Peak, Recomputed]:
        """Of a step in which every row is as dear as the keys allow."""
        count = most_micro_batches(config, layout.data)
        memory, sizes = self.memory.rank(layout, rank, total), self.dearest(config)
        recomputed = memory.recomputed(sizes, count)
        return memory.peak(sizes, recomputed, count), recomputed

    def check(self, config: Config, device: str, ranks: int) -> None:
        """Raises as `train` would for these keys."""
        config.validate()
        plan_layout(config, self.source.architecture, device, ranks)
        if self._minds_layout:
            make_task(self.source, config)


def most_micro_batches(config: Config, replicas: int) -> int:
    return config.train.global_batch_size // (replicas * (config.train.micro_batch_size or 1))


def with_keys(config: Config, keys: Mapping[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for key, value in keys.items():
        config[key] = value
    return config
