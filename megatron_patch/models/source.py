"""A model as its checkpoint describes it, checked against the tensors present but with none loaded."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from megatron_patch.checkpoint.distributed import TensorReader
from megatron_patch.checkpoint.huggingface import Patches, SafetensorsFolder
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.mapping import HEAD, Mapping
from megatron_patch.models.locate import Location
from megatron_patch.models.weights import RandomWeights, StoredWeights, Weights, check_tensors, stores_own_head


@dataclass(frozen=True)
class ModelSource:
    location: Location
    config: Any  #: transformers'
    architecture: Architecture
    mapping: Mapping
    weights: Weights
    tensor_types: dict[str, str]  #: by the names that an export uses
    patches: Patches  #: what an export changes in the files


def open_model(location: Location, *, random_seed: int | None = None, layers: int | None = None) -> ModelSource:
    """With `random_seed`, stored weights are ignored. `layers` keeps only the first ones of each stack."""
    config = _read_config(location.files)
    manifest, patches = location.manifest, {}
    weights: Weights
    if random_seed is not None:
        mapping = _describe(location, config)[1]
        dtype = str(config.dtype or "float32").removeprefix("torch.")
        tensor_types = {name: dtype for rule in mapping.rules for name in rule.sources}
        weights = RandomWeights(mapping, random_seed)
    elif manifest:
        patches = manifest.patches
        config.tie_word_embeddings = patches.get("config.json", {}).get(
            "tie_word_embeddings", config.tie_word_embeddings
        )
        tensor_types, weights = manifest.tensor_types, TensorReader(location.folder)
    else:
        stored = SafetensorsFolder(location.folder)
        if config.tie_word_embeddings and stores_own_head(stored, _describe(location, config)[1]):
            print(
                f"note: {location.folder} says tie_word_embeddings=true, but its {HEAD} differs from the embedding. "
                "Like transformers, megatron-patch keeps them apart; the export will say false.",
                file=sys.stderr,
            )
            config.tie_word_embeddings, patches = False, {"config.json": _untied(location.files)}
        mapping = _describe(location, config)[1]
        check_tensors(stored, mapping, config.tie_word_embeddings, location.folder)
        tensor_types = {name: tensor.dtype for name, tensor in stored.tensors.items()}
        weights = StoredWeights(mapping, stored)
    if layers is not None:
        location.family.module("config").keep_first_layers(config, layers)
    return ModelSource(location, config, *_describe(location, config), weights, tensor_types, patches)


def _read_config(files: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(files, trust_remote_code=False)
    except Exception as error:  # its validators raise many types
        raise UserError(f"transformers cannot read {files / 'config.json'}: {error}") from None


def _describe(location: Location, config: Any) -> tuple[Architecture, Mapping]:
    architecture = location.family.module("config").read_architecture(config)
    return architecture, location.family.module("mapping").build_mapping(architecture)


def _untied(files: Path) -> dict[str, Any]:
    keys: dict[str, Any] = {"tie_word_embeddings": False}
    if text := read_json(files / "config.json").get("text_config"):
        return keys | {"text_config": text | keys}
    return keys
