"""Qwen2-VL's tensors."""

from megatron_patch.checkpoint.mapping import rename
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.mapping import LayerNames, Mapping, merger_rules, stack_rules
from megatron_patch.models.decoders import QWEN2

PREFIXES = {"model.visual.": "visual.", "model.language_model.": "model."}  #: in memory -> as released
TOWER_LAYER = LayerNames(
    input_norm="norm1",
    qkv=("attn.qkv",),
    attention_output="attn.proj",
    mlp_norm="norm2",
    mlp_input=("mlp.fc1",),
    mlp_output="mlp.fc2",
)


def build_mapping(architecture: Architecture, tower_layer: LayerNames = TOWER_LAYER) -> Mapping:
    tower = architecture.tower
    kernel = (tower.hidden, tower.channels, tower.temporal_patch, tower.patch, tower.patch)
    rules = [
        rename("tower.patch_embedding.weight", "visual.patch_embed.proj.weight", kernel),
        *stack_rules("tower.blocks", "visual.blocks", tower, tower_layer),
        *merger_rules("tower.projector", "visual.merger", ("ln_q", "mlp.0", "mlp.2"), tower),
        *QWEN2.rules(architecture.decoder),
    ]
    return Mapping(rules, QWEN2.embedding, _released_name, live_name)


def _released_name(name: str) -> str:
    """transformers holds the tower and the decoder side by side under `model`, and can save them that way."""
    for in_memory, released in PREFIXES.items():
        if name.startswith(in_memory):
            return released + name.removeprefix(in_memory)
    return name


def live_name(name: str) -> str:
    for in_memory, released in PREFIXES.items():
        if name.startswith(released):
            return in_memory + name.removeprefix(released)
    return name
