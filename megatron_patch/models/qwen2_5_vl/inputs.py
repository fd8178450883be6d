"""Qwen2.5-VL takes Qwen2-VL's inputs, except that a video's positions follow its time in seconds."""

from typing import Any

from megatron_patch.models.qwen2_vl.inputs import Qwen2VLInputs


class Qwen25VLInputs(Qwen2VLInputs):
    def _time_scale(self, vision_config: Any) -> float | None:
        return vision_config.tokens_per_second
