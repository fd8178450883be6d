"""The same model under the files and tensor names of the other checkpoint format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.descriptions import PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILE, apply_patches
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, remove_matching, write_json
from megatron_patch.models.assembly import as_exported, patched_files, redescribed, renamed_types
from megatron_patch.models.common.processor import read_template, reading_files
from megatron_patch.models.internvl.changes import DROPPED_BLOCKS, with_tile_size
from megatron_patch.models.internvl.config import InternViTShape, read_config
from megatron_patch.models.internvl.config_keys import native_keys, original_keys
from megatron_patch.models.internvl.input_settings import choice
from megatron_patch.models.internvl.native_files import finish_native_files, set_adds_bos, write_files
from megatron_patch.models.internvl.processor_files import OriginalFiles, native_processor_files, original_settings
from megatron_patch.models.internvl.styles import STYLES, text_template
from megatron_patch.models.internvl.tokenizer import load_tokenizer
from megatron_patch.models.source import ModelSource, first_layers

_OF_ONE_FORMAT = ("*.py", *TEMPLATE_FILES, *PROCESSOR_FILES)


def reformat(source: ModelSource, name: str, in_memory: bool = False) -> ModelSource:
    """Only a model that stays `in_memory`, where `adapt` can mend it, may have pixel shuffle v1 in transformers."""
    to_native = name == "transformers"
    if to_native == (source.config.original_language is None):
        return source
    if source.config.by_columns and not in_memory:
        raise UserError(
            "This model has pixel shuffle v1 (ps_version in config.json), and transformers' format has only v2. "
            "Export it in its own format."
        )
    depth = max(source.architecture.decoder.layers, source.architecture.tower.layers)  # it may have been cut
    named, source = source.location.files, with_tile_size(as_exported(source))
    earlier, files = source.location.files, patched_files(source.location.files, {})
    remove_matching(files, _OF_ONE_FORMAT)
    with reading_files(named):
        if to_native:
            _write_native(earlier, files, in_memory)
        else:
            _write_original(earlier, files)
    if dropped := read_json(earlier / "config.json").get(DROPPED_BLOCKS):
        apply_patches(files, {"config.json": {DROPPED_BLOCKS: dropped}})
    other = first_layers(redescribed(source, files), depth)
    other.config.by_columns = source.config.by_columns
    types = renamed_types(source.mapping, source.tensor_types, other.mapping)
    if other.architecture.decoder.tied and not to_native:  # OpenGVLab's class does not tie them again after loading
        types[other.mapping.head] = types[other.mapping.embedding]
    return replace(other, tensor_types=types)


def for_servers(source: ModelSource) -> ModelSource:
    """In transformers' format vLLM ignores the select layer and runs every block, so only those that run are kept."""
    tower = source.architecture.tower
    assert isinstance(tower, InternViTShape)
    if source.config.original_language or tower.used_layers == tower.layers:
        return source
    source = as_exported(source)
    config = read_json(source.location.files / "config.json")
    keys = {
        "vision_feature_layer": -1,
        "vision_config": config["vision_config"] | {"num_hidden_layers": tower.used_layers},
        DROPPED_BLOCKS: config.get(DROPPED_BLOCKS, 0) + tower.layers - tower.used_layers,
    }
    return redescribed(source, patched_files(source.location.files, {"config.json": keys}))


def adapt(model: Any) -> None:
    """Lets transformers' model run what it otherwise cannot."""

    def by_columns(_: Any, arguments: tuple[Any, ...]) -> Any:
        side = round(arguments[0].shape[1] ** 0.5)  # [tiles, tokens, channels]
        return arguments[0].unflatten(1, (side, side)).transpose(1, 2).flatten(1, 2)

    if model.config.vision_feature_layer == 0:  # which transformers takes for "keep no hidden states"
        model.config.vision_feature_layer = -1 - model.config.vision_config.num_hidden_layers
    if model.config.by_columns:
        model.model.multi_modal_projector.register_forward_pre_hook(by_columns)


def _write_native(original: Path, files: Path, in_memory: bool) -> None:
    write_json(files / "config.json", native_keys(read_json(original / "config.json")))
    style = None
    if not in_memory:  # there the inputs still follow the original's rules
        write_files(files, native_processor_files(original))
        style = STYLES[choice("template", OriginalFiles(original).settings.style, STYLES)]
    finish_native_files(files, original, style)


def _write_original(native: Path, files: Path) -> None:
    write_json(files / "config.json", original_keys(read_json(native / "config.json"), read_config(native)))
    apply_patches(files, original_settings(native))
    tokenizer = load_tokenizer(native)
    rendered = tokenizer.apply_chat_template(
        [{"role": "user", "content": ""}], chat_template=read_template(native) or "none", tokenize=False
    )
    # In this format the tokenizer adds it. Some models name their turns' first token so.
    if writes_bos := tokenizer.bos_token not in (None, "<|im_start|>") and rendered.startswith(tokenizer.bos_token):
        set_adds_bos(files, tokenizer, True)
    template = text_template(read_json(files / "config.json")["template"], tokenizer.bos_token if writes_bos else "")
    apply_patches(files, {TOKENIZER_FILE: {"chat_template": template}})  # for servers
