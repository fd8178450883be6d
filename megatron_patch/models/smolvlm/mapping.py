"""SmolVLM's tensors. It is released under the names that it has in memory."""

from dataclasses import replace

from megatron_patch.checkpoint.mapping import rename
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.mapping import LayerNames, Mapping, norm_rules, stack_rules
from megatron_patch.models.decoders import LLAMA
from megatron_patch.models.smolvlm.config import SiglipShape

VISION, TEXT = "model.vision_model", "model.text_model"
EMBEDDING = f"{TEXT}.embed_tokens.weight"
CONNECTOR = "model.connector.modality_projection.proj.weight"
TOWER_LAYER = LayerNames(
    input_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_input=("mlp.fc1",),
    mlp_output="mlp.fc2",
)


def build_mapping(architecture: Architecture) -> Mapping:
    tower, embeddings = architecture.tower, f"{VISION}.embeddings"
    assert isinstance(tower, SiglipShape)
    kernel = (tower.hidden, tower.channels, tower.patch, tower.patch)
    rules = [
        rename("tower.patch_embedding.weight", f"{embeddings}.patch_embedding.weight", kernel),
        rename("tower.patch_embedding.bias", f"{embeddings}.patch_embedding.bias", (tower.hidden,)),
        rename("tower.positions", f"{embeddings}.position_embedding.weight", (tower.side**2, tower.hidden)),
        *stack_rules("tower.blocks", f"{VISION}.encoder.layers", tower, TOWER_LAYER),
        *norm_rules("tower.blocks.final_layernorm", f"{VISION}.post_layernorm", tower),
        rename("tower.projector.linear.weight", CONNECTOR, (tower.out_hidden, tower.merged_hidden)),
        *replace(LLAMA, embedding=EMBEDDING, layers=f"{TEXT}.layers", norm=f"{TEXT}.norm").rules(architecture.decoder),
    ]
    return Mapping(rules, EMBEDDING, usual_name=str)
