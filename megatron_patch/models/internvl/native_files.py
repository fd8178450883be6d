"""Completes a folder in transformers' format whose tokenizer came from elsewhere."""

from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.descriptions import apply_patches
from megatron_patch.checkpoint.processors import Keys
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, write_json, write_text
from megatron_patch.models.internvl.processor_files import NATIVE_TOKENS
from megatron_patch.models.internvl.styles import CONTEXT, VIDEO, Style, adds_bos
from megatron_patch.models.internvl.tokenizer import load_tokenizer
from megatron_patch.models.tuning.tokens import tokenizer_patches


def write_files(folder: Path, contents: dict[str, Keys | str]) -> None:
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
    apply_patches(
        files,
        {"config.json": {"image_token_id": ids[CONTEXT]}, path.name: {"eos_token_id": list(stops)} if stops else {}},
    )
