"""Qwen2.5-VL takes Qwen2-VL's inputs, but a video's positions follow its time in seconds, and boxes are JSON."""

from typing import Any

from megatron_patch.models.grounding.forms import BoxJson
from megatron_patch.models.qwen2_vl.inputs import Qwen2VLInputs


class Qwen25VLInputs(Qwen2VLInputs):
    grounding = BoxJson(scale=None)

    def _time_scale(self, vision_config: Any) -> float | None:
        return vision_config.tokens_per_second
