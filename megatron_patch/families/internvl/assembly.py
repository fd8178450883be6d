"""A new model in transformers' format, from a language model and an InternViT or DINOv2, whose blocks are alike."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_patch.checkpoint.descriptions import (
    IMAGE_FILE,
    TEMPLATE_FILES,
    JsonObject,
    apply_patches,
    read_if_present,
)
from megatron_patch.checkpoint.hub import fetch
from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.families.internvl import styles
from megatron_patch.families.internvl.changes import change, check_tile_size, resized_positions
from megatron_patch.families.internvl.config import (
    InternViTShape,
    language_kind,
    native_language_keys,
    native_model_keys,
    native_tower_keys,
    read_architecture,
    read_config,
)
from megatron_patch.families.internvl.formats import drop_tokenizer_code, finish_native_files, write_files
from megatron_patch.families.internvl.keys import InternVLKeys, TileKeys
from megatron_patch.families.internvl.mapping import (
    NATIVE_PROJECTOR,
    NATIVE_TOWER,
    ORIGINAL_TOWER,
    TowerNames,
    build_mapping,
    projector_rules,
    tower_rules,
)
from megatron_patch.families.internvl.processor_files import InputSettings, choice, native_files, stored_statistics
from megatron_patch.families.internvl.tiling import MERGE, Tiling
from megatron_patch.families.internvl.tokenizer import has_vocabulary, load_tokenizer
from megatron_patch.files import read_json, remove_matching, write_json
from megatron_patch.models.assembly import (
    Borrowed,
    Supplied,
    Tensors,
    borrow_language,
    patched_files,
    redescribed,
    renamed_types,
    unweighted,
)
from megatron_patch.models.common.mapping import Mapping, prefixed
from megatron_patch.models.common.processor import reading_files
from megatron_patch.models.decoders import decoder_for
from megatron_patch.models.family import family_of, read_transformers_config
from megatron_patch.models.locate import Location
from megatron_patch.models.source import ModelSource, untied
from megatron_patch.models.tuning.tokens import add_tokens
from megatron_patch.models.weights import StoredWeights, check_tensors, fuse_experts

DINOV2 = replace(
    NATIVE_TOWER,
    layer=replace(
        ORIGINAL_TOWER.layer,
        qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
        attention_output="attention.output.dense",
    ),
    scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
)


@dataclass(frozen=True)
class Encoder:
    keys: JsonObject  #: as the vision_config of transformers' InternVL
    names: TowerNames
    dropped: tuple[str, ...] = ()  #: its tensors that InternVL has no place for


def read_encoder(files: Path) -> Encoder:
    stored = read_json(files / "config.json")
    if (kind := stored.get("model_type")) == "intern_vit_6b":
        return Encoder(native_tower_keys(stored), ORIGINAL_TOWER)
    config = read_transformers_config(files)
    if kind == "internvl_vision":
        return Encoder(stored | {key: list(getattr(config, key)) for key in ("image_size", "patch_size")}, NATIVE_TOWER)
    if config.use_swiglu_ffn:
        raise UserError("model.vision has use_swiglu_ffn, which InternVL's tower lacks. Use a smaller DINOv2.")
    as_internvit = config.to_dict() | {
        "intermediate_size": int(config.hidden_size * config.mlp_ratio),
        "norm_type": "layer_norm",
        "qk_normalization": False,
        "initializer_factor": config.layerscale_value,
    }
    dropped = ("embeddings.mask_token", "layernorm.weight", "layernorm.bias")
    return Encoder(native_tower_keys(as_internvit), DINOV2, dropped)


TOKENS = (
    styles.IMAGE_START,
    styles.IMAGE_END,
    styles.CONTEXT,
    "<quad>",
    "</quad>",
    "<ref>",
    "</ref>",
    "<box>",
    "</box>",
)
USUAL_SIZE = 448  #: for an encoder whose own grid has an odd side, as DINOv2's has
VISION, LANGUAGE = "model.vision's ", "model.language's "  #: before each part's tensor names, as errors show them


def assemble(config: Config) -> ModelSource:
    keys = config.model
    vision, language = (fetch(str(path), weights=False) for path in (keys.vision, keys.language))
    encoder, text = read_encoder(vision), read_json(language / "config.json")
    if text.get("quantization_config"):
        raise UserError(f"{language} is quantised. Give the unquantised model as model.language.")
    tower = encoder.keys | {"image_size": [_tile_size(encoder, InternVLKeys.of(config).image_size)] * 2}
    files, described = patched_files(language, {}), native_model_keys(tower, native_language_keys(text))
    remove_matching(files, ("*.py", *TEMPLATE_FILES))
    write_json(files / "config.json", described)
    read_architecture(read_config(files))  # refuses before the large downloads
    is_estimate = keys.init == "random"
    if is_estimate and not has_vocabulary(language):
        return change(replace(unweighted(files), lacks_inputs=True), InternVLKeys.of(config))
    with reading_files(language):
        drop_tokenizer_code(files, language)
        template, style = _template(language, TileKeys.of(config).conversation_style)
    write_files(files, native_files(_input_settings(vision, tower), template))

    source = unweighted(files) if is_estimate else _borrow_weights(files, encoder, language_kind(text), config)
    known = load_tokenizer(files).get_added_vocab()
    wanted = (*TOKENS, *sorted(style.tokens if style else ()))
    source = add_tokens(source, [token for token in wanted if token not in known], special=True)
    files = patched_files(source.location.files, {})
    finish_native_files(files, source.location.files, style)
    return change(redescribed(source, files), InternVLKeys.of(config))


def _tile_size(encoder: Encoder, wanted: int | None) -> int:
    own, patch = encoder.keys["image_size"][0], encoder.keys["patch_size"][0]
    size = wanted or (USUAL_SIZE if own % (patch * MERGE) else own)
    check_tile_size(size, patch)
    return size


def _template(language: Path, wanted: str | None) -> tuple[str, styles.Style | None]:
    """The language model's own, unless it has none or a conversation style is named."""
    tokenizer = load_tokenizer(language)
    stored = tokenizer.chat_template
    own = stored.get("default") if isinstance(stored, dict) else stored
    if own and not wanted:
        return styles.with_media(own), None
    name = choice("data.conversation_style", wanted or "internvl2_5", styles.STYLES)
    style = styles.STYLES[name]
    return styles.chat_template(name, tokenizer.bos_token if style.starts_with_bos(tokenizer) else ""), style


def _input_settings(vision: Path, tower: JsonObject) -> InputSettings:
    tiling = Tiling(tower["image_size"][0], tower["patch_size"][0], original=False)
    return InputSettings(tiling, *stored_statistics(read_if_present(vision, IMAGE_FILE)), style=None)


def _borrow_weights(files: Path, encoder: Encoder, kind: str, run: Config) -> ModelSource:
    """Each part's tensors are read under that part's own names."""
    vision, language = (SafetensorsFolder(fetch(str(p), weights=True)) for p in (run.model.vision, run.model.language))
    decoder = decoder_for(kind)
    borrowed, has_own_head = borrow_language(language, kind)
    if has_own_head:
        apply_patches(files, {"config.json": untied(files)})
    architecture = read_architecture(config := read_config(files))
    tower = architecture.tower
    tensors: Tensors = {LANGUAGE + name: tensor for name, tensor in borrowed.items()}
    tensors |= _encoder_tensors(vision, encoder, tower.side)
    tensors |= _fresh_projector(tower, run.train.seed, config.dtype or torch.float32)
    rules = [
        *prefixed(tower_rules(tower, encoder.names), VISION),
        *projector_rules(tower, *NATIVE_PROJECTOR),
        *prefixed(decoder.rules(architecture.decoder), LANGUAGE),
    ]
    parts = Mapping(rules, LANGUAGE + decoder.embedding, str, head=LANGUAGE + decoder.head)
    supplied, layout = fuse_experts(Supplied(tensors), parts, "The model from parts")
    check_tensors(supplied, parts, config.tie_word_embeddings, "The model from parts")
    mapping = build_mapping(architecture)
    types = renamed_types(parts, {name: tensor.dtype for name, tensor in supplied.tensors.items()}, mapping)
    location, weights = Location(files, family_of(files), None), StoredWeights(parts, supplied)
    return ModelSource(
        location, config, architecture, mapping, weights, types, {}, in_memory=True, expert_layout=layout
    )


def _encoder_tensors(folder: SafetensorsFolder, encoder: Encoder, side: int) -> Tensors:
    tensors: Tensors = {name: Borrowed(folder, name) for name in folder.tensors if name not in encoder.dropped}
    speaks = not dist.is_initialized() or dist.get_rank() == 0
    if speaks and (dropped := sorted(folder.tensors.keys() - tensors.keys())):
        print(f"note: InternVL has no place for model.vision's {', '.join(dropped)}.", file=sys.stderr)
    if (table := folder.tensors.get(name := encoder.names.positions)) and table.shape[1] != 1 + side**2:
        tensors[name] = resized_positions(folder.read(name).view(table.shape), side).to(getattr(torch, table.dtype))
    return {VISION + name: tensor for name, tensor in tensors.items()}


def _fresh_projector(tower: InternViTShape, seed: int, dtype: torch.dtype) -> Tensors:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        norm = torch.nn.LayerNorm(tower.merged_hidden)
        first, second = (torch.nn.Linear(width, tower.out_hidden) for width in (tower.merged_hidden, tower.out_hidden))
    name, modules = NATIVE_PROJECTOR
    projector = torch.nn.ModuleDict(dict(zip(modules, (norm, first, second), strict=True)))
    return dict(projector.to(dtype).state_dict(prefix=f"{name}."))
