"""`verify` on pairs. transformers gets every conversation whole and by itself, with its own copy of the media.

The reference is the model with what trains scaled down a little, since equal ones would hide a wrong reward.
"""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_patch.data.datasets.kinds import require_kinds
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.record import Turn
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.models.common.labels import IGNORED
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.models.tuning.rows import ROWS
from megatron_patch.models.weights import Weights
from megatron_patch.preference.encoder import PairBatch, PairEncoder
from megatron_patch.preference.losses import Answers, counts
from megatron_patch.preference.records import KIND, Branch, Pair, conversations
from megatron_patch.preference.task import PreferenceTask
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import FlatBatch
from megatron_patch.verification.check import Check
from megatron_patch.verification.reference import Reference, compute_reference, loaded
from megatron_patch.verification.routing import SharedChoices
from megatron_patch.verification.rows import (
    MOST_BATCHES,
    PROBE_LENGTH,
    StoredRow,
    first_rows,
    probe_rows,
    readable_rows,
    takes_video,
)


@dataclass(kw_only=True)
class _Batch(PairBatch):
    apart: FlatBatch  #: a row for each conversation


@dataclass(frozen=True)
class _Scaled:
    weights: Weights
    factors: dict[str, float]  #: by key

    def fill(self, blocks: Iterable[ShardedTensor]) -> None:
        self.weights.fill(blocks := list(blocks))
        for block in blocks:
            if factor := self.factors.get(block.key):
                block.data.copy_((block.data * factor).bfloat16())  # so that no stored type rounds it further


@dataclass(frozen=True)
class PairCheck(Check):
    task: PreferenceTask

    @property
    def start(self) -> ModelSource:
        source = self.task.source
        tuning = plan_tuning(source, self.task.config)
        factors = {key: 0.5 if key in tuning.added else 0.99 for key in tuning.trained if not key.startswith(ROWS)}
        return replace(source, weights=_Scaled(source.weights, factors))

    def conversations(self, shards: Data | None) -> list[StoredRow]:
        rows = first_rows(self.task, shards)
        pairs = [row for row in rows if row.record.kind == KIND] if shards else map(_as_pair, rows)
        return [row._replace(record=each) for row in pairs for each in conversations(row.record)]

    def global_batches(self, shards: Data | None) -> Iterator[list[Any]]:
        task, train = self.task, self.task.config.train
        length = task.config.data.seq_length
        encoder = PairEncoder(task.inputs, length, task.keys, augment=False)
        short = PairEncoder(task.inputs, min(length, PROBE_LENGTH), task.keys, augment=False)
        chat, encoded, fault = ChatTaskEncoder(task.inputs, length), [], None
        for key, record, members in self._rows(shards, MOST_BATCHES * train.global_batch_size):
            for each in [encoder] if shards else [short, encoder]:
                try:
                    (pair,) = each.tokenize(key, record, random.Random(0))
                    apart = [chat.add_pixels(side, members) for side in (pair.chosen, pair.rejected)]
                    encoded.append((each.add_pixels(pair, members), apart))
                    break
                except (Skip, MediaError) as error:
                    fault = error
        if not encoded:
            raise UserError(f"None of the first rows can be used: {fault}. Give pairs that can, with data.path.")
        endless = itertools.batched(itertools.cycle(encoded), train.micro_batch_size or 1)
        for _ in range(0, len(encoded), train.global_batch_size):
            yield [
                _Batch(
                    **vars(encoder.collate([pair for pair, _ in some])),
                    apart=chat.collate([side for _, sides in some for side in sides]),
                )
                for some in itertools.islice(endless, train.global_batch_size // (train.micro_batch_size or 1))
            ]

    def _rows(self, shards: Data | None, count: int) -> Iterator[StoredRow]:
        if shards is None:
            yield from map(_as_pair, probe_rows(count, takes_video(self.task)))
            return
        data = self.task.config.data
        dataset = require_dataset(shards, "train", replace(data, resampling=False))
        require_kinds(dataset, PairEncoder)
        yield from readable_rows(dataset, count)

    def expected(
        self,
        batches: list[Any],
        dtype: torch.dtype,
        device: torch.device,
        recompute: bool,
        choices: SharedChoices | None,
    ) -> Reference:
        at_start: list[Any] = [None] * len(batches)
        if self.task.has_reference:
            with loaded(self.start, dtype, device) as model, torch.no_grad():
                at_start = [_scores(model, batch.apart, device)[0] for batch in batches]
            del model
        run = partial(self._run, at_start)
        return compute_reference(self.task.source, batches, dtype, device, recompute, choices, run)

    def _run(
        self, at_start: list[Any], model: Any, batches: list[Any], device: torch.device, choices: SharedChoices | None
    ) -> tuple[float, torch.Tensor]:
        lengths = [(batch.apart.padded().target != IGNORED).sum(dim=1).view(-1, 2).to(device) for batch in batches]
        totals, loss, logits = counts(torch.cat(lengths)), 0.0, []
        for number, batch in enumerate(batches):
            if choices:
                choices.give_to(model, number, batch.apart)
            logps, predicting = _scores(model, batch.apart, device)
            answers = Answers(logps, at_start[number], lengths[number], logps.new_tensor(batch.margins))
            own = torch.stack([total / totals[name] for name, total in self.task.pair_loss.sums(answers).items()]).sum()
            own.backward()
            loss += own.item()
            logits.append(predicting)
        return loss, torch.cat(logits)


def _scores(model: Any, batch: FlatBatch, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """[pairs, 2]: each answer's log-probability. And the logits that predict labels."""
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.padded().to_transformers().items()}
    following = F.pad(arguments.pop("labels")[:, 1:], (0, 1), value=IGNORED)
    is_label = following != IGNORED
    predicting = model(**arguments).logits[is_label]
    losses = F.cross_entropy(predicting.double(), following[is_label], reduction="none")
    by_answer = [each.sum() for each in losses.split(is_label.sum(dim=1).tolist())]
    return -torch.stack(by_answer).view(-1, 2), predicting.detach().cpu()


def _as_pair(row: StoredRow) -> StoredRow:
    """A made-up conversation, against the same with another answer or, if it has two images, with those swapped."""
    record = row.record
    *earlier, answer = record.turns
    chosen = Branch((answer,), tuple(range(len(record.images))), tuple(range(len(record.videos))))
    rejected = replace(chosen, turns=(Turn("assistant", ("no such thing.",)),))
    if len(record.images) == 2:
        rejected = replace(chosen, images=(1, 0))
    turns = tuple(replace(turn, context=turn.role == "assistant") for turn in earlier)
    return row._replace(record=replace(record, kind=KIND, turns=turns, payload=Pair(chosen, rejected)))
