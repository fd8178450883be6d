"""What the conversations that a run has trained on change in its export."""

from collections.abc import Mapping

from megatron_patch.checkpoint.descriptions import GENERATION_FILE, Patches, template_patch
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.models.template_options import STORED_AS, THINKING, Options
from megatron_patch.tasks.chat.template import PLAIN, REASONED, TOOL_SAMPLES


def learnt_patches(inputs: ChatInputs, counts: Mapping[str, int]) -> Patches:
    patches: Patches = {}
    if counts.get(TOOL_SAMPLES) and (prelude := inputs.tool_prelude()):
        patches |= template_patch(prelude + inputs.served_template())
    if (options := {**inputs.template_options, **_thinking(inputs, counts)}) != inputs.stored_options:
        patches[GENERATION_FILE] = {STORED_AS: options}
    return patches


def _thinking(inputs: ChatInputs, counts: Mapping[str, int]) -> Options:
    """If all answers were of one kind, the model is asked for that kind, unless the user or the template does so."""
    reasons = bool(counts.get(REASONED))
    if reasons == bool(counts.get(PLAIN)) or THINKING in inputs.data.template_options:
        return {}
    question = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
    learnt: Options = {THINKING: reasons}
    usual, fitting = (inputs.render(question, add_generation_prompt=True, **each) for each in ({}, learnt))
    return {} if fitting == usual else learnt
