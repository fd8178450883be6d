"""Adapters against PEFT, and frozen parts against transformers, on real ranks."""

import functools
import itertools

import pytest
import torch
from safetensors.torch import load_file

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.rows import probe_samples
from tests.models.tuning.folders import PATTERNS
from tests.models.tuning.peers import peft_reference, write_peft_adapter
from tests.support import read_tensors, train
from tests.verification.test_parity import compare

TP2_SP = "parallel.tensor=2 parallel.sequence=true"
# No k_proj, and no gate_proj: Megatron fuses them with modules that are adapted. Ranks and alphas differ within one.
TARGETS = r".*\.(q_proj|v_proj|o_proj|up_proj|down_proj|attn\.qkv|attn\.proj|merger\.mlp\.[02]|linear_fc[12])"


@pytest.fixture(scope="module")
def adapters(noisy_models, tmp_path_factory):
    @functools.cache
    def adapter(family):
        base, folder = noisy_models(family, tie_word_embeddings=True), tmp_path_factory.mktemp("adapter")
        write_peft_adapter(base, folder, target_modules=TARGETS, trainable_token_indices=[97, 258], **PATTERNS)
        return base, folder

    return adapter


def compare_with(peer, config):
    everyone, source = long_timeout_group(), open_start(config)
    task = ChatTask(source, config)
    encoder = ChatTaskEncoder(task.inputs, config.data.seq_length)
    samples = probe_samples(encoder, 12)[2:10] if config.parallel.overlap else probe_samples(encoder, 8)
    batches = [encoder.collate(list(rows)) for rows in itertools.batched(samples, config.train.micro_batch_size)]
    groups = init_groups(plan_layout(config, source.architecture, "cpu", everyone.size()), everyone)
    return compare(task, groups, batches, peer=peer)


@pytest.mark.parametrize(
    ("family", "settings", "nproc"),
    [
        ("qwen2_5_vl", "", 1),
        ("qwen2_5_vl", f"{TP2_SP} train.recompute=full", 2),
        ("qwen2_5_vl", "parallel.pipeline=2 train.recompute=selective", 2),
        ("qwen2_5_vl", "parallel.overlap=true train.micro_batch_size=1", 2),  # some micro-batches are text alone
        pytest.param("qwen2_5_vl", "parallel.tensor=4", 4, marks=pytest.mark.slow),  # more ranks than key-value heads
        ("qwen3_vl", f"{TP2_SP} parallel.pipeline=2 parallel.vision=data train.recompute=full", 4),
        pytest.param("qwen2_vl", "parallel.context=2 parallel.overlap=true", 4, marks=pytest.mark.slow),
        pytest.param(
            "qwen2_5_vl",
            "parallel.pipeline=2 parallel.virtual_pipeline=2 parallel.overlap=true",
            4,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_adapter_gradients_equal_pefts(adapters, family, settings, nproc):
    base, adapter = adapters(family)
    config = parse_config([f"lora.path={adapter}", "train.micro_batch_size=2", *settings.split()])
    errors = run_ranks(
        Launch("cpu", nproc, False), functools.partial(compare_with, peft_reference(base, adapter), config)
    )
    assert len(errors.gradients) == len(load_file(adapter / "adapter_model.safetensors"))
    assert errors.worst < 1e-5, errors


def verify(model, settings, nproc):
    config = parse_config([f"model.path={model}", "runtime.device=cpu", "train.micro_batch_size=2", *settings.split()])
    errors = api.verify(config, nproc).errors
    assert errors.worst < 1e-5, errors
    return set(errors.gradients)


def test_verify_checks_a_new_adapter_and_new_rows(noisy_models):
    settings = (
        "lora.rank=2 lora.dropout=0.5 lora.targets=[gate_proj] model.new_tokens=[bird,stones] model.freeze=[tower]"
    )
    checked = verify(noisy_models("qwen2_5_vl"), f"{settings} parallel.tensor=2 train.recompute=selective", 2)
    factors = {f"model.layers.{n}.mlp.gate_proj.lora_{factor}.weight" for n in range(4) for factor in "AB"}
    assert checked == factors | {f"{t}.token_adapter.trainable_tokens_delta" for t in ("model.embed_tokens", "lm_head")}


@pytest.mark.parametrize(
    ("settings", "nproc", "trained"),
    [
        (
            "model.freeze=[embeddings,head] model.unfreeze_tower_blocks=1 train.recompute=full",
            1,
            ("visual.blocks.1.", "visual.merger", "model.layers", "model.norm"),
        ),
        (  # the last stage has nothing to train
            "model.freeze=[tower,decoder,embeddings,head] parallel.pipeline=2 parallel.overlap=true"
            " train.recompute=full",
            4,
            ("visual.merger",),
        ),
        (  # nor has the first
            "model.freeze=[visual,embeddings,decoder] model.unfreeze=[layers.3.mlp] parallel.pipeline=2",
            2,
            ("model.layers.3.mlp", "lm_head"),
        ),
    ],
)
def test_all_that_is_not_frozen_gets_its_gradient(noisy_models, settings, nproc, trained):
    model = noisy_models("qwen2_5_vl")
    assert verify(model, settings, nproc) == {name for name in read_tensors(model) if name.startswith(trained)}


def test_dropout_is_repeated_by_recomputation(adapters, chat_shards, tmp_path):
    base, _ = adapters("qwen2_5_vl")
    settings = "lora.rank=4 lora.targets=[all-linear] parallel.tensor=2 train.steps=2 optimizer.lr=3e-2"
    settings += " train.global_batch_size=2 run.background_save=false"

    def norms(name, more):
        return torch.tensor(
            [line["grad_norm"] for line in train(base, chat_shards, tmp_path / name, f"{settings} {more}")]
        )

    dropped = norms("dropped", "lora.dropout=0.5")
    assert torch.allclose(norms("recomputed", "lora.dropout=0.5 train.recompute=full"), dropped, rtol=1e-5)
    assert not torch.allclose(norms("plain", ""), dropped, rtol=1e-2)
