"""The tensors in an adapter's folder. Each file and each tensor is either used, or refused by name."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from megatron_patch.checkpoint.huggingface import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    MODEL_FILES,
    TRAINER_FILES,
    WEIGHT_FILES,
    SafetensorsFolder,
    holds_model,
)
from megatron_patch.errors import UserError
from megatron_patch.models.assembly import Borrowed
from megatron_patch.models.common.mapping import Mapping

PREFIX = "base_model.model."
PICKLED_ADAPTER_FILE = "adapter_model.bin"
TOWER_FILE = "vit.safetensors"  #: ms-swift's lora_llm tuner keeps the trained tower and projector in it
#: In the tensor file's metadata. There it stays with the factors, and PEFT does not complain of an unknown key.
FINGERPRINT_KEY = "base_fingerprint"

#: What torch.compile, DistributedDataParallel, FSDP and activation checkpointing put into names
_TORCH_WRAPPING = re.compile(r"^module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
#: What PEFT does, with the adapter's name where a raw state dict has it
_PEFT_WRAPPING = re.compile(
    r"(\.token_adapter)?\.base_layer(?=\.)|\.original_module(?=\.)|\.modules_to_save(\.default)?(?=\.)"
    r"|(?<=\.lora_[AB])\.[^.]+(?=\.weight$)|(?<=\.trainable_tokens_delta)\.[^.]+$"
)


@dataclass
class AdapterTensors:
    """By the names in the rules."""

    factors: dict[str, Borrowed] = field(default_factory=dict)
    rows: dict[str, Borrowed] = field(default_factory=dict)  #: of trainable tokens
    whole: dict[str, Borrowed] = field(default_factory=dict)
    originals: dict[str, Borrowed] = field(default_factory=dict)  #: what PEFT kept beside the copy that it trained
    earlier_names: bool = False  #: the factors are named as in an earlier release of transformers


def base_fingerprint(folder: Path) -> str | None:
    return _factor_file(folder).metadata.get(FINGERPRINT_KEY)


def _factor_file(folder: Path) -> SafetensorsFolder:
    for name in (ADAPTER_FILE, PICKLED_ADAPTER_FILE):
        if (folder / name).exists():
            return SafetensorsFolder(folder, name)
    remedy = f"If the model beside it is merged already, remove {ADAPTER_CONFIG}." * holds_model(folder)
    raise UserError(f"{folder} has an {ADAPTER_CONFIG}, but no {ADAPTER_FILE}. {remedy or 'Copy or save it again.'}")


def read_adapter_tensors(folder: Path, mapping: Mapping) -> AdapterTensors:
    found, main = AdapterTensors(), _factor_file(folder)
    if not any(".lora_" in name for name in main.tensors):
        raise UserError(
            f"The adapter {folder} holds no LoRA factors. DeepSpeed ZeRO-3 leaves such a file unless it gathers the "
            "weights. Save the adapter again."
        )
    for file in [main, *_other_files(folder, main)]:
        for stored in file.tensors:
            name = _PEFT_WRAPPING.sub("", _TORCH_WRAPPING.sub("", stored).removeprefix(PREFIX))
            usual, tensor = mapping.usual_name(name), Borrowed(file, stored)
            if ".lora_" in name:
                kind = found.factors
                found.earlier_names |= name != mapping.live_name(usual)
            elif ".token_adapter." in name:
                kind = found.rows
            else:
                kind = found.originals if ".original_module." in stored else found.whole
            _check_values(tensor, kind.setdefault(usual, tensor))
    return found


def _other_files(folder: Path, main: SafetensorsFolder) -> list[SafetensorsFolder]:
    """An adapter saved in both formats must be the same in both."""
    known = (ADAPTER_FILE, PICKLED_ADAPTER_FILE, TOWER_FILE)
    no_weights = (*known, *TRAINER_FILES, *(MODEL_FILES if holds_model(folder) else ()), ".*")
    for file in sorted(file for pattern in WEIGHT_FILES for file in folder.glob(pattern)):
        if file.is_file() and not any(map(file.match, no_weights)):
            raise UserError(
                f"The adapter's folder holds {file}, which neither PEFT nor megatron-patch reads. If it has trained "
                "weights, merge the adapter with the trainer that wrote it. If not, move it out of the folder."
            )
    read = {tensor.file for tensor in main.tensors.values()}
    return [SafetensorsFolder(folder, name) for name in known if (folder / name).exists() and folder / name not in read]


def _check_values(tensor: Borrowed, first: Borrowed) -> None:
    """`first` is the first tensor that was found for the same place."""
    stored = tensor.folder.tensors[tensor.name]
    if not stored.shape or 0 in stored.shape:
        raise UserError(
            f"In {stored.file}, {tensor.name} is empty. DeepSpeed ZeRO-3 leaves such tensors unless it gathers the "
            "weights. Save the adapter again."
        )
    values = tensor.folder.read(tensor.name)
    if not all(piece.float().isfinite().all() for piece in values.split(4096)):
        raise UserError(
            f"In {stored.file}, {tensor.name} has values that are not finite, as a run leaves them that diverged. "
            "Use an earlier checkpoint of that run."
        )
    if first is not tensor and not torch.equal(first.folder.read(first.name), values):
        raise UserError(
            f"{first.name} in {first.folder.tensors[first.name].file} and {tensor.name} in {stored.file.name} are one "
            "tensor with two different values. Remove the one that is not meant."
        )
