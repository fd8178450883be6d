"""The changes that make servers run an export as it was trained, and what they must still be told."""

from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.descriptions import IMAGE_FILE, Patches
from megatron_patch.checkpoint.distributed import read_whole
from megatron_patch.families.internvl.config import DROPPED_BLOCKS, FOLDED, InternViTShape, read_config, used_layers
from megatron_patch.families.internvl.processor_files import NORMALISATIONS, InputSettings, NativeFiles, OriginalFiles
from megatron_patch.files import read_json
from megatron_patch.models.assembly import Tensors, as_exported, assembled, patched_files, redescribed
from megatron_patch.models.common.processor import reading_files
from megatron_patch.models.serving import Serving, Videos
from megatron_patch.models.source import ModelSource, without_lost_modules

_IMAGENET = NORMALISATIONS["imagenet"]
_VLLM_FRAMES = 32
_SGLANG_TILES, _SGLANG_SIDE = 12, 448
_SGLANG_LANGUAGES = ("qwen2", "qwen3", "qwen3_moe", "internlm2")


def for_servers(source: ModelSource) -> ModelSource:
    """`source` itself if they need no change."""
    source = _with_plain_select_layer(source)
    # An adapter's processor files also serve for its first base, where nothing is folded.
    return _with_imagenets_normalisation(source) if source.config.original_language and not source.adapter else source


def _vllm_misreads_select_layer(config: Any) -> bool:
    """In transformers' format it runs every block. In OpenGVLab's, one too many if the number is not negative."""
    if config.original_language:
        return bool(config.vision_feature_layer >= 0)
    return bool(used_layers(config) < config.vision_config.num_hidden_layers)


def _with_plain_select_layer(source: ModelSource) -> ModelSource:
    if not _vllm_misreads_select_layer(source.config):
        return source
    source, tower = as_exported(source), source.architecture.tower
    assert isinstance(tower, InternViTShape)
    config, unused = read_json(source.location.files / "config.json"), tower.layers - tower.used_layers
    keys: dict[str, Any] = {"select_layer": -1 - unused}
    if not source.config.original_language:  # no norm follows the last block: `read_architecture` refuses one
        keys = {
            "vision_feature_layer": -1,
            "vision_config": config["vision_config"] | {"num_hidden_layers": tower.used_layers},
            DROPPED_BLOCKS: config.get(DROPPED_BLOCKS, 0) + unused,
        }
    return without_lost_modules(redescribed(source, patched_files(source.location.files, {"config.json": keys})))


def _with_imagenets_normalisation(source: ModelSource) -> ModelSource:
    """All readers of OpenGVLab's format assume it. The patch embedding is linear, so it can make up the difference."""
    trained = as_exported(source)
    with reading_files(trained.location.files):
        settings = OriginalFiles(trained.location.files).settings
    if (settings.mean, settings.std) == _IMAGENET or settings.tiling.pad_to_square:  # its colour is the mean
        return source
    rules = [rule for rule in trained.mapping.rules if rule.key.startswith("tower.patch_embedding.")]
    (kernel_name, kernel), (bias_name, bias) = (
        rule.split(read_whole(trained.weights.fill, rule.key, rule.shape)).popitem() for rule in rules
    )
    mean, std, usual_mean, usual_std = torch.tensor([settings.mean, settings.std, *_IMAGENET])[..., None, None]
    tensors: Tensors = {  # the kernel is [outputs, colours, height, width]
        kernel_name: kernel * (usual_std / std),
        bias_name: bias + (kernel * ((usual_mean - mean) / std)).sum(dim=(1, 2, 3)),
    }
    patches: Patches = {
        IMAGE_FILE: {"image_mean": _IMAGENET[0], "image_std": _IMAGENET[1]},
        "config.json": {FOLDED: {"image_mean": settings.mean, "image_std": settings.std}},
    }
    return assembled(patched_files(trained.location.files, patches), tensors, trained)


def serving(files: Path, videos: Videos) -> Serving:
    config, result = read_config(files), Serving()
    with reading_files(files):
        settings = (OriginalFiles if config.original_language else NativeFiles)(files).settings
    tiling = settings.tiling
    fps, frames = videos.fps or tiling.fps, videos.max_frames or tiling.max_frames
    if videos.matter and (fps or frames != _VLLM_FRAMES):
        result.vllm["--media-io-kwargs"] = {"video": {"num_frames": frames} | ({"fps": fps} if fps else {})}
    mend = f"`megatron-patch convert` with --format {'original' if tiling.original else 'transformers'} mends that."
    if _vllm_misreads_select_layer(config):  # a model that came back as it was, or an adapter on a named base
        result.remarks.append(f"vLLM would take the features of another block than the select layer. {mend}")
    if not tiling.original:
        return result
    if tiling.pad_to_square:
        result.remarks.append("vLLM and SGLang never pad to a square, so pad untiled pictures before you send them.")
    if (settings.mean, settings.std) != _IMAGENET:
        remedy = "" if tiling.pad_to_square else f" {mend}"
        result.remarks.append(f"vLLM and SGLang would normalise pictures as ImageNet's, unlike this model.{remedy}")
    if config.original_language in _SGLANG_LANGUAGES:
        result.remarks += _sglang_remarks(settings)
    return result


def _sglang_remarks(settings: InputSettings) -> list[str]:
    tiling = settings.tiling
    tiles = tiling.max_tiles if tiling.tiled else 1
    ignored = {
        f"tiles of {tiling.side} pixels": tiling.side != _SGLANG_SIDE,
        "tiles without a thumbnail": tiles > 1 and not tiling.thumbnail,
        f"at least {tiling.min_tiles} tiles": tiles > 1 and tiling.min_tiles > 1,
    }
    if needs := [name for name, is_needed in ignored.items() if is_needed]:
        return [f"SGLang cannot make {' or '.join(needs)}, as this model needs. Use vLLM."]
    return [f'give SGLang "max_dynamic_patch": {tiles} in each request.'] if tiles != _SGLANG_TILES else []
