"""What transformers computes. It loads the weights itself, and works out the positions itself."""

import copy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
import transformers

from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.source import ModelSource
from megatron_patch.models.weights import StoredWeights
from megatron_patch.tasks.chat.batch import IGNORED, Batch


@dataclass(frozen=True)
class Reference:
    loss: float
    logits: torch.Tensor  #: [labels, vocab], in the batches' order
    gradients: dict[str, torch.Tensor]  #: by the names in the mapping


def compute_reference(source: ModelSource, batches: list[Batch], dtype: torch.dtype, device: torch.device) -> Reference:
    transformers.logging.set_verbosity_error()  # it lists every tensor beyond a cut
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False  # on by default, for the patch embedding's convolution
    with TemporaryDirectory(prefix="megatron-patch-") as scratch:
        folder = source.location.folder
        if not isinstance(source.weights, StoredWeights):
            write_huggingface(source, folder := Path(scratch, "export"))
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, config=copy.deepcopy(source.config), dtype=dtype, trust_remote_code=False
        ).to(device)
        labels = sum(int((batch.target != IGNORED).sum()) for batch in batches)
        loss, logits = 0.0, []
        for batch in batches:
            arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.to_transformers().items()}
            output = model(**arguments, num_items_in_batch=labels)
            output.loss.backward()
            loss += output.loss.item()
            predicts_label = F.pad(arguments["labels"][:, 1:] != IGNORED, (0, 1))
            logits.append(output.logits.detach()[predicts_label].cpu())
    gradients = {
        source.mapping.usual_name(name): torch.zeros(weight.shape) if weight.grad is None else weight.grad.cpu()
        for name, weight in model.named_parameters()
    }
    return Reference(loss, torch.cat(logits), gradients)
