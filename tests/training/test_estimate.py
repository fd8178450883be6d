import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.models.weights import StoredWeights
from megatron_patch.runtime.groups import from_all_ranks, init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.engine import Engine
from megatron_patch.verification.rows import probe_samples
from tests.support import run_settings


def build(config):
    everyone, source = long_timeout_group(), open_start(config)
    layout = plan_layout(config, source.architecture, "cpu", everyone.size())
    return Engine(ChatTask(source, config), init_groups(layout, everyone))


@pytest.mark.parametrize("settings", ["", "parallel.vision=data parallel.virtual_pipeline=2"])
def test_parameter_counts_equal_those_of_the_built_ranks(noisy_models, settings):
    model = noisy_models("qwen2_5_vl", tie_word_embeddings=True)
    config = parse_config([f"model.path={model}", "parallel.tensor=2", "parallel.pipeline=2", *settings.split()])

    def counts():
        engine = build(config)
        built = sum(parameter.numel() for stage in engine.stages for parameter in stage.parameters())
        return from_all_ranks(dist.group.WORLD, (engine.memory.parameters, built))

    foreseen, built = zip(*run_ranks(Launch("cpu", 4, False), counts), strict=True)
    assert foreseen == built


def test_the_flops_behind_mfu_agree_with_torchs_counter(noisy_models):
    config = parse_config([f"model.path={noisy_models('qwen2_vl')}"])

    def count():
        engine = build(config)
        encoder = ChatTaskEncoder(engine.task.inputs, 4096)
        micro_batch = engine.task.micro_batch(encoder.collate(probe_samples(encoder, 2)))
        in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter, sdpa_kernel(SDPBackend.MATH):
            engine.forward_backward([micro_batch])
        masked_half = 3 * 4 * 2 * 64 * sum(length**2 for length in micro_batch.description.run.lengths)
        no_gradient_to_pixels = 2 * 64 * micro_batch.pixels["images"].numel()
        return micro_batch.flops + masked_half - no_gradient_to_pixels, counter.get_total_flops()

    ours, counted = run_ranks(Launch("cpu", 1, False), count)
    assert ours == counted


def test_the_flops_of_experts_are_those_of_the_chosen_ones(noisy_models):
    config = parse_config([f"model.path={noisy_models('qwen3_vl_moe')}"])

    def grouped(left, right, *_, **__):
        return 2 * left.numel() * right[-1]

    def count():
        engine = build(config)
        encoder = ChatTaskEncoder(engine.task.inputs, 4096)
        text = engine.task.micro_batch(encoder.collate(probe_samples(encoder, 2)[1:]))
        for parameter in engine.stages[0].parameters():
            parameter.data.normal_(std=0.1)
        own = {torch.ops.aten.addmm_: lambda _, *shapes, **__: grouped(*shapes), torch.ops.aten._grouped_mm: grouped}
        with FlopCounterMode(display=False, custom_mapping=own) as counter, sdpa_kernel(SDPBackend.MATH):
            engine.forward_backward([text])
        masked_half, last_router = 3 * 4 * 2 * 96 * text.tokens**2, 3 * 2 * 8 * 64 * (text.tokens - text.labelled)
        return text.flops + masked_half + last_router, counter.get_total_flops()

    ours, counted = run_ranks(Launch("cpu", 1, False), count)
    assert ours == counted


def test_a_dry_run_needs_no_weights_ranks_or_gpus_and_writes_nothing(noisy_models, chat_shards, tmp_path, monkeypatch):
    monkeypatch.setattr(StoredWeights, "read", lambda *_: pytest.fail("weights were read"))
    settings = "runtime.device=cuda parallel.tensor=2 parallel.pipeline=2 data.packing=false train.epochs=2"
    text = api.dry_run(run_settings(noisy_models("qwen2_vl"), chat_shards, tmp_path / "run", settings), 32)
    assert "TP2 x PP2 (layers 1+3) x CP1 x DP8, bf16 on cuda" in text
    assert (
        "24 samples, 8 samples per step, 6 steps in all" in text and "can have 128 tokens" in text and "16-31" in text
    )
    assert not (tmp_path / "run").exists()
