"""What transformers computes. It loads the weights itself, and works out the positions itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from megatron_patch.models.common.labels import IGNORED
from megatron_patch.models.conversion import huggingface_tensors, load_pretrained, own_files
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.adapter import weight_name
from megatron_patch.models.tuning.lora import read_factors
from megatron_patch.models.tuning.rows import row_rules
from megatron_patch.tasks.chat.samples import FlatBatch
from megatron_patch.verification.routing import Flips, SharedChoices


@dataclass(frozen=True)
class Reference:
    loss: float
    logits: torch.Tensor  #: [labels, vocab], in the batches' order
    gradients: dict[str, torch.Tensor]  #: by the names in the mapping
    flips: Flips | None = None  #: if it was given our choices of experts


@contextmanager
def loaded(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Iterator[Any]:
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False  # on by default, for the patch embedding's convolution
    if own := source.location.family.own_reference(source.config):
        model = own.load(source, *_stored_tensors(source), dtype).to(device)
    else:
        model = load_pretrained(source, dtype, device)
    if source.architecture.decoder.experts:
        model.set_experts_implementation("eager")  # which takes fp64, and shares no kernel with ours
    with source.location.family.as_reference(model):
        yield model


def compute_reference(
    source: ModelSource,
    batches: list[FlatBatch],
    dtype: torch.dtype,
    device: torch.device,
    recompute: bool = False,
    choices: SharedChoices | None = None,
    run: Callable[..., tuple[float, torch.Tensor]] | None = None,
) -> Reference:
    """`run` stands in for `run_batches`."""
    with loaded(source, dtype, device) as model:
        if recompute:
            model.train().gradient_checkpointing_enable()
        loss, logits = (run or run_batches)(model, batches, device, choices)
    gradients = {
        name: torch.zeros(weight.shape) if weight.grad is None else weight.grad.cpu()
        for name, weight in model.named_parameters()
    }
    if own := source.location.family.own_reference(source.config):
        names = [name for rule in source.mapping.rules for name in rule.sources]
        gradients = {name: own.as_stored(name, source.config, gradients) for name in names}
    else:
        gradients = {source.mapping.usual_name(name): gradient for name, gradient in gradients.items()}
    return Reference(
        loss, logits, gradients | dict(_added_gradients(source, gradients)), choices.flips if choices else None
    )


def _stored_tensors(source: ModelSource) -> tuple[list[str], Callable[[str], torch.Tensor]]:
    """Their names, and what reads one: from the model's files or, if it has none as it is, from its export."""
    if folder := own_files(source):
        return list(folder.tensors), folder.read
    tensors = dict(huggingface_tensors(source))
    return list(tensors), tensors.pop


def run_batches(
    model: Any, batches: list[FlatBatch], device: torch.device, choices: SharedChoices | None = None
) -> tuple[float, torch.Tensor]:
    """The mean loss, whose gradient it leaves in the model, and the logits that predict labels."""
    labels = sum(int((batch.run.targets != IGNORED).sum()) for batch in batches)
    loss, logits = 0.0, []
    for number, batch in enumerate(batches):
        arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.padded().to_transformers().items()}
        if choices:
            choices.give_to(model, number, batch)
        output = model(**arguments, num_items_in_batch=labels)
        following = F.pad(arguments["labels"][:, 1:], (0, 1), value=IGNORED)
        predicting = output.logits[following != IGNORED]
        # torch's fp32 softmax adds up a vocabulary term by term on a CPU, and loses the many tiny terms of a trained
        # model. That alone puts errors of 1e-3 into SmolVLM's gradients, so they start from the same loss in fp64.
        losses = F.cross_entropy(predicting.double(), following[following != IGNORED], reduction="none")
        if batch.run.weights is not None:  # transformers takes none
            losses = losses * batch.run.weights[batch.run.targets != IGNORED].to(device)
        (share := losses.sum() / labels).backward()
        loss += (output.loss if batch.run.weights is None else share).item()
        logits.append(predicting.detach().cpu())
    return loss, torch.cat(logits)


def _added_gradients(source: ModelSource, gradients: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """transformers ran the merged model. The chain rule gives the gradients of what was merged into it."""
    for rule, table in row_rules(source.mapping, source.new_tokens):
        yield rule.rows[0].name, gradients[table.rows[0].name][list(source.new_tokens)]
    if source.adapter:
        for module in source.adapter.modules:
            merged = source.adapter.scale_of(module) * gradients[weight_name(module)].double()
            a, b = read_factors(source, module, tuple(merged.shape))
            yield f"{module}.lora_A.weight", b.mT.double() @ merged
            yield f"{module}.lora_B.weight", merged @ a.mT.double()
