"""The tokenizer and processor files that a run would use, for those who need no weights."""

from dataclasses import replace

from megatron_patch.checkpoint.huggingface import fetch, is_adapter
from megatron_patch.config.schema import Config, LoraConfig
from megatron_patch.errors import UserError
from megatron_patch.models.locate import Location, locate


def locate_start(config: Config) -> Location:
    """As `open_start` resolves it, but for a new locator. Only a model from parts needs its weights."""
    model, adapter = config.model, config.lora.path
    if not (model.path or model.vision or adapter):
        raise UserError("Name the model with --model, or its parts with model.vision and model.language.")
    changed = adapter or model.new_tokens or model.image_size
    if model.path and not is_adapter(fetch(model.path, weights=False)):
        location = locate(model.path, weights=False)
        if location.manifest and location.manifest.patches:
            from megatron_patch.models.assembly import patched_files

            location = Location(patched_files(location.files, location.manifest.patches), location.family, None)
            model = replace(model, path=str(location.folder))
        if not changed:
            return location

    from megatron_patch.models.start import open_start  # it imports Megatron

    model = replace(model, init=model.init if model.vision else "random", projector=None)
    return open_start(Config(model, config.data, lora=LoraConfig(path=adapter), regions=config.regions)).location
