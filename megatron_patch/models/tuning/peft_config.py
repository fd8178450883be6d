"""An adapter's config, and which modules it selects by PEFT's rules."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ValidationError

from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG
from megatron_patch.config.keys import Count, Fraction, Positive, Whole
from megatron_patch.errors import UserError
from megatron_patch.files import read_json

ALL_LINEAR = "all-linear"

#: Settings that change what an adapter computes.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "target_parameters", "layer_replication"),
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
    found += ["peft_type"] * (str(settings.get("peft_type")).upper() != "LORA")
    found += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in _KEEP_THE_BASE)
    if found:
        raise UserError(
            f"{path} has {found[0]}={settings.get(found[0])}, and only plain LoRA is supported. "
            "Merge it with PEFT, and give the merged model."
        )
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
