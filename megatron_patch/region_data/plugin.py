"""Registers the records of regions, as a plugin would."""

from megatron_patch.registry import register_dialect, register_payload

register_payload("regions", "megatron_patch.region_data.records:Regions")
register_dialect("regions", "megatron_patch.region_data.dialect:REGIONS")
