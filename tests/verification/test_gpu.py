"""The same comparisons on CUDA and NCCL, with Transformer Engine if it is installed."""

import pytest
import torch

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from tests.support import FAMILIES, read_tensors, run_python, run_settings, train

TP2_SP = "parallel.tensor=2 parallel.sequence=true"
LAYOUTS = [
    pytest.param(settings, ranks, marks=pytest.mark.gpu(count=ranks))
    for settings, ranks in [
        ("", 1),
        ("train.recompute=full runtime.transformer_engine=false", 1),
        ("lora.rank=4 lora.targets=[all-linear] model.new_tokens=[<new>] train.recompute=full", 1),
        ("", 2),
        (TP2_SP, 2),
        ("parallel.pipeline=2 parallel.virtual_pipeline=2", 2),
        ("parallel.context=2", 2),
        (f"{TP2_SP} parallel.pipeline=2 parallel.vision=data", 4),
    ]
]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("settings", "ranks"), LAYOUTS)
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl", "internvl"])
def test_matches_transformers(noisy_models, family, settings, ranks, precision):
    keys = [f"model.path={noisy_models(family)}", "runtime.device=cuda", f"train.precision={precision}"]
    verdict = api.verify(parse_config([*keys, "train.micro_batch_size=2", *settings.split()]), ranks)
    assert verdict.passed, str(verdict)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        pytest.param(settings, ranks, marks=pytest.mark.gpu(count=ranks))
        for settings, ranks in [("", 1), ("lora.rank=4 data.max_tiles=1", 1), ("parallel.tensor=3", 3)]
    ],
)
def test_smolvlm_matches_transformers(noisy_models, settings, ranks, precision):
    test_matches_transformers(noisy_models, "smolvlm", settings, ranks, precision)


@pytest.mark.gpu
def test_a_run_moves_from_the_cpu_to_a_gpu(noisy_models, chat_shards, tmp_path):
    model, settings = noisy_models("qwen2_5_vl"), "train.precision=fp32 optimizer.schedule=constant optimizer.eps=1e-5"
    arguments = run_settings(model, chat_shards, tmp_path / "moved", f"{settings} train.steps=2")
    assert run_python("-m", "megatron_patch", "train", *arguments).returncode == 0
    for folder in ("gpu", "moved"):
        train(model, chat_shards, tmp_path / folder, f"{settings} train.steps=4 runtime.device=cuda data.workers=2", 1)
    torch.testing.assert_close(
        read_tensors(tmp_path / "moved/hf"), read_tensors(tmp_path / "gpu/hf"), atol=1e-4, rtol=0
    )
