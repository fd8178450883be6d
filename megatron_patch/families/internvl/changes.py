"""Changes to a whole model before a run: tile size, select layer, projector, and merging OpenGVLab's own LoRA."""

import math
import pickle
import re
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file

from megatron_patch.checkpoint.descriptions import IMAGE_FILE, NESTED_FILE
from megatron_patch.checkpoint.distributed import read_whole
from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.config import DROPPED_BLOCKS, InternViTShape, read_config
from megatron_patch.families.internvl.keys import InternVLKeys
from megatron_patch.families.internvl.mapping import ORIGINAL_PROJECTOR, POSITIONS_KEY, projector_rules
from megatron_patch.families.internvl.tiling import MERGE
from megatron_patch.files import read_json
from megatron_patch.models.assembly import Borrowed, Supplied, Tensors, assembled, overlaid, patched_files, redescribed
from megatron_patch.models.common import processor
from megatron_patch.models.common.mapping import renamed
from megatron_patch.models.locate import Location
from megatron_patch.models.source import ModelSource, describe, untied
from megatron_patch.models.tuning.adapter import Adapter, linear_modules
from megatron_patch.models.tuning.lora import merged
from megatron_patch.models.weights import stores_own_head


def change(source: ModelSource, keys: InternVLKeys) -> ModelSource:
    changed = with_tile_size(source, keys.image_size)
    if (selected := _select_layer(source, keys.select_layer)) not in (None, source.config.vision_feature_layer):
        key = "select_layer" if source.config.original_language else "vision_feature_layer"
        changed = redescribed(changed, patched_files(changed.location.files, {"config.json": {key: selected}}))
    if keys.projector:
        changed = _with_projector(changed, Path(keys.projector))
    return source if changed is source else replace(changed, in_memory=True)


def _select_layer(source: ModelSource, wanted: int | None) -> int | None:
    """It counts from the end of the whole tower, so that a recipe means the same for an export that was cut."""
    dropped = read_json(source.location.files / "config.json").get(DROPPED_BLOCKS, 0)
    if wanted is None or wanted >= 0:
        return wanted
    if wanted + dropped >= 0:
        raise UserError(
            f"model.select_layer={wanted} needs blocks that this export no longer has: it ends at {-1 - dropped}. "
            "Remove the key, or start from the run's checkpoint, which has them all."
        )
    return wanted + dropped


def check_tile_size(size: int, patch: int) -> None:
    if size % (step := patch * MERGE):
        raise UserError(
            f"A tile of {size} pixels is no multiple of {step}, the side of one token. Set model.image_size to one."
        )


def resized_positions(table: torch.Tensor, side: int) -> torch.Tensor:
    """[1, class token + a square of patches, channels] -> the same for a square of this side"""
    stored = math.isqrt(table.shape[1] - 1)
    grid = table[:, 1:].float().unflatten(1, (stored, stored)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size=(side, side), mode="bicubic", align_corners=False)
    return torch.cat([table[:, :1].float(), grid.flatten(2).transpose(1, 2)], dim=1)


def with_tile_size(source: ModelSource, size: int | None = None) -> ModelSource:
    """By default the `force_image_size` of OpenGVLab's config, which may differ from its tower's."""
    tower, files = source.architecture.tower, source.location.files
    assert isinstance(tower, InternViTShape)
    config, own = read_json(files / "config.json"), tower.side * tower.patch
    forced = (source.config.original_language and config.get("force_image_size")) or own
    if (size := size or forced) == own == forced:
        return source
    check_tile_size(size, tower.patch)
    stored, side = processor.read_stored(files), size // tower.patch
    if source.config.original_language:
        keys = {"force_image_size": size, "vision_config": config["vision_config"] | {"image_size": size}}
        patches = {IMAGE_FILE: {"size": size, "crop_size": size}} if IMAGE_FILE in stored else {}
    else:
        tokens, picture = {"image_seq_length": (side // MERGE) ** 2}, {"size": {"height": size, "width": size}}
        keys = tokens | {"vision_config": config["vision_config"] | {"image_size": [size, size]}}
        patches = processor.place_patches(stored, picture, picture, {"video_processor_type": "InternVLVideoProcessor"})
        patches[NESTED_FILE] = patches.get(NESTED_FILE, {}) | tokens
    (rule,) = (rule for rule in source.mapping.rules if rule.key == POSITIONS_KEY)
    ((name, table),) = rule.split(read_whole(source.weights.fill, rule.key, rule.shape)).items()
    return assembled(
        patched_files(files, patches | {"config.json": keys}), {name: resized_positions(table, side)}, source
    )


def _with_projector(source: ModelSource, path: Path) -> ModelSource:
    tower = source.architecture.tower
    assert isinstance(tower, InternViTShape)
    prefix = f"{ORIGINAL_PROJECTOR[0]}."
    rules = renamed(projector_rules(tower, *ORIGINAL_PROJECTOR), lambda name: name.removeprefix(prefix))
    return overlaid(source, rules, dict(_read_tensors(path)), f"model.projector={path}")


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise UserError(f"model.projector={path} is not a file. Give a .safetensors or .pth file with mlp1's tensors.")
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        tensors = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, OSError, RuntimeError, EOFError, LookupError):
        tensors = None
    if not (isinstance(tensors, dict) and all(isinstance(n, str) and torch.is_tensor(t) for n, t in tensors.items())):
        raise UserError(f"model.projector={path} is damaged, or holds more than tensors. Save mlp1's state_dict alone.")
    return tensors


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
    plain: Tensors = {name: each for name, each in named.items() if name not in factors}
    keys = dict.fromkeys(ranks, 0)
    if stores_own_head(Supplied(plain), describe(location, read_config(location.files))[1]):
        keys |= untied(location.files)
    files = patched_files(location.files, {"config.json": keys})
    source = assembled(files, plain, where=location.folder)
    for key, rank in ranks.items():
        given: Tensors = {name: each for name, each in factors.items() if name.startswith(RANKS[key])}
        modules = tuple(module for module in linear_modules(source.mapping) if f"{module}.lora_A.weight" in given)
        adapter = Adapter(rank, alpha=2 * rank, dropout=0.0, modules=modules, base=None)
        rules = [rule for rule, _ in adapter.rules(source.mapping)]
        source = merged(overlaid(replace(source, adapter=adapter), rules, given, location.folder))
    return source
