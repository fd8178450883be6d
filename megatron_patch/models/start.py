"""From what a user names to a model: the one that a run starts from, or a trained one to use."""

import importlib
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from megatron_patch.checkpoint.huggingface import fetch, is_adapter
from megatron_patch.config.schema import TASK_SECTIONS, Config, ModelConfig
from megatron_patch.errors import UserError
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.locate import locate
from megatron_patch.models.registry import LOCATOR, family_for_parts
from megatron_patch.models.source import ModelSource, first_layers, open_model
from megatron_patch.models.tuning.lora import add_adapter, check_adapter_keys, merged, search_defaults
from megatron_patch.models.tuning.peft_import import adapter_base, with_adapter
from megatron_patch.models.tuning.tokens import add_tokens


def open_start(config: Config, layers: int | None = None, probing: bool = False) -> ModelSource:
    """`layers` keeps only the first ones of each stack. When `probing`, a new adapter is noisy and none drops out."""
    source, base = _open_named(config)
    if not config.model.vision and (source.adapter is None or config.lora.rank == 0):
        source = replace(merged(source), new_tokens=())  # an earlier run's are now like any others
    if config.train.task == "search" and source.location.task == "chat":
        source = importlib.import_module(f"megatron_patch.models.{LOCATOR}.assembly").attach(source, config)
    if source.location.task == "search" and source.adapter is None:
        config = replace(config, lora=search_defaults(config.lora, source.mapping))
    source = add_tokens(source, config.model.new_tokens)
    if layers is not None:
        source = first_layers(source, layers)
    if source.adapter is None and config.lora.rank:
        # An adapter's run would otherwise leave a projector that was just drawn at random as it is.
        fresh = config.model.vision and not config.model.projector and source.location.task != "regions"
        source = add_adapter(source, config, base, noisy=probing, in_full=["projector"] if fresh else [])
    check_keys_fit(source, config)
    return replace(source, adapter=replace(source.adapter, dropout=0.0)) if probing and source.adapter else source


def check_keys_fit(source: ModelSource, config: Config) -> None:
    """What a model stores need not be said again, but must not be contradicted."""
    lora, task = config.lora, source.location.task
    config.train.check_task(task)
    for other, section in TASK_SECTIONS.items():
        if other != task and getattr(config, section) != getattr(Config(), section):
            remedy = "Set train.task=search" if other == "search" else "Give a SAM as model.vision"
            raise UserError(f"The {section} keys have no effect on the {task} task. {remedy}, or remove them.")
    if source.adapter:
        check_adapter_keys(source, config)
    elif lora.rank:
        raise UserError("This run started without LoRA. Remove the lora keys, or use a new run.dir.")
    elif lora.rank is None and (lora.alpha or lora.dropout or lora.targets):
        raise UserError("The lora keys have no effect without lora.rank. Set it, to 16 for example.")


def open_trained(path: str, base: str | None = None) -> ModelSource:
    """An export, hub id, checkpoint, run folder or PEFT adapter, with the processor settings of its training."""
    return as_exported(open_path(path, base))


def open_path(path: str, base: str | None = None, random_seed: int | None = None) -> ModelSource:
    """`base` replaces the base model that an adapter names."""
    if is_adapter(folder := fetch(path, weights=False)):
        base = base or adapter_base(folder)
        try:
            source = None if is_adapter(Path(base)) else open_path(base, None, random_seed)
            if source is None or source.adapter:
                raise UserError(f"{base} has an adapter of its own.")
        except UserError as error:
            raise UserError(
                f"{error} It is the base of the adapter {path}; --base or model.path names another."
            ) from None
        plain = replace(as_exported(source), new_tokens=())
        return with_adapter(plain, _lasting(base, source), fetch(path, weights=True))
    if base is not None:
        raise UserError(f"{path} has no adapter_config.json. Give the folder of a PEFT adapter, or no base.")
    location = locate(path, weights=random_seed is None)
    if location.manifest:
        share = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        location.manifest.check(location.folder, *share)
    elif random_seed is None and location.family.has("unmerged"):
        return location.family.module("unmerged").open_merged(location) or open_model(location)
    return open_model(location, random_seed=random_seed)


def _open_named(config: Config) -> tuple[ModelSource, str | None]:
    """The model, and what a new adapter would name as its base."""
    model = config.model
    if model.vision:
        return family_for_parts(fetch(model.vision, weights=False)).module("assembly").assemble(config), None
    path = config.lora.path or model.path
    if path is None:
        raise UserError("Set model.path to a hub id, a Hugging Face folder or a Megatron checkpoint.")
    seed = config.train.seed if model.init == "random" else None
    stored = open_path(path, model.path if config.lora.path else None, seed)
    source = _changed(as_exported(stored), model)
    can_be_base = source.location.task != "regions" and seed is None and not source.in_memory
    return source, _lasting(path, stored) if can_be_base else None


def _changed(source: ModelSource, keys: ModelConfig) -> ModelSource:
    if source.location.family.has("changes"):
        changed = source.location.family.module("changes").change(source, keys)
        if changed is not source and changed.adapter:
            return replace(changed, adapter=replace(changed.adapter, base=None))
        return changed
    for key in ("projector", "image_size", "select_layer"):
        if getattr(keys, key) is not None:
            raise UserError(f"model.{key} applies only to InternVL. Remove the key.")
    return source


def _lasting(path: str, source: ModelSource) -> str:
    """Means the same from another working directory, and after a run that it names has gone on."""
    return str((Path(path) if source.in_memory else source.location.folder).resolve()) if Path(path).exists() else path
