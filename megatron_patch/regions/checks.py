"""The keys that the region task cannot honour."""

from dataclasses import asdict

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.regions.config import CaptionerConfig
from megatron_patch.regions.keys import RegionsConfig, given_options

#: The others shape chat samples.
_DATA_KEYS = {
    "path",
    "shuffle",
    "packing",
    "seq_length",
    "val_fraction",
    "workers",
    "max_skipped",
    "balance",
    "streams",
    "resampling",
    "added",
}


def check_run(source: ModelSource, model: CaptionerConfig, config: Config) -> None:
    if config.parallel.context > 1:
        raise UserError("A region's caption is too short to split over ranks. Set parallel.context=1.")
    defaults = asdict(DataConfig())
    for key, value in asdict(config.data).items():
        if key not in _DATA_KEYS and value != defaults[key]:
            raise UserError(f"data.{key} does not apply to region captioning. Remove the key.")
    _check_design(model, config)
    caption_room(model, config)
    if RegionsConfig.of(config).cached_images:
        backbone = "tower.encoder." if model.encoder_config else "tower.sam.vision_encoder."
        if any(key.startswith(backbone) for key in plan_tuning(source, config).trained):
            raise UserError("The image encoder trains, so its results cannot be cached. Set regions.cached_images=0.")


def _check_design(model: CaptionerConfig, config: Config) -> None:
    remedy = "Remove the key, or build a new model from model.vision and model.language."
    if RegionsConfig.of(config).encoder and config.model.path:
        raise UserError(f"regions.encoder cannot change the encoder of {config.model.path}. {remedy}")
    for key, value in given_options(RegionsConfig.of(config)).items():
        if value != (stored := getattr(model.design, key)):
            raise UserError(f"regions.{key}={value}, but the model was built with {stored}. {remedy}")


def caption_room(model: CaptionerConfig, config: Config) -> int:
    """The most tokens of a caption that are trained."""
    prefix, most = model.design.prefix_length, RegionsConfig.of(config).max_tokens
    limits = {
        "data.seq_length": config.data.seq_length,
        "the model's context": model.text_config.max_position_embeddings,
    }
    for name, limit in limits.items():
        if most is None and prefix >= limit:
            raise UserError(f"A prefix of {prefix} tokens leaves no room for a caption in {name} of {limit}.")
        if most and prefix + most > limit:
            raise UserError(
                f"A prefix of {prefix} tokens and regions.max_tokens={most} exceed {name} of {limit}. "
                "Lower regions.max_tokens."
            )
    return most or min(limits.values()) - prefix
