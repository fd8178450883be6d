"""`verify` on one rank."""

import itertools
from dataclasses import dataclass, replace

from megatron_patch.config.schema import Config
from megatron_patch.data.annotations import as_dataset
from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import round_up
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.runtime.groups import init_groups, on_first_rank, patient_group
from megatron_patch.runtime.layout import Layout
from megatron_patch.tasks.chat.batch import Batch
from megatron_patch.tasks.chat.loading import open_loader
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.compare import Errors, compare
from megatron_patch.verification.probe import MEDIA, probe_samples

TOLERANCES = {"fp32": 1e-4, "bf16": 0.1}


@dataclass(frozen=True)
class Verdict:
    layout: Layout
    errors: Errors
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.errors.worst <= self.tolerance

    def __str__(self) -> str:
        errors = self.errors
        ranked = sorted(errors.gradients.items(), key=lambda item: -item[1])
        failing = [item for item in ranked if item[1] > self.tolerance]
        word = "PASS" if self.passed else "FAIL"
        lines = [
            f"Relative error against transformers at {self.layout}",
            f"  loss           {errors.loss:.1e}",
            f"  logits         {errors.logits:.1e}",
            f"  gradient norm  {errors.gradient_norm:.1e}",
            f"  gradients of {len(ranked)} tensors, {len(failing)} above the tolerance; the worst:",
            *(f"                 {error:.1e}  {name}" for name, error in failing[:10] or ranked[:1]),
            f"{word}: the worst is {errors.worst:.1e}, the tolerance {self.tolerance:.0e}.",
        ]
        return "\n".join(lines)


def run_verification(config: Config, device: str, layers: int | None, tolerance: float | None) -> Verdict:
    everyone = patient_group()
    # As few rows as hold every kind of sample and fill the layout.
    rows_at_once = config.train.micro_batch_size * max(1, everyone.size() // config.parallel.replica_size)
    rows = round_up(len(MEDIA), rows_at_once)
    train = replace(config.train, global_batch_size=rows)
    config = replace(config, train=train, model=replace(config.model, drop_path=None))
    source = open_start(config, layers, probing=True)
    if source.location.task != "chat":
        raise UserError(
            f"transformers has no model for the {source.location.task} task to compare with. Give a chat model."
        )
    layout = plan_layout(config, source.architecture, device, everyone.size())
    task = ChatTask(source, config)
    batches = on_first_rank(everyone, lambda: _global_batch(task))
    errors = compare(task, init_groups(layout, everyone, config.runtime.timeout_minutes), batches)
    return Verdict(layout, errors, TOLERANCES[layout.precision] if tolerance is None else tolerance)


def _global_batch(task: ChatTask) -> list[Batch]:
    data, rows, size = task.config.data, task.config.train.global_batch_size, task.config.train.micro_batch_size
    if data.path is None:
        encoder = task.encoder(training=False)
        return [encoder.batch(list(some)) for some in itertools.batched(probe_samples(encoder, rows), size)]
    with as_dataset(data.path) as path:
        loader = open_loader(path, task.inputs, replace(data, workers=0), split="train", batch_size=size, repeat=True)
        return list(itertools.islice(loader, rows // size))
