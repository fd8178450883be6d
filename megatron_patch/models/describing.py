"""The tokenizer and processor files that a run would use, for those who need no weights."""

from dataclasses import replace

from megatron_patch.checkpoint.descriptions import Patches, merge_patches
from megatron_patch.checkpoint.huggingface import fetch, is_adapter, is_hub_id
from megatron_patch.config.parse import parse_config
from megatron_patch.config.schema import Config, all_keys
from megatron_patch.errors import UserError
from megatron_patch.models.locate import Location, locate


def locate_start(config: Config) -> Location:
    """As `open_start` resolves it, but for what a task attaches. Only parts and an adapter's local base are read."""
    model, adapter = config.without("path").model, config.lora.path  # a family's own files hold only weights
    changed = adapter or model.new_tokens or any(all_keys()[name].affects == "start" for name in model.added)
    if not (model.path or model.vision or adapter):
        raise UserError("Name the model with --model, or its parts with model.vision and model.language.")
    if model.path and not is_adapter(fetch(model.path, weights=False)):
        location = locate(model.path, weights=False)
        if location.manifest and location.manifest.patches:
            from megatron_patch.models.assembly import patched_files

            location = location.with_files(patched_files(location.files, inherited_patches(location)))
            model = replace(model, path=str(location.folder))
        if not changed:
            return location

    from megatron_patch.models.start import open_unattached  # it imports Megatron

    reads_weights = model.vision or (not (adapter and model.path) and _checks_local_base(str(adapter or model.path)))
    model = replace(model, init=model.init if reads_weights else "random")
    return open_unattached(replace(config, model=model)).location


def inherited_patches(checkpoint: Location) -> Patches:
    """What a next stage takes over. Formats 1 and 2 also stored the caps that came from `data.seq_length`."""
    manifest = checkpoint.manifest
    assert manifest is not None
    settings = (manifest.training or {}).get("settings")
    if settings is None or checkpoint.family.task != "chat":
        return manifest.patches
    keys = [f"{key}={value}" for key, value in settings.items() if key.startswith("data.") and value is not None]
    inputs = checkpoint.family.inputs(checkpoint.files, parse_config(keys).data)
    return merge_patches(manifest.patches, inputs.export_patches())


def _checks_local_base(path: str) -> bool:
    """Whether it is an adapter that knows its base's weights, and those need no download."""
    from megatron_patch.models.start import adapter_base
    from megatron_patch.models.tuning.peft_config import read_peft_config
    from megatron_patch.models.tuning.peft_files import base_fingerprint

    if not is_adapter(folder := fetch(path, weights=False)):
        return False
    is_local = not is_hub_id(adapter_base(path, read_peft_config(folder)))
    return is_local and base_fingerprint(fetch(path, weights=True)) is not None
