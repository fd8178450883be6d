"""Registers the preference task and its records, as a plugin would."""

from megatron_patch.preference.keys import PreferenceKeys
from megatron_patch.registry import register_dialect, register_payload, register_task

register_payload("pair", "megatron_patch.preference.records:Pair")
register_dialect("pairs", "megatron_patch.preference.dialect:PAIRS")
register_task(
    "preference",
    "megatron_patch.preference.task:PreferenceTask",
    keys=[PreferenceKeys],
    viewer="megatron_patch.preference.viewer:PairViewer",
    check="megatron_patch.preference.check:PairCheck",
    rates=(1e-5, 1e-6),
)
