"""The same comparisons on CUDA and NCCL, with Transformer Engine if it is installed."""

import functools
import os

import pytest
import torch
import torch.distributed as dist

from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.runtime.process import gpu_count
from megatron_patch.verification.run import run_verification
from tests.support import read_tensors, run_python, run_settings, train

pytestmark = pytest.mark.gpu

TP2_SP = "parallel.tensor=2 parallel.sequence=true"
LORA = "lora.rank=4 lora.targets=[all-linear] model.new_tokens=[<new>]"
CASES = [
    ("qwen2_vl", "", 1),
    ("qwen2_5_vl", "train.recompute=full runtime.transformer_engine=false", 1),
    ("qwen3_vl", f"{LORA} train.recompute=2", 1),
    ("internvl", "train.recompute=selective", 1),
    ("smolvlm", "", 1),
    ("smolvlm", "lora.rank=4 data.max_tiles=1", 1),
    ("qwen3_vl_moe", "train.recompute=2", 1),
    ("qwen3_vl_moe", "parallel.expert=2", 2),
    ("qwen3_vl_moe", f"{TP2_SP} parallel.expert=2 parallel.pipeline=2 train.recompute=full", 4),
    ("qwen3_5", "", 1),
    ("qwen3_5", f"{TP2_SP} parallel.context=2 train.recompute=full", 4),
    ("qwen3_5_moe", "parallel.expert=2 lora.rank=4", 2),
    ("qwen3_vl", "train.task=preference", 1),
    ("qwen2_5_vl", "train.task=preference preference.loss=mpo lora.rank=4 parallel.context=2", 4),
    ("qwen2_5_vl", "", 2),
    ("qwen2_5_vl", TP2_SP, 2),
    ("qwen3_vl", "parallel.context=2", 2),
    ("qwen3_vl", "parallel.pipeline=2 parallel.virtual_pipeline=2", 4),
    ("internvl", f"{TP2_SP} parallel.pipeline=2 parallel.vision=data", 4),
]


def verify_on_rank(config):
    if gpu_count() < dist.get_world_size():
        # NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return run_verification(config, "cuda", None, None)


@pytest.mark.parametrize(("family", "settings", "ranks"), CASES)
def test_matches_transformers_in_fp32_and_bf16(noisy_models, monkeypatch, family, settings, ranks):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    if 1 < gpu_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs, or one that they share")
    keys = [f"model.path={noisy_models(family)}", "runtime.device=cuda"]
    config = parse_config([*keys, "train.micro_batch_size=2", *settings.split()])
    verdict = run_ranks(Launch("cuda", ranks, False, 2), functools.partial(verify_on_rank, config))
    print(family, settings, verdict, sep="\n")
    assert verdict.passed and verdict.following.layout.precision == "bf16", str(verdict)


def test_a_run_that_cannot_fit_fails_before_its_first_step(noisy_models, chat_shards, tmp_path):
    model, settings = noisy_models("qwen2_5_vl", intermediate_size=2**18), "train.micro_batch_size=8"
    with pytest.raises(UserError, match=r"dearest micro-batch.* 524,288 tokens.*lower data.seq_length=65536"):
        train(model, chat_shards, tmp_path / "run", f"runtime.device=cuda data.seq_length=65536 {settings}", 1)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_profiled_run_says_what_it_used(noisy_models, chat_shards, tmp_path):
    settings = "runtime.device=cuda train.steps=4 run.profile=[3,4] data.workers=2 data.seq_length=2048"
    train(noisy_models("qwen2_5_vl"), chat_shards, tmp_path, settings, 1)
    print(log := (tmp_path / "train.log").read_text())
    assert "Attention: FlashAttention" in log and "Nothing is recomputed" in log and "The time of steps 3 to 4" in log
    assert (tmp_path / "profile/steps-3-4-rank-0.json.gz").exists()


def test_experts_that_get_no_token_train_with_the_balance_loss(noisy_models, chat_shards, tmp_path):
    model = noisy_models("qwen3_vl_moe", num_experts=512)
    lines = train(model, chat_shards, tmp_path, "runtime.device=cuda train.steps=4 train.balance_loss=0.01", 1)
    assert all(line["grad_norm"] and line["balance_loss"] for line in lines) and lines[-1]["loss"] < lines[0]["loss"]


def test_a_run_moves_from_the_cpu_to_a_gpu(noisy_models, chat_shards, tmp_path):
    model, settings = noisy_models("qwen2_5_vl"), "train.precision=fp32 optimizer.schedule=constant optimizer.eps=1e-5"
    arguments = run_settings(model, chat_shards, tmp_path / "moved", f"{settings} train.steps=2")
    assert run_python("-m", "megatron_patch", "train", *arguments).returncode == 0
    for folder in ("gpu", "moved"):
        train(model, chat_shards, tmp_path / folder, f"{settings} train.steps=4 runtime.device=cuda data.workers=2", 1)
    torch.testing.assert_close(
        read_tensors(tmp_path / "moved/hf"), read_tensors(tmp_path / "gpu/hf"), atol=1e-4, rtol=0
    )
