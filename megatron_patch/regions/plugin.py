"""Registers region captioning, as a plugin would."""

from megatron_patch.regions.command import caption
from megatron_patch.regions.keys import RegionsConfig
from megatron_patch.registry import register_command, register_family, register_task

register_family("region_captioner", "megatron_patch.regions.family:RegionCaptioners")
register_task(
    "regions",
    "megatron_patch.regions.task:RegionTask",
    extends=None,
    keys=[RegionsConfig],
    viewer="megatron_patch.regions.viewer:RegionViewer",
    demo="megatron_patch.regions.demo:run_demo",
)
register_command("caption", caption)
