"""Adding tokens to a model: to its tokenizer's files, its config and its two tables."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.checkpoint.distributed import block_at
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.assembly import patched_files, redescribed
from megatron_patch.models.source import LANGUAGE_SECTIONS, ModelSource
from megatron_patch.models.tuning.rows import WithRows, tables

_ROWS_AT_A_TIME = 8192


def add_tokens(source: ModelSource, tokens: Sequence[str], special: bool = False) -> ModelSource:
    """They take the ids after the tokenizer's last, so spare rows come first. One that was added before is kept."""
    if not tokens:
        return source
    location, tokenizer = source.location, fitting_tokenizer(source, source.location.folder)
    known, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    for token in tokens:
        if not token.strip():
            raise UserError("model.new_tokens holds a blank token. Remove it.")
        if token in known and token not in added:
            raise UserError(f"{token} is one of the model's ordinary tokens already. Take it out of model.new_tokens.")
    first = max(known.values()) + 1
    fresh = {token: first + number for number, token in enumerate(dict.fromkeys(t for t in tokens if t not in known))}
    ids = tuple(dict.fromkeys([*source.new_tokens, *((known | fresh)[token] for token in tokens)]))
    if not fresh and ids == source.new_tokens:
        return source

    def start_at_mean(key: str) -> dict[int, torch.Tensor]:
        used = min(first, source.architecture.decoder.vocab)  # a family's marks may lie beyond the table
        return dict.fromkeys(range(used, first + len(fresh)), mean_row(source, key, used)) if fresh else {}

    patches = tokenizer_patches(location.files, fresh, special)
    return with_rows(source, patched_files(location.files, patches), max(ids) + 1, ids, start_at_mean)


def fitting_tokenizer(source: ModelSource, where: Path) -> Any:
    tokenizer, rows = source.location.family.tokenizer(source.location.files), source.architecture.decoder.vocab
    if (highest := source.location.family.highest_id(tokenizer)) >= rows:
        raise UserError(
            f"The tokenizer of {where} has ids up to {highest}, but the model has {rows} rows. "
            "Use the model's own tokenizer, or save the resized embeddings with it."
        )
    return tokenizer


def with_rows(
    source: ModelSource, files: Path, vocab: int, ids: tuple[int, ...], rows: Callable[[str], dict[int, torch.Tensor]]
) -> ModelSource:
    """The model of `files` with at least `vocab` rows, of which `rows` replaces some in each table."""
    if vocab > source.architecture.decoder.vocab:
        files = patched_files(files, vocab_patch(files, vocab))
    weights = WithRows(source.weights, source.mapping, ids, functools.cache(rows))
    return replace(redescribed(source, files), weights=weights, new_tokens=ids)


def vocab_patch(files: Path, vocab: int) -> Patches:
    """Sets the size wherever config.json has it: at the top, or in the language model's section."""
    config = read_json(files / "config.json")
    sections = {key: config[key] | {"vocab_size": vocab} for key in LANGUAGE_SECTIONS if config.get(key)}
    return {"config.json": sections | ({"vocab_size": vocab} if "vocab_size" in config or not sections else {})}


def mean_row(source: ModelSource, key: str, count: int) -> torch.Tensor:
    (shape,) = (table.shape for table in tables(source.mapping) if table.key == key)
    total = torch.zeros(shape[1], dtype=torch.float64)
    for start in range(0, count, _ROWS_AT_A_TIME):
        rows = torch.empty(min(_ROWS_AT_A_TIME, count - start), shape[1])
        source.weights.fill([block_at(key, rows, shape, (start, 0))])
        total += rows.sum(dim=0, dtype=torch.float64)
    return (total / count).float()


def tokenizer_patches(files: Path, tokens: dict[str, int], special: bool) -> Patches:
    """Every file that lists added tokens gets them. Saving the tokenizer anew would rewrite it for transformers 5."""
    flags = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False, "special": special}
    names = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
    stored: dict[str, Any] = {name: read_json(files / name) for name in names if (files / name).exists()}
    patches: Patches = {}
    if "tokenizer.json" in stored:
        entries = [{"id": index, "content": token, **flags} for token, index in tokens.items()]
        patches["tokenizer.json"] = {"added_tokens": stored["tokenizer.json"].get("added_tokens", []) + entries}
    if (listed := stored.get("tokenizer_config.json", {}).get("added_tokens_decoder")) is not None:
        by_id = {str(index): {"content": token, **flags} for token, index in tokens.items()}
        patches["tokenizer_config.json"] = {"added_tokens_decoder": listed | by_id}
    if "added_tokens.json" in stored or not patches:
        patches["added_tokens.json"] = dict(tokens)
    return patches
