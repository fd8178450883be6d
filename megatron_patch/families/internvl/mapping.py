"""InternVL's tensors, under the names of either format."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.families.internvl.config import InternViTShape, InternVLArchitecture
from megatron_patch.models.common.mapping import (
    LayerNames,
    Mapping,
    ViTNames,
    merger_rules,
    prefixed,
    unused_blocks,
    vit_rules,
)
from megatron_patch.models.decoders import decoder_for

LANGUAGE = "language_model."
POSITIONS_KEY = "tower.positions"
#: transformers' names in memory -> in its files
PREFIXES = {
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
}


@dataclass(frozen=True)
class TowerNames(ViTNames):
    scales: tuple[str, str] = ("ls1", "ls2")


ORIGINAL_TOWER = TowerNames(
    positions="embeddings.position_embedding",
    layer=LayerNames(
        "norm1", ("attn.qkv",), "attn.proj", "norm2", ("mlp.fc1",), "mlp.fc2", ("attn.q_norm", "attn.k_norm")
    ),
)
NATIVE_TOWER = TowerNames(
    class_token="embeddings.cls_token",
    positions="embeddings.position_embeddings",
    patches="embeddings.patch_embeddings.projection",
    blocks="encoder.layer",
    layer=LayerNames(
        input_norm="layernorm_before",
        qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        attention_output="attention.projection_layer",
        mlp_norm="layernorm_after",
        mlp_input=("mlp.fc1",),
        mlp_output="mlp.fc2",
        qk_norms=("attention.q_norm", "attention.k_norm"),
    ),
    scales=("lambda_1", "lambda_2"),
)
ORIGINAL_PROJECTOR = ("mlp1", ("0", "1", "3"))
NATIVE_PROJECTOR = ("multi_modal_projector", ("layer_norm", "linear_1", "linear_2"))


def build_mapping(architecture: InternVLArchitecture) -> Mapping:
    tower, decoder, original = architecture.tower, decoder_for(architecture.language), architecture.original
    names, prefix = (ORIGINAL_TOWER, "vision_model.") if original else (NATIVE_TOWER, "vision_tower.")
    rules = [
        *prefixed(tower_rules(tower, names), prefix),
        *projector_rules(tower, *(ORIGINAL_PROJECTOR if original else NATIVE_PROJECTOR)),
        *prefixed(decoder.rules(architecture.decoder), LANGUAGE),
    ]
    return Mapping(
        rules,
        embedding=LANGUAGE + decoder.embedding,
        head=LANGUAGE + decoder.head,
        usual_name=str if original else _stored_name,
        live_name=str if original else _live_name,
        parts=unused_blocks(tower),
        expert_layouts=decoder.expert_layouts,
    )


def tower_rules(tower: InternViTShape, names: TowerNames) -> Iterator[Rule]:
    yield from vit_rules(tower, names)
    for layer in range(tower.layers):
        for ours, theirs in zip(("self_attn_bda", "mlp_bda"), names.scales, strict=True):
            key = f"tower.blocks.layers.{layer}.{ours}.scale"
            yield rename(key, f"{names.blocks}.{layer}.{theirs}", (tower.hidden,))


def projector_rules(tower: InternViTShape, name: str, modules: tuple[str, str, str]) -> Iterator[Rule]:
    return merger_rules("tower.projector", name, modules, tower.projector, norm_squares=True)


def _stored_name(name: str) -> str:
    # transformers 5 saves the language model's body without its inner `model`.
    if name.startswith(LANGUAGE) and not name.startswith((f"{LANGUAGE}model.", f"{LANGUAGE}lm_head.")):
        name = f"model.{name}"
    return next((stored + name[len(live) :] for live, stored in PREFIXES.items() if name.startswith(live)), name)


def _live_name(name: str) -> str:
    return next((live + name[len(stored) :] for live, stored in PREFIXES.items() if name.startswith(stored)), name)
