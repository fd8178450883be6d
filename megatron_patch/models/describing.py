"""The tokenizer and processor files that a run would use, for those who need no weights."""

from megatron_patch.checkpoint.huggingface import fetch, is_adapter
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.locate import Location, locate


def locate_start(config: Config) -> Location:
    """As `open_start` resolves it. A plain model needs no Megatron, and only one from parts needs its weights."""
    model, path = config.model, config.lora.path or config.model.path
    if not (path or model.vision):
        raise UserError("Name the model with --model, or its parts with model.vision and model.language.")
    if path and not (model.vision or model.new_tokens or config.lora.path or is_adapter(fetch(path, weights=False))):
        return locate(path, weights=False)

    from megatron_patch.models.start import open_path, open_start
    from megatron_patch.models.tuning.tokens import add_tokens

    if model.vision or path is None:
        return open_start(config).location
    source = open_path(path, model.path if config.lora.path else None, random_seed=0)  # so that no weights are fetched
    return add_tokens(source, model.new_tokens).location
