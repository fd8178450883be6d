"""What a step has to compute: some rows of the data, or else full ones, as the loader would deal them out."""

import copy
import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.packing import balance, best_fit_packs, even_runs
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import flop_estimate
from megatron_patch.tasks.base import MicroBatch, Task
from megatron_patch.tasks.chat.task import ChatTask, image_tokens

FEWEST_ROWS, MOST_ROWS, ENOUGH_TOKENS = 64, 512, 2**17  #: of a survey
VISUAL_SHARE, LABELLED_SHARE = 0.5, 0.25  #: of a row's tokens, without data
USUAL_IMAGE_TOKENS = 1024  #: likewise, unless data.max_pixels says fewer
_ROWS_AT_ONCE = 8  # bounds the pixels that a survey holds
_DEALT_REPLICAS, _DEALT_ROWS = 16, 64  # a larger step is scaled up from one of this size


class Work(NamedTuple):
    """Of a row or a micro-batch."""

    tokens: float
    labelled: float
    pairs: float  #: of tokens of which one attends to the other
    patches: float = 0
    frames: float = 0
    tower_flops: float = 0  #: of a forward pass
    front_flops: float = 0  #: all that a task with a model of its own does before the decoder
    flops: float = 0  #: useful ones, as MFU counts them

    @classmethod
    def of(
        cls, architecture: Architecture, lengths: Sequence[int], labelled: int, frames: Sequence[tuple[int, int]]
    ) -> Self:
        tower_flops = sum(architecture.tower.frame_flops(*frame) for frame in frames)
        pairs = sum(length**2 for length in lengths) / 2
        return cls(sum(lengths), labelled, pairs, sum(map(math.prod, frames)), len(frames), tower_flops)

    @classmethod
    def total(cls, rows: Iterable["Work"], divisor: float = 1) -> Self:
        return cls(*(sum(column) / divisor for column in zip(*rows, strict=True)))


@dataclass(frozen=True)
class Workload:
    rows: Sequence[Work]
    joins_rows: bool = True  #: whether rows share a micro-batch when train.micro_batch_size is not set
    samples: int = 0  #: that made these rows; 0 if they are made up
    samples_per_pass: int = 0
    _dealt: dict[tuple[int | None, ...], tuple[int, Work]] = field(default_factory=dict, init=False)

    def micro_batches(self, config: Config, replicas: int) -> tuple[int, Work]:
        rows, size = config.train.global_batch_size // replicas, config.train.micro_batch_size
        if (known := (rows, replicas, size, config.data.seq_length)) not in self._dealt:
            own = self._busiest(min(replicas, _DEALT_REPLICAS), min(rows, _DEALT_ROWS), config.data.balance)
            if size or not self.joins_rows:
                count = rows // (size or 1)
            else:
                packs = best_fit_packs([int(row.tokens) for row in own], config.data.seq_length)
                count = math.ceil(len(packs) * rows / len(own))
            self._dealt[known] = count, Work.total(own, count * len(own) / rows)
        return self._dealt[known]

    def step_flops(self, config: Config) -> float:
        return Work.total(self.rows, len(self.rows)).flops * config.train.global_batch_size

    def _busiest(self, replicas: int, rows_each: int, balances: bool) -> list[Work]:
        """Its rows in the median one of as many steps as take in all the rows."""
        endless, size, busiest = itertools.cycle(self.rows), replicas * rows_each, []
        for _ in range(math.ceil(len(self.rows) / size)):
            step = list(itertools.islice(endless, size))
            bins = balance([row.flops for row in step], replicas) if balances else even_runs(size, replicas)
            busiest.append(max(([step[number] for number in numbers] for numbers in bins), key=_flops))
        return sorted(busiest, key=_flops)[len(busiest) // 2]


def _flops(rows: list[Work]) -> float:
    return sum(row.flops for row in rows)


def with_config(task: Task, config: Config) -> Task:
    """For other sizes of batches and rows, without reading its tokenizer again."""
    other = copy.copy(task)
    other.config = config
    return other


def full_rows(source: ModelSource, config: Config, task: Task) -> Workload:
    """One sample of data.seq_length in each. A task that is no chat has its own dearest row."""
    if not isinstance(task, ChatTask) and (dearest := with_config(task, _by_row(config)).dearest_micro_batch()):
        return Workload([_measured(task, dearest)], joins_rows=False)
    tower, length = source.architecture.tower, config.data.seq_length
    frames = tower.dearest_frames(int(VISUAL_SHARE * length), min(USUAL_IMAGE_TOKENS, image_tokens(tower, config)))
    sizes = [length], math.ceil(LABELLED_SHARE * length), frames
    flops = flop_estimate(source, config)(*sizes)
    if task.has_reference:
        flops += source.architecture.training_flops(*sizes, frozen=False, adapted=True) / 2  # one forward pass
    return Workload([Work.of(source.architecture, *sizes)._replace(flops=flops)])


def survey(task: Task, data: Data) -> Workload:
    """The first rows that a run would draw."""
    rows: list[Work] = []
    samples = 0
    with closing(with_config(task, _by_row(task.config)).loader(data, 0, 1)) as loader:
        for _ in range(MOST_ROWS // _ROWS_AT_ONCE):
            step = loader.next_step()
            rows += [_measured(task, task.micro_batch(batch)) for batch in step.batches]
            samples += step.samples
            has_enough = len(rows) >= FEWEST_ROWS and sum(row.tokens for row in rows) >= ENOUGH_TOKENS
            if has_enough or samples >= loader.samples_per_pass:
                break
    if not rows:
        return full_rows(task.source, task.config, task)
    return Workload(rows, isinstance(task, ChatTask), samples, loader.samples_per_pass)


def _by_row(config: Config) -> Config:
    train = replace(config.train, global_batch_size=_ROWS_AT_ONCE, micro_batch_size=1, steps=None, fill_last_step=False)
    return replace(config, train=train, data=replace(config.data, workers=0))


def _measured(task: Task, row: MicroBatch) -> Work:
    architecture = task.source.architecture
    if isinstance(task, ChatTask):
        return Work.of(architecture, row.lengths, row.labelled, row.frames)._replace(flops=row.flops)
    in_decoder = architecture.training_flops([row.tokens], row.labelled, [], frozen=True, adapted=True)
    work = Work.of(architecture, [row.tokens], row.labelled, [])
    return work._replace(front_flops=max(0.0, row.flops - in_decoder), flops=row.flops)
