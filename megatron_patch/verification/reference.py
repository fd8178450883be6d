"""What transformers computes. It loads the weights itself, and works out the positions itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from megatron_patch.checkpoint.blocks import read_whole
from megatron_patch.models.assembly import Supplied
from megatron_patch.models.conversion import in_format
from megatron_patch.models.pretrained import load_pretrained
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.lora import read_factors
from megatron_patch.models.tuning.rows import row_rules
from megatron_patch.models.weights import StoredWeights
from megatron_patch.tasks.chat.batch import IGNORED, Batch


@dataclass(frozen=True)
class Reference:
    loss: float
    logits: torch.Tensor  #: [labels, vocab], in the batches' order
    gradients: dict[str, torch.Tensor]  #: by the names in the mapping


def compute_reference(source: ModelSource, batches: list[Batch], dtype: torch.dtype, device: torch.device) -> Reference:
    transformers.logging.set_verbosity_error()  # it lists every tensor beyond a cut
    torch.backends.cudnn.allow_tf32 = False  # on by default, for the patch embedding's convolution
    native = in_format(source, "transformers", in_memory=True)
    model = load_pretrained(native, dtype, device)
    loss, logits = run_batches(model, batches, device)
    gradients = {
        native.mapping.usual_name(name): torch.zeros(weight.shape) if weight.grad is None else weight.grad.cpu()
        for name, weight in model.named_parameters()
    }
    if native.mapping is not source.mapping:  # the other format's names, by way of the Megatron tensors
        fill = StoredWeights(native.mapping, Supplied(dict(gradients))).fill
        fused = ((rule, read_whole(fill, rule.key, rule.shape)) for rule in source.mapping.rules)
        gradients = {name: part for rule, tensor in fused for name, part in rule.split(tensor).items()}
    return Reference(loss, logits, gradients | dict(_added_gradients(source, gradients)))


def run_batches(model: Any, batches: list[Batch], device: torch.device) -> tuple[float, torch.Tensor]:
    """The mean loss, whose gradient it leaves in the model, and the logits that predict labels."""
    labels = sum(int((batch.target != IGNORED).sum()) for batch in batches)
    loss, logits = 0.0, []
    for batch in batches:
        arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.to_transformers().items()}
        output = model(**arguments, num_items_in_batch=labels)
        output.loss.backward()
        loss += output.loss.item()
        predicts_label = F.pad(arguments["labels"][:, 1:] != IGNORED, (0, 1))
        logits.append(output.logits.detach()[predicts_label].cpu())
    return loss, torch.cat(logits)


def _added_gradients(source: ModelSource, gradients: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """transformers ran the merged model. The chain rule gives the gradients of what was merged into it."""
    for rule, table in row_rules(source.mapping, source.new_tokens):
        yield rule.rows[0].name, gradients[table.rows[0].name][list(source.new_tokens)]
    if source.adapter:
        for module in source.adapter.modules:
            merged = source.adapter.scale * gradients[f"{module}.weight"].double()
            a, b = read_factors(source, module, tuple(merged.shape))
            yield f"{module}.lora_A.weight", b.T.double() @ merged
            yield f"{module}.lora_B.weight", merged @ a.T.double()
