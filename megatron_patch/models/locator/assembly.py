"""Gives a chat model its `[LOC]` token and a new locator."""

from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.huggingface import SafetensorsFolder, fetch
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.assembly import Borrowed, assembled, patched_files
from megatron_patch.models.locator.mapping import NAME
from megatron_patch.models.locator.module import Locator
from megatron_patch.models.locator.owl import PRETRAINED, read_owl_sizes
from megatron_patch.models.locator.shape import SIZE_KEYS, TOKEN, LocatorShape
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.tokens import add_tokens


def attach(source: ModelSource, config: Config) -> ModelSource:
    keys = config.locator
    sizes: dict[str, Any] = {key: value for key in SIZE_KEYS if (value := getattr(keys, key)) is not None}
    if keys.encoder:
        sizes["encoder_config"], sizes["query_size"] = read_owl_sizes(fetch(keys.encoder, weights=False))
    source = add_tokens(source, [TOKEN])
    token_id = source.location.family.tokenizer(source.location.files).convert_tokens_to_ids(TOKEN)
    by_columns = getattr(source.architecture.tower, "by_columns", False)  # InternVL's pixel shuffle v1
    shape = LocatorShape(token_id=token_id, hidden=source.architecture.decoder.hidden, by_columns=by_columns, **sizes)
    shape.write(files := patched_files(source.location.files, {}))

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.train.seed)
        tensors: dict[str, torch.Tensor | Borrowed] = dict(Locator(shape).state_dict())
    if keys.encoder:
        tensors |= _pretrained(fetch(keys.encoder, weights=True), list(tensors))
    named = {f"{NAME}.{name}": tensor for name, tensor in tensors.items()}
    return assembled(files, named, base=source, where=keys.encoder or "the new locator")


def _pretrained(folder: Path, names: list[str]) -> dict[str, Borrowed]:
    stored = SafetensorsFolder(folder)
    theirs = {
        name: there + name.removeprefix(here)
        for name in names
        for here, there in PRETRAINED.items()
        if name.startswith(here)
    }
    if missing := [name for name in theirs.values() if name not in stored.tensors]:
        raise UserError(
            f"{folder} lacks {missing[0]}. locator.encoder needs a whole OwlViTForObjectDetection, with its heads."
        )
    return {name: Borrowed(stored, there) for name, there in theirs.items()}
