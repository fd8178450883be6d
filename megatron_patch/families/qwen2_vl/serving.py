"""vLLM and SGLang sample a video file themselves, and SGLang also resizes its frames, before the processor does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.families.qwen2_vl.budgets import ROW_SHARE, Budgets, ProcessorFiles
from megatron_patch.models.common.processor import NO_ROW, reading_files
from megatron_patch.models.serving import Serving, Videos

_SAMPLING = {"fps": 2, "min_frames": 4, "max_frames": 768}  #: of both servers, unless they are told otherwise
_VLLM_MOST = {"fps": 30, "max_frames": 768}


def frame_limits(budgets: Budgets) -> dict[str, int]:
    """In SGLang's terms: a frame's least and most pixels, and those that a video's pairs of frames share."""
    total = budgets.frame_max_pixels * budgets.max_frames // budgets.temporal_patch_size
    if budgets.max_video_tokens is not None:
        total = int(budgets.max_video_tokens * budgets.token_side**2 * ROW_SHARE)
    return {"min_pixels": budgets.frame_min_pixels, "max_pixels": budgets.frame_max_pixels, "total_pixels": total}


def serving(
    files: Path,
    vision_config: Any,
    videos: Videos,
    files_class: type[ProcessorFiles] = ProcessorFiles,
    limits: Callable[[Any], dict[str, int]] = frame_limits,
) -> Serving:
    with reading_files(files):
        budgets, _ = files_class(files, vision_config).budgets(DataConfig(seq_length=NO_ROW))
    wanted = {"fps": budgets.fps, "min_frames": budgets.min_frames, "max_frames": budgets.max_frames}
    if budgets.num_frames:  # vLLM has no key for it, and SGLang's refuses a video with fewer
        wanted |= {"min_frames": budgets.num_frames, "max_frames": budgets.num_frames}
    sampling = {key: value for key, value in wanted.items() if value != _SAMPLING[key]}
    result = Serving()
    if sampling:
        result.vllm["--media-io-kwargs"] = {"video": sampling}
    if sampling or videos.matter:
        result.sglang["--mm-process-config"] = {"video": sampling | limits(budgets)}
    if beyond := [f"{key}={most}" for key, most in _VLLM_MOST.items() if wanted[key] > most]:
        result.remarks.append(f"vLLM samples no video above {' or '.join(beyond)}, unlike this model.")
    return result
