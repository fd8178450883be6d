"""One whole training step, optimizer included: ours, and transformers' in each way that its users run it."""

import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from megatron_patch.models.common.attention import Segments
from megatron_patch.models.common.labels import IGNORED
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.common.stack import DTYPES
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import EncodedSample, FlatBatch
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import prepare
from megatron_patch.training.optimizer import Optimizer
from megatron_patch.training.reference import ReferenceWeights

TORCH_FLASH = "torch_flash_attention"
TrainingStep = Callable[[], tuple[float, float]]  #: returns the loss and the gradient's norm


@dataclass(frozen=True)
class Way:
    rows: str  #: "padded", "single" or "packed"
    labelled_logits_only: bool = False
    liger: bool = False  #: with Liger's kernels for the norms, the rotation and SwiGLU
    experts: str | None = None  #: its `experts_implementation`


def batches_of(encoder: ChatTaskEncoder, samples: list[EncodedSample], rows: str, micro_batch: int) -> list[FlatBatch]:
    groups = [list(some) for some in itertools.batched(samples, 1 if rows == "single" else micro_batch)]
    return [encoder.collate([encoder.pack_selected_samples(some)] if rows == "packed" else some) for some in groups]


def our_step(task: ChatTask, batches: list[FlatBatch], device: str) -> tuple[TrainingStep, Engine]:
    groups = init_groups(plan_layout(task.config, task.source.architecture, device, 1), long_timeout_group())
    engine = Engine(task, groups)
    optimizer = Optimizer(engine, task.config.optimizer)
    optimizer.load_weights(task.source.weights)
    if task.has_reference:
        ReferenceWeights(optimizer).read(task.source.weights)
    micro_batches = prepare(task, batches, groups.device)

    def step() -> tuple[float, float]:
        loss = engine.forward_backward(micro_batches).item() / sum(each.labelled for each in micro_batches)
        return loss, optimizer.step(engine.tuning.lr)

    return step, engine


def peer_attention(device: str) -> str:
    """The fastest that is installed."""
    kinds = {"flash_attn_interface": "flash_attention_3", "flash_attn": "flash_attention_2"} if device == "cuda" else {}
    return next((kind for module, kind in kinds.items() if importlib.util.find_spec(module)), "sdpa")


def _torch_flash(module: Any, *heads: torch.Tensor, **passed: Any) -> tuple[torch.Tensor, None]:
    """What the flash-attn package would do for one row, by torch's copy of its kernel. SDPA would take Qwen's windows
    one by one, which nobody who cares for speed puts up with."""
    if module.is_causal:
        offsets, longest = module.config.samples.offsets, module.config.samples.longest
    else:
        offsets, longest = passed["cu_seq_lens_q"], int(passed["max_length_q"])
    query, key, value = (each[0].transpose(0, 1) for each in heads[:3])
    sizes = offsets, offsets, longest, longest
    output, *_ = torch.ops.aten._flash_attention_forward(query, key, value, *sizes, 0.0, module.is_causal, False)
    return output[None], None


def load_peer(task: ChatTask, device: str, way: Way) -> Any:
    """In bf16 it keeps no fp32 copy of the weights, which is faster than what we do and less exact."""
    transformers.logging.disable_progress_bar()
    config, attention = task.config, peer_attention(device)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        config.model.path,
        dtype=DTYPES[str(config.train.precision)],
        attn_implementation=attention,
        experts_implementation=way.experts,
    )
    if (attention, device, config.train.precision) == ("sdpa", "cuda", "bf16") and way.rows != "padded":
        transformers.AttentionInterface.register(TORCH_FLASH, _torch_flash)
        for section in (model.config.text_config, model.config.vision_config):
            section._attn_implementation_internal = TORCH_FLASH
    print(f"transformers' attention: {model.config.vision_config._attn_implementation}", flush=True)
    if way.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2_5_vl

        apply_liger_kernel_to_qwen2_5_vl(fused_linear_cross_entropy=False, model=model)
    if config.train.recompute == "full":
        model.gradient_checkpointing_enable()
    return model.to(device).train()


def peer_step(task: ChatTask, model: Any, batches: list[FlatBatch], way: Way) -> TrainingStep:
    settings, device = task.config.optimizer, model.device
    lr, _ = settings.peaks(adapted=False)
    adamw = torch.optim.AdamW(model.parameters(), lr, (settings.beta1, settings.beta2), fused=True)
    adamw.zero_grad()
    labels = sum(int((batch.run.targets != IGNORED).sum()) for batch in batches)
    inputs = []
    for batch in map(FlatBatch.padded, batches):
        arguments = batch.to_transformers() | {"use_cache": False}
        if way.labelled_logits_only:
            kept = (batch.target[0] != IGNORED).nonzero()[:, 0]
            arguments |= {"labels": batch.target[0, kept], "logits_to_keep": kept}
        inputs.append({name: v.to(device) if torch.is_tensor(v) else v for name, v in arguments.items()})

    samples = [Segments(batch.run.lengths, device) for batch in batches]

    def loss_of(arguments: dict) -> torch.Tensor:
        if not way.labelled_logits_only:
            return model(**arguments, num_items_in_batch=labels).loss
        logits = model(**arguments | {"labels": None}).logits[0]
        return F.cross_entropy(logits.float(), arguments["labels"], reduction="sum") / labels

    def step() -> tuple[float, float]:
        losses = []
        for arguments, each in zip(inputs, samples, strict=True):
            model.config.text_config.samples = each
            (loss := loss_of(arguments)).backward()
            losses.append(loss.detach())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_grad, foreach=True)
        adamw.step()
        adamw.zero_grad()
        return torch.stack(losses).sum().item(), norm.item()

    return step
