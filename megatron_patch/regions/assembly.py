"""A new region captioner from a SAM and a language model. What lies between them is drawn from the run's seed."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from megatron_patch.checkpoint.hub import fetch
from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, scratch_folder, write_json
from megatron_patch.models.assembly import Borrowed, assembled, borrow_language, unweighted
from megatron_patch.models.decoders import decoder_for
from megatron_patch.models.family import read_transformers_config
from megatron_patch.models.source import ModelSource
from megatron_patch.regions.config import MODEL_TYPE, read_config, read_processor, read_tokenizer
from megatron_patch.regions.family import LANGUAGE, STORED, stored_name
from megatron_patch.regions.front import Front, load_encoder
from megatron_patch.regions.keys import UNCUT_CAPTION_TOKENS, RegionsConfig, new_design

#: Where SAM holds its frequencies. Files may have them under either name, or both.
_FREQUENCIES = ("shared_image_embedding.positional_embedding", "prompt_encoder.shared_embedding.positional_embedding")


def assemble(config: Config) -> ModelSource:
    keys = RegionsConfig.of(config)
    design, files = new_design(keys), scratch_folder()
    vision, language = str(config.model.vision), str(config.model.language)
    sam_config = read_transformers_config(sam_files := fetch(vision, weights=False))
    text_config = _read_language_config(language_files := fetch(language, weights=False))
    read_tokenizer(language_files, text_config).save_pretrained(files)
    read_processor(sam_files, sam_config).save_pretrained(files)

    tensors: dict[str, torch.Tensor | Borrowed] = {}
    if reads_weights := config.model.init == "pretrained":
        tensors |= _sam_tensors(SafetensorsFolder(fetch(vision, weights=True)), sam_config)
        tensors |= _language_tensors(SafetensorsFolder(fetch(language, weights=True)), text_config)
    room = text_config.max_position_embeddings - design.prefix_length
    described = {
        "model_type": MODEL_TYPE,
        "design": asdict(design),
        "max_caption_tokens": keys.max_tokens or min(room, UNCUT_CAPTION_TOKENS),
        "tie_word_embeddings": text_config.tie_word_embeddings,
        "sam_config": _as_json(sam_config),
        "text_config": _as_json(text_config),
    }
    if keys.encoder:
        encoder, mean, std = load_encoder(fetch(keys.encoder, weights=reads_weights), reads_weights)
        described |= {"encoder_config": _as_json(encoder.config), "encoder_mean": mean, "encoder_std": std}
        tensors |= {STORED["encoder"] + name: value for name, value in encoder.named_parameters()}
    write_json(files / "config.json", described)
    return assembled(files, tensors | _fresh_tensors(files, config.train.seed)) if reads_weights else unweighted(files)


def _read_language_config(files: Path) -> Any:
    stored = read_json(files / "config.json")
    decoder_for(kind := stored.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        raise UserError(f"transformers has no {kind} model to write captions with. Choose another model.language.")
    if stored.get("quantization_config"):
        raise UserError(f"{files} is quantised. Give the unquantised model as model.language.")
    return read_transformers_config(files)


def _as_json(config: Any) -> dict[str, Any]:
    """Every key, since a later transformers may have other defaults, but no local path and no remote code."""
    return {key: value for key, value in config.to_dict().items() if key not in ("_name_or_path", "auto_map")}


def _sam_tensors(folder: SafetensorsFolder, config: Any) -> dict[str, Borrowed]:
    tensors = {name: Borrowed(folder, name) for name in folder.tensors}
    if config.tie_word_embeddings and (twin := tensors.pop(_FREQUENCIES[1], None)):
        tensors.setdefault(_FREQUENCIES[0], twin)
    return tensors


def _language_tensors(folder: SafetensorsFolder, config: Any) -> dict[str, Borrowed]:
    """Like transformers, it unties `config` if the files hold a head that differs from the embedding."""
    decoder = decoder_for(config.model_type)
    tensors, has_own_head = borrow_language(folder, config.model_type)
    if has_own_head:
        config.tie_word_embeddings = False
    if config.tie_word_embeddings and (head := tensors.pop(decoder.head, None)):
        tensors.setdefault(decoder.embedding, head)
    return {LANGUAGE + name: tensor for name, tensor in tensors.items()}


def _fresh_tensors(files: Path, seed: int) -> dict[str, torch.Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        front = Front(read_config(files), pretrained_on="meta")
    return {stored_name(key): value for key, value in front.named_parameters() if not value.is_meta}
