"""Registers the records of pairs, as a plugin would."""

from megatron_patch.registry import register_payload

register_payload("pair", "megatron_patch.preference.records:Pair")
