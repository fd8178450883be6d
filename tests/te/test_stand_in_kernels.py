"""Transformer Engine's linear layers and FusedAdam, on real ranks. The Python is NVIDIA's, the kernels are torch."""

import functools
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.support import read_tensors, train
from tests.te import stand_ins
from tests.verification.test_parity import TP2_SP, verify

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
FEW_TILES = "data.max_tiles=2 data.video_max_frames=4"
VIRTUAL = "parallel.pipeline=2 parallel.virtual_pipeline=2"
LORA = "lora.rank=2 model.new_tokens=[bird,stones]"
#: The kernel's layouts for an output, an input's gradient and a weight's gradient.
FROZEN_LINEAR = {"gemm TN", "gemm NN"}
LINEAR = FROZEN_LINEAR | {"gemm NT"}


@pytest.fixture(scope="module")
def with_engine():
    """Calls a function in one fresh interpreter, which forks the ranks. Gives its result, and the names of what ran."""
    folder = os.environ.get("MEGATRON_PATCH_TRANSFORMER_ENGINE") or pytest.skip("`make test` sets it up")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as interpreter:
        process_id = interpreter.submit(os.getpid).result()
        try:
            interpreter.submit(stand_ins.install, folder).result()
            yield lambda function, *arguments: interpreter.submit(stand_ins.watching, function, *arguments).result()
        finally:
            os.kill(process_id, signal.SIGKILL)  # it may be waiting for ranks that hang, which end with it


@pytest.mark.parametrize(
    ("family", "settings", "nproc", "classes"),
    [
        ("qwen2_5_vl", f"{TP2_SP} {LORA} model.unfreeze=[visual] train.recompute=selective", 2, LINEAR),
        ("qwen3_vl", f"{VIRTUAL} parallel.overlap=true train.recompute=full", 2, LINEAR),
        ("internvl", f"{FEW_TILES} parallel.context=2 parallel.overlap=true model.freeze=[projector]", 2, LINEAR),
        ("smolvlm", f"{FEW_TILES} model.freeze=[tower]", 1, LINEAR),
        ("qwen2_vl", "model.freeze=[weight]", 1, FROZEN_LINEAR),  # only biases train
        slow("qwen2_5_vl", f"{TP2_SP} {VIRTUAL} parallel.overlap=true train.recompute=full", 4, LINEAR),
        slow("qwen3_vl", f"{TP2_SP} {LORA} lora.targets=[all-linear] train.recompute=selective", 2, FROZEN_LINEAR),
        slow("qwen2_5_vl", "parallel.tensor=4 parallel.sequence=true", 4, LINEAR),  # more ranks than key-value heads
        slow("qwen2_5_vl", f"{TP2_SP} parallel.overlap=true model.freeze=[weight]", 2, FROZEN_LINEAR),
        slow("qwen2_5_vl", f"{TP2_SP} parallel.vision=data train.micro_batch_size=1", 2, LINEAR),
        slow("qwen2_5_vl", f"{VIRTUAL} {LORA} parallel.context=2 train.recompute=full", 4, FROZEN_LINEAR),
        slow("qwen2_vl", f"{TP2_SP} model.freeze=[tower,embeddings] train.recompute=selective", 2, LINEAR),
        slow("qwen3_vl", f"{TP2_SP} parallel.pipeline=2 parallel.context=2", 8, LINEAR),
        slow("qwen3_5", f"{TP2_SP} parallel.context=2 train.recompute=full", 4, LINEAR),
        slow(
            "qwen3_5_moe", "parallel.tensor=2 parallel.expert=2 lora.rank=2", 2, LINEAR
        ),  # a frozen router has all three
        slow("idefics3", "parallel.tensor=3", 3, LINEAR),
        slow("internvl_chat", f"{FEW_TILES} {TP2_SP} train.recompute=full", 2, LINEAR),
    ],
)
def test_gradients_equal_transformers_with_stand_in_kernels(
    with_engine, noisy_models, family, settings, nproc, classes
):
    verdict, ran = with_engine(verify, noisy_models(family), settings, nproc)
    assert verdict.errors.gradients and verdict.errors.worst < 1e-5, str(verdict)
    assert ran == classes


def test_fused_adam_with_stand_in_kernels_resumes_across_layouts_and_classes(
    with_engine, noisy_models, chat_shards, tmp_path
):
    """Against an unbroken run with torch's classes, which other tests hold to AdamW on transformers' model."""
    model = noisy_models("qwen2_5_vl", tie_word_embeddings=True)
    keys = "train.global_batch_size=2 optimizer.schedule=constant optimizer.warmup_steps=2 optimizer.weight_decay=0.5"
    keys += " optimizer.eps=1e-5 optimizer.rates.tower=3e-4 run.save_every=0"
    expected = train(model, chat_shards, tmp_path / "unbroken", f"{keys} train.steps=4")

    resume = functools.partial(train, model, chat_shards, tmp_path / "resumed")
    _, ran_first = with_engine(resume, f"{keys} train.steps=2 {TP2_SP}", 2)
    resume(f"{keys} train.steps=3")
    metrics, ran_last = with_engine(resume, f"{keys} train.steps=4 parallel.overlap=true", 2)
    assert ran_first == ran_last == LINEAR | {"FusedAdam"}

    for name in ("loss", "grad_norm"):
        assert [line[name] for line in metrics] == pytest.approx([line[name] for line in expected], rel=1e-5)
    resumed, unbroken = (read_tensors(tmp_path / name / "hf") for name in ("resumed", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("wanted", "classes"), [("true", LINEAR), ("false", {"torch linear"})])
def test_bf16_trains_with_stand_in_kernels(with_engine, noisy_models, chat_shards, tmp_path, wanted, classes):
    model = noisy_models("qwen2_5_vl", torch.bfloat16)
    keys = f"train.steps=3 train.precision=bf16 runtime.transformer_engine={wanted} {TP2_SP}"
    metrics, ran = with_engine(train, model, chat_shards, tmp_path / "engine", keys)
    assert ran == classes | {"FusedAdam"}
    for line, expected in zip(metrics, train(model, chat_shards, tmp_path / "torch", keys), strict=True):
        assert (line["loss"], line["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=0.02)
