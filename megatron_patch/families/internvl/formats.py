"""The same model under the files and tensor names of the other checkpoint format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.descriptions import (
    PROCESSOR_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILE,
    JsonObject,
    apply_patches,
    replace_template,
)
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.changes import with_tile_size
from megatron_patch.families.internvl.config import DROPPED_BLOCKS, FOLDED, native_keys, original_keys, read_config
from megatron_patch.families.internvl.processor_files import (
    NATIVE_TOKENS,
    OriginalFiles,
    choice,
    native_processor_files,
    original_settings,
)
from megatron_patch.families.internvl.styles import CONTEXT, STYLES, VIDEO, Style, adds_bos, text_template
from megatron_patch.families.internvl.tokenizer import load_tokenizer
from megatron_patch.files import read_json, remove_matching, write_json, write_text
from megatron_patch.models.assembly import as_exported, patched_files, redescribed, renamed_types
from megatron_patch.models.common.processor import read_template, reading_files
from megatron_patch.models.source import ModelSource, first_layers
from megatron_patch.models.tool_template import prelude_in
from megatron_patch.models.tuning.tokens import tokenizer_patches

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
        if (prelude := prelude_in(read_template(earlier))) and not in_memory:  # the new template is the style's
            replace_template(files, prelude + str(read_template(files)))
    stored = read_json(earlier / "config.json")
    apply_patches(files, {"config.json": {key: stored[key] for key in (DROPPED_BLOCKS, FOLDED) if key in stored}})
    other = first_layers(redescribed(source, files), depth)
    other.config.by_columns = source.config.by_columns
    types = renamed_types(source.mapping, source.tensor_types, other.mapping)
    if other.architecture.decoder.tied and not to_native:  # OpenGVLab's class does not tie them again after loading
        types[other.mapping.head] = types[other.mapping.embedding]
    if other.architecture.decoder.experts and not to_native:  # its code runs on transformers 4, which has no other
        other = replace(other, expert_layout="separate")
    return replace(other, tensor_types=types)


def adapt(model: Any) -> Any:
    """Lets transformers' model run what it otherwise cannot."""

    def by_columns(_: Any, arguments: tuple[Any, ...]) -> Any:
        side = round(arguments[0].shape[1] ** 0.5)  # [tiles, tokens, channels]
        return arguments[0].unflatten(1, (side, side)).transpose(1, 2).flatten(1, 2)

    if model.config.vision_feature_layer == 0:  # which transformers takes for "keep no hidden states"
        model.config.vision_feature_layer = -1 - model.config.vision_config.num_hidden_layers
    if model.config.by_columns:
        model.model.multi_modal_projector.register_forward_pre_hook(by_columns)
    return model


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


def write_files(folder: Path, contents: dict[str, JsonObject | str]) -> None:
    for name, content in contents.items():
        if isinstance(content, str):
            write_text(folder / name, content)
        else:
            write_json(folder / name, content)


def drop_tokenizer_code(files: Path, origin: Path) -> None:
    """A tokenizer that needs its checkpoint's code or sentencepiece becomes a plain tokenizer.json."""
    settings = read_json(origin / "tokenizer_config.json")
    if "auto_map" in settings or ((origin / "tokenizer.model").exists() and not (origin / "tokenizer.json").exists()):
        tokenizer = load_tokenizer(origin)
        tokenizer.backend_tokenizer.save(str(files / "tokenizer.json"))
        (files / "tokenizer.model").unlink(missing_ok=True)
        settings.pop("auto_map", None)
        # What the checkpoint's own class took for granted.
        named = {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        generic = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        write_json(files / "tokenizer_config.json", named | settings | generic)


def set_adds_bos(files: Path, tokenizer: Any, adds: bool) -> None:
    """`tokenizer` is the one in `files`."""
    if adds_bos(tokenizer) != adds:
        tokenizer.add_bos_token = adds
        tokenizer.backend_tokenizer.save(str(files / "tokenizer.json"))
        apply_patches(files, {"tokenizer_config.json": {"add_bos_token": adds}})


def finish_native_files(files: Path, origin: Path, style: Style | None) -> None:
    """Tells the processor and the model the ids of the tokenizer in `origin`, of which `files` has a copy."""
    drop_tokenizer_code(files, origin)
    tokenizer = load_tokenizer(origin)
    if style:  # its template writes any BOS, since servers tokenize a chat without adding one
        set_adds_bos(files, tokenizer, False)
    ids, stop_tokens = tokenizer.get_vocab(), [style.end_token] if style else []
    if missing := [token for token in (*NATIVE_TOKENS.values(), *stop_tokens) if token not in ids and token != VIDEO]:
        raise UserError(f"The model's tokenizer lacks {', '.join(missing)}. Copy the tokenizer that belongs to it.")
    if VIDEO not in ids:  # the processor replaces it, so it needs no row in the model
        apply_patches(files, tokenizer_patches(files, {VIDEO: max(ids.values()) + 1}, special=True))
    settings = read_json(files / "tokenizer_config.json")
    if isinstance(extra := settings.get("extra_special_tokens") or {}, list):  # transformers 4 wants a mapping here
        settings["additional_special_tokens"], extra = extra, {}
    settings |= {"extra_special_tokens": extra | NATIVE_TOKENS, "processor_class": "InternVLProcessor", **NATIVE_TOKENS}
    write_json(files / "tokenizer_config.json", settings)
    generation = read_json(path) if (path := files / "generation_config.json").exists() else {}
    own = generation.get("eos_token_id", read_json(files / "config.json")["text_config"].get("eos_token_id"))
    stops = dict.fromkeys([*([own] if isinstance(own, int) else own or []), *(ids[token] for token in stop_tokens)])
    apply_patches(files, {"config.json": {"image_token_id": ids[CONTEXT]}})
    if stops:
        apply_patches(files, {path.name: {"eos_token_id": list(stops)}})
