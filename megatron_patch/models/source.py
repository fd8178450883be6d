"""A model as its checkpoint describes it, checked against the tensors present but with none loaded."""

import copy
import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.carried import NOTHING_CARRIED, Carried
from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.checkpoint.distributed import ReferenceReader, TensorReader, read_whole
from megatron_patch.checkpoint.experts import ExpertLayout
from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.locate import Location
from megatron_patch.models.tuning.adapter import Adapter, adaptable
from megatron_patch.models.tuning.rows import WithRows, row_rules
from megatron_patch.models.weights import (
    RandomWeights,
    StoredWeights,
    Weights,
    check_tensors,
    fuse_experts,
    stores_own_head,
)

LANGUAGE_SECTIONS = ("text_config", "llm_config")  #: where a config.json nests its language model's keys


@dataclass(frozen=True)
class ModelSource:
    location: Location
    config: Any  #: transformers', or the family's own
    architecture: Architecture
    mapping: Mapping
    weights: Weights  #: also of the adapter's factors and the new tokens' rows
    tensor_types: dict[str, str]  #: by the names that an export uses, but with experts fused
    patches: Patches  #: what an export changes in the files
    adapter: Adapter | None = None
    new_tokens: tuple[int, ...] = ()  #: ids whose rows train even when their tables are frozen
    in_memory: bool = False  #: no folder holds this model, so an adapter cannot name it as its base
    #: The model that model.path names, or a PEFT adapter's base, as it was opened. It is hashed only once.
    named: "ModelSource | None" = None
    expert_layout: ExpertLayout = "fused"  #: of its files, and so of an export
    carried: Carried = NOTHING_CARRIED  #: the tensors of `Family.carried`, which no other field knows of
    for_estimate: bool = False  #: it will never run, so no weights are fetched for what is attached to it
    lacks_inputs: bool = False  #: it has no usable tokenizer or processor, so only a plan takes it, for its sizes

    def stored_tuning(self, trained: set[str]) -> dict[str, Any] | None:
        """For the manifest of a run that trains these keys."""
        if self.adapter is None:
            return {"adapter": None, "new_tokens": self.new_tokens} if self.new_tokens else None
        changed = tuple(rule.key for rule in self.mapping.rules if rule.key in trained.union(self.adapter.trained))
        return {"adapter": asdict(replace(self.adapter, trained=changed)), "new_tokens": self.new_tokens}


def read_model(location: Location, *, random_seed: int | None = None) -> ModelSource:
    """Just what the folder holds, without comparing checksums. For what a user names, call `open_model`."""
    config = location.family.read_config(location.files)
    if random_seed is not None:
        architecture, mapping = describe(location, config)
        dtype = str(config.dtype or "float32").removeprefix("torch.")
        types = {name: dtype for rule in mapping.rules for name in rule.sources}
        weights, layout = RandomWeights(mapping, random_seed), mapping.loadable_layouts[0]
        return ModelSource(location, config, architecture, mapping, weights, types, {}, expert_layout=layout)
    if location.manifest:
        return _open_megatron(location, config, location.manifest, TensorReader(location.folder))
    return _open_huggingface(location, config)


def read_reference(location: Location) -> ModelSource | None:
    """The model that a checkpoint's task compares it with, if it holds one."""
    if not (location.manifest and (reader := ReferenceReader(location.folder)).has_reference):
        return None
    return _open_megatron(location, location.family.read_config(location.files), location.manifest, reader)


def _open_megatron(location: Location, config: Any, manifest: Manifest, reader: TensorReader) -> ModelSource:
    if manifest.patches.get("config.json", {}).get("tie_word_embeddings") is False:
        config.tie_word_embeddings = False
    architecture, mapping = describe(location, config)
    source = ModelSource(location, config, architecture, mapping, reader, manifest.tensor_types, manifest.patches)
    source = replace(source, expert_layout=manifest.expert_layout, carried=Carried(manifest.carried, reader.fill))
    if manifest.tuning is None:
        return source
    adapter, ids = manifest.tuning["adapter"], tuple(manifest.tuning["new_tokens"])
    rows = {
        table.key: dict(zip(ids, read_whole(reader.fill, rule.key, rule.shape), strict=True))
        for rule, table in row_rules(mapping, ids)
        if rule.key in reader  # trained apart from their frozen table
    }
    weights = WithRows(reader, mapping, ids, lambda key: rows.get(key, {}))
    return replace(source, weights=weights, adapter=adapter and Adapter.from_json(adapter), new_tokens=ids)


def _open_huggingface(location: Location, config: Any) -> ModelSource:
    if named := getattr(config, "transformers_weights", None):
        raise UserError(
            f"{location.files / 'config.json'} has transformers_weights={named}, which is not supported. "
            "Remove the key, and give that file the usual name: model.safetensors, or model.safetensors.index.json."
        )
    stored, patches = SafetensorsFolder(location.folder), {}
    carried = Carried.take(stored, tuple(location.family.carried))
    if attachment := location.attachment:
        stored.tensors |= SafetensorsFolder(location.folder / attachment.name).tensors
    architecture, mapping = describe(location, config)
    if config.tie_word_embeddings and stores_own_head(stored, mapping):
        print(
            f"note: {location.folder} says tie_word_embeddings=true, but its {mapping.head} differs from the "
            "embedding. Like transformers, megatron-patch keeps them apart; the export will say false.",
            file=sys.stderr,
        )
        config.tie_word_embeddings, patches = False, {"config.json": untied(location.files)}
        architecture, mapping = describe(location, config)
    fused, layout = fuse_experts(stored, mapping, location.folder)
    check_tensors(fused, mapping, config.tie_word_embeddings, location.folder)
    weights, types = StoredWeights(mapping, fused), {name: tensor.dtype for name, tensor in fused.tensors.items()}
    source = ModelSource(location, config, architecture, mapping, weights, types, patches)
    return replace(source, expert_layout=layout, carried=carried)


def first_layers(source: ModelSource, layers: int) -> ModelSource:
    config = copy.deepcopy(source.config)
    source.location.family.keep_first_layers(config, layers)
    architecture, mapping = describe(source.location, config)
    return without_lost_modules(replace(source, config=config, architecture=architecture, mapping=mapping))


def without_lost_modules(source: ModelSource) -> ModelSource:
    """For a model that was cut: its adapter keeps only the modules that are left."""
    if not (adapter := source.adapter):
        return source
    kept = adaptable(source.mapping)
    return replace(source, adapter=replace(adapter, modules=tuple(each for each in adapter.modules if each in kept)))


def with_loadable_experts(source: ModelSource) -> ModelSource:
    """`source` itself if transformers loads its layout. From another, it may keep random experts and only warn."""
    layouts = source.mapping.loadable_layouts
    if source.expert_layout in layouts or not source.architecture.decoder.experts:
        return source
    return replace(source, expert_layout=layouts[0])


def describe(location: Location, config: Any) -> tuple[Architecture, Mapping]:
    architecture = location.family.read_architecture(config)
    mapping = location.family.build_mapping(architecture)
    if attachment := location.attachment:
        mapping = attachment.extend(mapping, architecture, location.files)
    return architecture, mapping


def lacking_carried(source: ModelSource) -> dict[str, str]:
    """The entries of `Family.carried` whose tensors config.json announces, but the model does not have."""
    config = read_json(source.location.files / "config.json")
    sections = [config, *filter(None, map(config.get, LANGUAGE_SECTIONS))]
    return {
        prefix: key
        for prefix, key in source.location.family.carried.items()
        if any(section.get(key) for section in sections)
        and not any(name.startswith(prefix) for name in source.carried.tensors)
    }


def unannounced(files: Path, keys: Collection[str]) -> dict[str, Any]:
    """The keys of config.json that set these counts to 0, wherever it has them."""
    config = read_json(files / "config.json")

    def zeros(section: dict[str, Any]) -> dict[str, int]:
        return {key: 0 for key in keys if key in section}

    return zeros(config) | {name: config[name] | zeros(config[name]) for name in LANGUAGE_SECTIONS if config.get(name)}


def untied(files: Path) -> dict[str, Any]:
    """The keys of config.json that give the head its own weight."""
    config, keys = read_json(files / "config.json"), {"tie_word_embeddings": False}
    return keys | {section: config[section] | keys for section in LANGUAGE_SECTIONS if config.get(section)}
