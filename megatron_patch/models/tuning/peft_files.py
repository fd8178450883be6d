"""The two files of a PEFT adapter: its config and its tensors."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BaseModel, ValidationError

from megatron_patch.checkpoint.huggingface import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    MODEL_FILES,
    TRAINER_FILES,
    WEIGHT_FILES,
    SafetensorsFolder,
    holds_model,
)
from megatron_patch.config.keys import Count, Fraction, Positive, Whole
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.assembly import Borrowed
from megatron_patch.models.common.mapping import Mapping

ALL_LINEAR = "all-linear"

#: Settings that change what an adapter computes.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  #: the other initialisations also change its weights


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


class PeftConfig(BaseModel):
    """The keys that matter to the result, with PEFT's defaults. Modules go by their names in a loaded model."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Count = 8
    lora_alpha: Positive = 8
    lora_dropout: Fraction = 0.0
    use_rslora: bool = False
    rank_pattern: dict[Pattern, Count] = {}
    alpha_pattern: dict[Pattern, Positive] = {}
    target_modules: Pattern | list[str]
    target_parameters: list[str] = []
    exclude_modules: Pattern | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: Pattern | list[Pattern] = []
    modules_to_save: list[Pattern] = []
    ensure_weight_tying: bool = False
    trainable_token_indices: list[Whole] | dict[str, list[Whole]] = []

    def adapts(self, module: str, is_linear: bool) -> bool:
        """`is_linear` is false for the head, as for all that all-linear leaves out."""
        within_saved = any(re.match(rf"(^|.*\.){saved}($|\..*)", module) for saved in self.modules_to_save)
        if within_saved or _matches(module, self.exclude_modules):
            return False
        if isinstance(self.target_modules, str):
            return is_linear if self.target_modules.lower() == ALL_LINEAR else _matches(module, self.target_modules)
        return module in self.target_modules or (_matches(module, self.target_modules) and self._in_layers(module))

    def adapts_parameter(self, name: str) -> bool:
        return _matches(name, self.target_parameters)

    def saves(self, tensor: str) -> bool:
        """Whether it lies in one of `modules_to_save`."""
        return any(f".{saved}." in f".{tensor}" for saved in self.modules_to_save)

    def rank_and_alpha(self, spellings: Iterable[str]) -> tuple[int, float]:
        """Of one module. For rsLoRA, the alpha that gives plain LoRA the same scale."""
        rank = _first_match(self.rank_pattern, spellings, self.r)
        return rank, self.plain_alpha(_first_match(self.alpha_pattern, spellings, self.lora_alpha), rank)

    def plain_alpha(self, alpha: float, rank: int) -> float:
        return alpha * rank**0.5 if self.use_rslora else alpha

    def _in_layers(self, module: str) -> bool:
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        stacks = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        starts = [rf"(?:^|.*?\.){stack}" for stack in stacks if stack] or [r".*?\.[^.]*"]
        found = next(filter(None, (re.match(rf"{start}\.(?P<layer>\d+)\.", module) for start in starts)), None)
        return not layers or bool(found and found["layer"] and int(found["layer"]) in layers)


def read_peft_config(folder: Path) -> PeftConfig:
    path = folder / ADAPTER_CONFIG
    settings: dict[str, Any] = {key: value for key, value in read_json(path).items() if value is not None}
    found = [key for key in _UNSUPPORTED if settings.get(key)]
    if str(settings.get("peft_type")).upper() != "LORA":
        found.append("peft_type")
    if settings.get("init_lora_weights", True) not in _KEEP_THE_BASE:
        found.append("init_lora_weights")
    if found:
        raise UserError(
            f"{path} has {found[0]}={settings.get(found[0])}, and only plain LoRA is supported. "
            "Merge it with PEFT, and give the merged model."
        )
    if settings.get("target_parameters"):
        settings.setdefault("target_modules", [])
    try:
        return PeftConfig.model_validate(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        raise UserError(f"{path} has {key}={settings.get(key)!r}. {fault['msg']}.") from None


def _matches(module: str, names: str | list[str]) -> bool:
    """A string is a pattern for the whole name. A list holds endings."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return f".{module}".endswith(tuple(f".{name}" for name in names))


def _first_match[T](patterns: dict[str, T], spellings: Iterable[str], default: T) -> T:
    matching = (key for key in patterns for module in spellings if re.match(rf"(.*\.)?({key})$", module))
    return patterns[key] if (key := next(matching, None)) is not None else default


PREFIX = "base_model.model."
PICKLED_ADAPTER_FILE = "adapter_model.bin"
TOWER_FILE = "vit.safetensors"  #: ms-swift's lora_llm tuner keeps the trained tower and projector in it
#: In the tensor file's metadata. There it stays with the factors, and PEFT does not complain of an unknown key.
FINGERPRINT_KEY = "base_fingerprint"

#: What torch.compile, DistributedDataParallel, FSDP and activation checkpointing put into names
_TORCH_WRAPPING = re.compile(r"^module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
#: What PEFT does, with the adapter's name where a raw state dict has it. The experts' factors go by their depth.
_PEFT_WRAPPING = re.compile(
    r"(\.token_adapter)?\.base_layer(?=\.)(?!\.lora_)|\.original_module(?=\.)|\.modules_to_save(\.default)?(?=\.)"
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
    remedy = "Copy or save it again."
    if holds_model(folder):
        remedy = f"If the model beside it is merged already, remove {ADAPTER_CONFIG}."
    raise UserError(f"{folder} has an {ADAPTER_CONFIG}, but no {ADAPTER_FILE}. {remedy}")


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
    for file in sorted(file for pattern in WEIGHT_FILES for file in folder.glob(pattern, case_sensitive=False)):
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
