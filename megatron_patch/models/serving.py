"""What vLLM and SGLang must be told to prepare a model's inputs as training did, where they ignore its files.

No flag mends these:

- In OpenGVLab's format, neither shares the tiles between a request's images, or pads to a square.
- Both take InternVL's frames from slightly other moments of a video, and SGLang also Qwen's.
- SGLang resizes Qwen's frames bilinearly, and always makes InternVL tiles of 448 pixels with a thumbnail. It has no
  class for SmolVLM or for InternVL in transformers' format, and refuses OpenGVLab's with a Llama or Phi-3.
- vLLM takes at most 768 frames for Qwen, at 30 a second, and no video for SmolVLM.
"""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.checkpoint.descriptions import GENERATION_FILE, read_if_present
from megatron_patch.errors import UserError
from megatron_patch.models.template_options import STORED_AS

if TYPE_CHECKING:
    from megatron_patch.models.source import ModelSource

_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  #: what --max-lora-rank takes, from its default on


@dataclass(frozen=True)
class Videos:
    """What a checkpoint's run knows of them beyond the exported files."""

    matter: bool = True  #: False if none trained, and no key for them was set
    fps: float | None = None
    max_frames: int | None = None


@dataclass
class Serving:
    vllm: dict[str, Any] = field(default_factory=dict)  #: flag -> its value, which is printed as JSON
    sglang: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  #: on what no flag sets


def serving_notes(source: "ModelSource", files: Path, as_adapter: bool = False) -> list[str]:
    """For the export of `source` that `files` describe."""
    try:
        serving = source.location.family.serving(files, _videos(source))
    except (UserError, OSError):  # `convert` also takes a model whose processor is missing, or could not train
        serving = Serving()
    if options := read_if_present(files, GENERATION_FILE).get(STORED_AS):
        serving.vllm["--default-chat-template-kwargs"] = options
        serving.remarks.append(f"elsewhere, give its chat template these options: {json.dumps(options)}")
    if as_adapter and (adapter := source.adapter):
        rank = max(map(adapter.rank_of, adapter.modules), default=adapter.rank)
        if rank > _VLLM_RANKS[-1]:
            serving.remarks.append(f"vLLM takes no adapter above rank {_VLLM_RANKS[-1]}. Serve the merged export.")
        elif rank > _VLLM_RANKS[0]:
            serving.vllm["--max-lora-rank"] = min(each for each in _VLLM_RANKS if each >= rank)
    servers = {"vLLM": serving.vllm, "SGLang": serving.sglang}
    what = "adapter" if as_adapter else "model"
    lines = [
        f"to serve the {what} with its settings, give {name}: {_flags(own)}" for name, own in servers.items() if own
    ]
    return [f"note: {line}" for line in (*lines, *serving.remarks)]


def _flags(values: dict[str, Any]) -> str:
    return shlex.join(word for flag, value in values.items() for word in (flag, json.dumps(value)))


def _videos(source: "ModelSource") -> Videos:
    manifest = source.location.manifest
    training = (manifest and manifest.training) or {}
    keys = training.get("keys") or training.get("settings", {})  # formats 1 and 2 hold them as text
    given = {key: value for key, value in keys.items() if key.startswith("data.video_") and value is not None}
    fps, max_frames = given.get("data.video_fps"), given.get("data.video_max_frames")
    return Videos(
        training.get("has_seen_video", True) or bool(given), fps and float(fps), max_frames and int(max_frames)
    )
