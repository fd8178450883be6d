"""The one way from what a user names to an opened model. Changes are functions from one such model to another."""

from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from megatron_patch.checkpoint.hub import fetch, is_hub_id, split_revision
from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG, OWN_BASE, holds_model, is_adapter
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.assembly import as_exported, redescribed
from megatron_patch.models.chat_template import files_with_template
from megatron_patch.models.family import family_for_parts
from megatron_patch.models.fingerprint import fingerprint
from megatron_patch.models.locate import inherited_patches, locate
from megatron_patch.models.source import ModelSource, first_layers, lacking_carried, read_model, unannounced
from megatron_patch.models.tuning.lora import add_adapter, check_adapter_keys, merged
from megatron_patch.models.tuning.peft_files import PeftConfig, base_fingerprint, read_peft_config
from megatron_patch.models.tuning.peft_import import with_adapter
from megatron_patch.models.tuning.tokens import add_tokens

_NAME_ANOTHER = "--base, or model.path beside lora.path,"


def open_model(
    model: str | Config, base: str | None = None, *, random_seed: int | None = None, together: bool = False
) -> ModelSource:
    """A hub id, a Hugging Face folder, a PEFT adapter, a checkpoint or a run folder; or what a run's keys name.

    Those keys may also name parts, and their family's own changes are applied. `base` replaces the base model that an
    adapter names. With `random_seed`, stored weights are ignored. With `together`, all ranks share the work.
    """
    if isinstance(model, Config):
        source = _open_parts(model) if model.model.vision else _open_for_run(model, together)
        return with_template(source, model.model.chat_template)
    if is_adapter(fetch(model, weights=False)):
        return _open_adapter(model, base, random_seed, together)
    if base is not None:
        raise UserError(f"{model} has no {ADAPTER_CONFIG}. Give the folder of a PEFT adapter, or no base.")
    return _open_plain(model, random_seed)


def open_start(
    config: Config, layers: int | None = None, verifying: bool = False, for_estimate: bool = False
) -> ModelSource:
    """The model that a run starts from: opened, and then with each change that its keys ask for. All ranks call it.

    `layers` keeps only the first ones of each stack. When `verifying`, a new adapter is noisy and none drops out.
    """
    source = replace(open_model(config, together=dist.is_initialized()), for_estimate=for_estimate)
    can_be_base = source.location.family.task == "chat" and config.model.init == "pretrained" and not source.in_memory
    base = source.named if can_be_base else None

    if not config.model.vision and (source.adapter is None or config.lora.rank == 0):
        source = replace(merged(source), new_tokens=())  # an earlier run's are now like any others
    if attachment := source.location.choose_task(config).attachment:
        if source.location.attachment is None:
            source = attachment.attach(source, config)
        if source.adapter is None:
            config = replace(config, lora=attachment.lora_defaults(config.lora, source.mapping))
    source = add_tokens(source, config.model.new_tokens)
    if layers is not None:
        source = first_layers(source, layers)
    if source.adapter is None and config.lora.rank:
        source = _with_new_adapter(source, config, base, verifying)
    check_keys_fit(source, config)
    if verifying and source.adapter:
        source = replace(source, adapter=replace(source.adapter, dropout=0.0))
    return source


def with_template(source: ModelSource, named: str | None) -> ModelSource:
    """`named` is the value of model.chat_template."""
    return redescribed(source, files_with_template(source.location.files, named)) if named else source


def check_keys_fit(source: ModelSource, config: Config) -> None:
    """What a model stores need not be said again, but must not be contradicted."""
    lora, location = config.lora, source.location
    if location.choose_task(config).attachment is not location.attachment:
        raise UserError(f"train.task={config.train.task} adds to the model, so start a new run from it as model.path.")
    if source.adapter:
        check_adapter_keys(source, config)
    elif lora.rank:
        raise UserError("This run started without LoRA. Remove the lora keys, or use a new run.dir.")
    elif lora.rank is None and (lora.alpha or lora.dropout or lora.targets):
        raise UserError("The lora keys have no effect without lora.rank. Set it, to 16 for example.")


def adapter_base(path: str, config: PeftConfig) -> str:
    """As transformers finds it: a local folder that also holds a model is its own adapter's base."""
    folder, named = fetch(path, weights=False), config.base_model_name_or_path
    if not is_hub_id(path) and holds_model(folder):
        return path
    if not named:
        raise UserError(f"{folder / ADAPTER_CONFIG} names no base model. Give one with --base, or as model.path.")
    own = folder / OWN_BASE  # found here, wherever the adapter has been copied
    return str(own) if Path(named).name == OWN_BASE and (own / "config.json").exists() else named


def _open_adapter(path: str, given: str | None, random_seed: int | None, together: bool) -> ModelSource:
    config = read_peft_config(folder := fetch(path, weights=True))
    name = given or adapter_base(path, config)
    revision = config.revision if name == config.base_model_name_or_path else None
    try:
        files = fetch(name, weights=False, revision=revision)
        if is_adapter(files) and not (files.samefile(folder) and holds_model(files)):
            raise UserError(f"{name} has an adapter of its own.")
        if revision:
            files = fetch(name, weights=random_seed is None, revision=revision)
        base = _open_plain(str(files) if revision else name, random_seed)
        if base.adapter:
            raise UserError(f"{name} has an adapter of its own.")
    except UserError as error:
        raise UserError(f"{error} It is the base of the adapter {path}; {_NAME_ANOTHER} names another.") from None
    expected = None if given or random_seed is not None else base_fingerprint(folder)
    known = fingerprint(base, together=together) if expected or (together and random_seed is None) else None
    if expected and expected != known:
        raise UserError(
            f"The adapter {path} was trained on other weights than {name} holds now. Use {_NAME_ANOTHER} "
            "to name the base that it was trained on, or to apply it to these weights all the same."
        )
    source = with_adapter(replace(as_exported(base), new_tokens=(), named=base), folder, config)
    return source if random_seed is not None else _naming_base(source, name, base, known)


def _open_plain(path: str, random_seed: int | None) -> ModelSource:
    location = locate(path, weights=random_seed is None)
    if location.manifest:
        share = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        location.manifest.check(location.folder, *share)
    elif random_seed is None and (unmerged := location.family.merge_stored_adapter(location)):
        return unmerged
    return read_model(location, random_seed=random_seed)


def _open_parts(config: Config) -> ModelSource:
    for key in ("model.vision", "model.language"):
        if is_adapter(fetch(config[key], weights=False)):
            raise UserError(f"{key}={config[key]} has an {ADAPTER_CONFIG}. Merge that adapter with PEFT first.")
    family = family_for_parts(fetch(config["model.vision"], weights=False))
    family.refuse_foreign_keys(config.all_added)  # before the large downloads
    return family.assemble(config)


def _open_for_run(config: Config, together: bool) -> ModelSource:
    seed = config.train.seed if config.model.init == "random" else None
    if config.lora.path:
        stored = open_model(config.lora.path, config.model.path, random_seed=seed, together=together)
    elif config.model.path is not None:
        stored = open_model(config.model.path, random_seed=seed, together=together)
    else:
        raise UserError("Set model.path to a hub id, a Hugging Face folder or a Megatron checkpoint.")
    patches = inherited_patches(stored.location) if stored.location.manifest else stored.patches
    inherited = as_exported(replace(stored, patches=patches))
    if seed is not None and (lacking := lacking_carried(inherited)):  # there is no telling their shapes
        announcing = {"config.json": unannounced(inherited.location.files, lacking.values())}
        inherited = as_exported(replace(inherited, patches=announcing))
    source = inherited.location.family.change(inherited, config.model)
    if source is not inherited and source.adapter:  # its base no longer holds these weights
        source = replace(source, adapter=replace(source.adapter, base=None))
    return replace(source, named=stored.named if config.lora.path else stored)


def _with_new_adapter(source: ModelSource, config: Config, base: ModelSource | None, verifying: bool) -> ModelSource:
    fresh = source.location.family.fresh_parts(config.model) if config.model.vision else []
    source = add_adapter(source, config, noisy=verifying, in_full=fresh)
    if base is None:
        return source
    known = fingerprint(base) if dist.is_initialized() and not verifying else None
    return _naming_base(source, str(config.model.path), base, known)


def _naming_base(source: ModelSource, name: str, base: ModelSource, known: str | None) -> ModelSource:
    """So that it means the same from another working directory, and after a run or a hub repository has gone on.

    `known` is the base's fingerprint. A dry run spares itself that, and an export works it out if there is none.
    """
    assert source.adapter is not None
    folder = fetch(name, weights=False) if base.in_memory else base.location.folder
    on_hub = is_hub_id(name) and not (base.in_memory or base.location.manifest)
    path, revision = (split_revision(name)[0], folder.name) if on_hub else (str(folder.resolve()), None)
    return replace(source, adapter=replace(source.adapter, base=path, revision=revision, fingerprint=known))
