"""The estimate against real ranks. `pytest tests/planning/test_peaks.py -m '' -s` prints the whole table."""

import functools
import importlib

import pytest

from tests.conftest import LAZY_IMPORTS
from tests.planning.measuring import measure, write_model

DECODER = {"num_hidden_layers": 6, "intermediate_size": 192, "vocab_size": 2048}
HYBRID = {"vocab_size": 2048, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
VIT = {"hidden_size": 48, "intermediate_size": 192, "num_hidden_layers": 4}
QWEN3_TOWER = {"depth": 4, "hidden_size": 48, "intermediate_size": 192, "deepstack_visual_indexes": [0, 1, 2]}
#: By name: the family, and the keys of its decoder and its tower that differ from the tiny model's.
MODELS = {
    "Qwen2-VL": ("qwen2_vl", DECODER | {"tie_word_embeddings": True}, {"depth": 3, "mlp_ratio": 4}),
    "Qwen2.5-VL": ("qwen2_5_vl", DECODER, {"depth": 3, "intermediate_size": 171, "window_size": 112}),
    "Qwen3-VL": ("qwen3_vl", DECODER, QWEN3_TOWER),
    "Qwen3-VL-MoE": ("qwen3_vl_moe", DECODER | {"num_hidden_layers": 4, "num_experts_per_tok": 4}, QWEN3_TOWER),
    "Qwen3.5": ("qwen3_5", HYBRID | {"intermediate_size": 192}, {"hidden_size": 48, "intermediate_size": 192}),
    "Qwen3.5-MoE": ("qwen3_5_moe", HYBRID, {"hidden_size": 48, "intermediate_size": 192}),
    "InternVL": ("internvl", DECODER, VIT),
    "InternVL-6B-tower": ("internvl", DECODER, VIT | {"norm_type": "rms_norm", "use_qk_norm": True}),
    "Qwen2.5-VL-wide-tower": ("qwen2_5_vl", {}, {"hidden_size": 192, "intermediate_size": 512, "window_size": 112}),
    "Qwen3-VL-wide-tower": (
        "qwen3_vl",
        {"num_hidden_layers": 3},
        QWEN3_TOWER | {"hidden_size": 128, "intermediate_size": 512},
    ),
    "Qwen2-VL-whole-vocabulary": ("qwen2_vl", {"vocab_size": 151_936, "tie_word_embeddings": True}, {}),
    "SmolVLM": ("smolvlm", DECODER, VIT),
    "LLaVA": ("llava", DECODER | {"hidden_size": 64, "head_dim": 16}, VIT),
}
OTHER = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_hidden_layers": 5,
    "intermediate_size": 272,
    "vocab_size": 3000,
}
OTHER_QWEN3 = OTHER | {"num_attention_heads": 8, "num_key_value_heads": 4}
OTHER_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 56}
OTHER_HYBRID = {"hidden_size": 96, "vocab_size": 3000, "linear_num_value_heads": 4, "linear_value_head_dim": 40}
OTHER_TOWER = {"depth": 3, "hidden_size": 80, "intermediate_size": 200, "out_hidden_size": 96}
OTHER_VIT = {"hidden_size": 72, "intermediate_size": 160, "num_hidden_layers": 3}
MODELS |= {
    "Qwen2-VL-B": ("qwen2_vl", OTHER, {"depth": 4, "embed_dim": 80, "mlp_ratio": 3, "hidden_size": 96}),
    "Qwen2.5-VL-B": ("qwen2_5_vl", OTHER | {"tie_word_embeddings": True}, OTHER_TOWER | {"window_size": 84}),
    "Qwen3-VL-B": ("qwen3_vl", OTHER_QWEN3, OTHER_TOWER),
    "Qwen3-VL-MoE-B": ("qwen3_vl_moe", OTHER_QWEN3 | OTHER_EXPERTS | {"num_hidden_layers": 3}, OTHER_TOWER),
    "Qwen3.5-B": ("qwen3_5", OTHER_HYBRID | {"intermediate_size": 272}, OTHER_TOWER),
    "Qwen3.5-MoE-B": ("qwen3_5_moe", OTHER_HYBRID | OTHER_EXPERTS, OTHER_TOWER),
    "InternVL-B": ("internvl", OTHER, OTHER_VIT),
    "SmolVLM-B": ("smolvlm", OTHER | {"hidden_size": 108, "num_attention_heads": 9}, OTHER_VIT),
    "LLaVA-B": ("llava", OTHER | {"head_dim": 16, "num_key_value_heads": 6}, OTHER_VIT),
}
WORDS = {
    "bf16": "train.precision=bf16",
    "LoRA": "lora.rank=8",
    "all-linear": "lora.targets=[all-linear]",
    "experts": "lora.targets=[decoder,experts]",
    "dropout": "lora.dropout=0.1",
    "frozen-tower": "model.freeze=[tower]",
    "projector-only": "model.freeze=[tower,embeddings,decoder,head]",
    "top-block": "model.unfreeze_tower_blocks=1",
    "full": "train.recompute=full train.recompute_tower=full",
    "selective": "train.recompute=selective",
    "two-layers": "train.recompute=2 train.recompute_tower=1",
    "SP": "parallel.sequence=true",
    "whole-tower": "parallel.vision=data",
    "overlap": "parallel.overlap=true",
    "two-rows": "train.micro_batch_size=2",
    "balance": "train.balance_loss=0.01",
    "preference": "train.task=preference",
    "packed": "data.path={data}",
}
SIZES = {"TP": "tensor", "PP": "pipeline", "VPP": "virtual_pipeline", "CP": "context", "EP": "expert"}


#: The model, the sequence length, the ranks, and the words above.
QUICK = [
    "Qwen2-VL 1024 1 bf16 full",
    "Qwen2.5-VL 1024 1 LoRA dropout",
    "Qwen2.5-VL 512 2 TP2 SP selective",
    "Qwen2.5-VL 1024 1 packed",
    "Qwen2.5-VL-wide-tower 256 1 LoRA full",
    "Qwen2.5-VL-wide-tower 64 2 TP2 whole-tower full",
    "Qwen3-VL 512 1",
    "Qwen3-VL 512 2 PP2 packed",
    "Qwen3-VL-MoE 512 2 EP2 bf16",
    "Qwen3.5-MoE 512 1 frozen-tower selective",
    "InternVL-6B-tower 256 1",
    "SmolVLM 512 2 CP2 bf16 LoRA",
    "LLaVA 1024 1",
]
FURTHER = [
    "SmolVLM 256 1 two-layers",
    "Qwen3.5 512 1",
    "Qwen2-VL 512 2 PP2 frozen-tower",
    "Qwen2-VL 512 1",
    "Qwen2-VL 512 2 TP2 LoRA",
    "Qwen2.5-VL 512 1 bf16",
    "Qwen2.5-VL 1024 2 CP2",
    "Qwen2.5-VL 512 2 PP2 VPP2 bf16",
    "Qwen3-VL 1024 1 full frozen-tower",
    "Qwen3-VL 512 2 bf16 LoRA all-linear",
    "Qwen3-VL 512 2 TP2 SP whole-tower two-layers",
    "Qwen3-VL 512 1 projector-only",
    "Qwen3-VL-MoE 512 1 frozen-tower",
    "Qwen3-VL-MoE 1024 2 TP2 EP2 LoRA experts full",
    "Qwen3.5 512 2 CP2 bf16 LoRA",
    "Qwen3.5 1024 1 packed full",
    "Qwen3.5-MoE 512 2 TP2 EP2 bf16",
    "InternVL 512 1",
    "InternVL 512 2 TP2 bf16 top-block",
    "LLaVA 512 2 PP2 overlap full",
    "Qwen3-VL-wide-tower 256 1 bf16 LoRA full",
    "Qwen2-VL-whole-vocabulary 1024 1 bf16 LoRA",
    "Qwen3-VL 512 4 TP4 SP frozen-tower",
    "Qwen2-VL 1024 2 CP2 packed full",
    "Qwen2-VL 1024 2 TP2 SP packed",
    "Qwen3-VL-MoE 512 1 bf16 frozen-tower full balance",
    "Qwen3.5 512 2 TP2 SP frozen-tower full",
    "Qwen2.5-VL 512 1 preference frozen-tower",
]
#: Drawn at random once the estimate was finished, on models of other sizes.
FRESH = [
    "Qwen2-VL-B 320 4 TP2 SP PP2 top-block selective overlap",
    "Qwen2.5-VL-B 448 2 TP2 SP bf16 projector-only two-layers",
    "Qwen3-VL-B 448 2 CP2 bf16 selective two-rows",
    "Qwen3-VL-MoE-B 704 2 TP2 SP EP2",
    "Qwen3.5-B 704 1 bf16 top-block packed",
    "Qwen3.5-MoE-B 448 2 TP2 EP2 two-layers two-rows",
    "InternVL-B 704 2 TP2 SP top-block selective overlap",
    "SmolVLM-B 704 2 CP2 selective",
    "LLaVA-B 704 4 PP2 CP2 bf16 projector-only overlap",
    "Qwen2-VL-B 448 2 TP2 SP whole-tower LoRA all-linear dropout selective",
    "Qwen2.5-VL-B 704 2 PP2 VPP2 bf16 LoRA all-linear dropout two-layers overlap",
    "Qwen3-VL-B 448 2 TP2 SP frozen-tower",
    "Qwen3-VL-MoE-B 704 2 TP2 SP EP2 bf16 full two-rows",
    "Qwen3.5-B 320 2 top-block selective",
    "Qwen3.5-MoE-B 320 4 TP2 SP PP2 EP2 two-rows",
    "InternVL-B 704 2 CP2 bf16 LoRA two-rows",
    "SmolVLM-B 320 2 LoRA all-linear dropout full overlap",
    "LLaVA-B 448 2 CP2 bf16 LoRA full two-rows",
]


def keys_of(words):
    keys = [WORDS.get(word) or f"parallel.{SIZES[word[:-1]]}={word[-1]}" for word in words]
    return " ".join(keys)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    return functools.cache(lambda name: write_model(tmp_path_factory.mktemp("model"), *MODELS[name]))


@pytest.mark.parametrize("setting", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in FURTHER + FRESH)])
def test_the_estimate_is_within_a_tenth_of_the_peak_and_at_most_3_percent_under(models, chat_shards, setting):
    name, length, ranks, *words = setting.split()
    keys = f"data.seq_length={length} {keys_of(words)}".format(data=chat_shards)
    places = measure(models(name), keys, int(ranks))
    errors = [estimate.tensors / peak - 1 for estimate, peak, _ in places]
    peaks = ", ".join(f"{peak / 2**20:.1f}" for _, peak, _ in places)
    shares = ", ".join(f"{1 - between / peak:.0%}" for _, peak, between in places)
    print(f"\n| {setting} | {peaks} | {shares} | {', '.join(f'{error:+.1%}' for error in errors)} |")
    assert all(-0.03 <= error <= 0.1 for error in errors), errors
