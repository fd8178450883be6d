"""A checkpoint from OpenGVLab's trainer that still holds its LoRA apart."""

import re
from dataclasses import replace

from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.files import read_json
from megatron_patch.models.assembly import Borrowed, Supplied, assembled, patched_files
from megatron_patch.models.locate import Location
from megatron_patch.models.source import ModelSource, describe, read_config, untied
from megatron_patch.models.tuning.adapter import Adapter, linear_modules
from megatron_patch.models.tuning.lora import merged
from megatron_patch.models.weights import Routed, StoredWeights, check_tensors, stores_own_head

#: The key of config.json with an adapter's rank -> the names of the tensors that it adapts
RANKS = {"use_backbone_lora": "vision_model.", "use_llm_lora": "language_model."}
_WRAPPING = re.compile(r"\.(base_model\.model|base_layer|default)(?=\.)")  # what PEFT puts into the names


def open_merged(location: Location) -> ModelSource | None:
    """None for any other checkpoint."""
    config = read_json(location.files / "config.json")
    if not (ranks := {key: config[key] for key in RANKS if config.get(key)}):
        return None
    folder = SafetensorsFolder(location.folder)
    named = {_WRAPPING.sub("", name): Borrowed(folder, name) for name in folder.tensors}
    adapted = tuple(RANKS[key] for key in ranks)
    factors = {name: each for name, each in named.items() if ".lora_" in name and name.startswith(adapted)}
    plain = Supplied({name: each for name, each in named.items() if name not in factors})
    keys = dict.fromkeys(ranks, 0)
    if stores_own_head(plain, describe(location, read_config(location))[1]):
        keys |= untied(location.files)
    files = patched_files(location.files, {"config.json": keys})
    source = assembled(files, {name: named[name] for name in plain.tensors}, where=location.folder)
    for key, rank in ranks.items():
        given = Supplied({name: each for name, each in factors.items() if name.startswith(RANKS[key])})
        modules = tuple(m for m in linear_modules(source.mapping) if f"{m}.lora_A.weight" in given.tensors)
        adapter = Adapter(rank, alpha=2 * rank, dropout=0.0, modules=modules, base=None)
        own = replace(source.mapping, rules=[rule for rule, _ in adapter.rules(source.mapping)])
        check_tensors(given, own, False, location.folder)
        source = merged(replace(source, adapter=adapter, weights=Routed(StoredWeights(own, given), source.weights)))
    return source
