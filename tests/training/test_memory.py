"""What a micro-batch keeps for its backward pass, what the estimate says of that, and how a run is made to fit."""

import itertools
from dataclasses import replace

import pytest
import torch

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.planning.memory import ModelMemory, Recomputed
from megatron_patch.planning.sizes import Sizes
from megatron_patch.runtime.groups import from_all_ranks, init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.base import make_task
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.engine import Engine
from megatron_patch.training.optimizer import Optimizer
from tests.support import assert_same_tensors, read_tensors, run_settings, train


def build(model, settings):
    config = parse_config([f"model.path={model}", *settings.split()])
    everyone, source = long_timeout_group(), open_start(config, verifying=True)
    layout = plan_layout(config, source.architecture, "cpu", everyone.size())
    engine = Engine(make_task(source, config), init_groups(layout, everyone))
    Optimizer(engine, config.optimizer).load_weights(source.weights)
    return engine


def kept_bytes(engine, micro_batch, backward=True, modules=None):
    """Of the storages that the modules save in the forward pass: by default the tower's and the decoder's layers."""
    stage, storages, handles = engine.stages[0], {}, []
    weights = {parameter.untyped_storage().data_ptr() for parameter in stage.parameters()}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            storages[storage.data_ptr()] = storage
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    for layer in modules or [*stage.tower.blocks.layers, *stage.decoder.layers]:
        handles.append(layer.register_forward_pre_hook(lambda *_: hooks.__enter__()))
        handles.append(layer.register_forward_hook(lambda *_: hooks.__exit__()))
    if backward:
        engine.forward_backward([micro_batch])
    else:
        engine.task.forward(stage, micro_batch, engine.groups)
    for handle in handles:
        handle.remove()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2_5_vl", ""), ("qwen3_vl", "lora.rank=2 lora.targets=[all-linear]"), ("internvl", ""), ("qwen3_vl_moe", "")],
)
def test_each_step_of_recomputation_keeps_less_and_gives_the_same_gradients(noisy_models, family, settings):
    model = noisy_models(family)
    ladder = [("none", "none"), (1, "none"), (2, "none"), ("full", "none"), ("full", 1), ("full", "full")]

    def measure():
        engine, results = build(model, f"data.seq_length=256 {settings}"), {}
        micro_batch = engine.task.dearest_micro_batch()
        micro_batch.pixels["images"].random_(256)
        for decoder, tower in [*ladder, ("selective", "none")]:
            layout = replace(engine.groups.layout, recompute=decoder, recompute_tower=tower)
            engine.stages[0].groups = replace(engine.groups, layout=layout)
            engine.memory = engine.memory.model.rank(layout, 0)
            kept = kept_bytes(engine, micro_batch)
            results[decoder, tower] = kept, engine.wrapped[0].buffers[0].grad_data.clone().numpy()
        return results

    results = run_ranks(Launch("cpu", 1, False), measure)
    kept = {step: result[0] for step, result in results.items()}
    assert all(kept[more] < kept[less] for less, more in itertools.pairwise(ladder)), kept
    assert kept["full", "none"] < kept["selective", "none"] < kept["none", "none"]
    _, expected = results["none", "none"]
    for step, (_, gradient) in results.items():
        assert abs(gradient - expected).max() <= 1e-6 * abs(expected).max(), step


def test_four_context_ranks_each_keep_about_a_quarter_of_16384_tokens(noisy_models):
    model = noisy_models("qwen2_vl", num_hidden_layers=1)

    def fullest():
        engine = build(model, f"data.seq_length=16384 parallel.context={torch.distributed.get_world_size()}")
        micro_batch = engine.task.dearest_micro_batch()
        run = replace(micro_batch.description.run, feature_rows=torch.full((16384,), -1))
        text = replace(micro_batch, description=replace(micro_batch.description, run=run), pixels={})
        return max(from_all_ranks(engine.groups.everyone, kept_bytes(engine, text, backward=False)))

    alone, shared = (run_ranks(Launch("cpu", ranks, False), fullest) for ranks in (1, 4))
    assert shared <= 0.26 * alone


def test_auto_takes_the_least_work_that_fits(noisy_models):
    config = parse_config([f"model.path={noisy_models('qwen2_5_vl')}", "data.seq_length=512"])
    source = open_start(config)
    layout, tuning = plan_layout(config, source.architecture, "cpu", 1), plan_tuning(source, config)
    dearest, model = Sizes.of(ChatTask(source, config).dearest_micro_batch()), ModelMemory(source, tuning)
    unlimited = model.rank(layout, 0)
    decoder, tower = source.architecture.decoder, source.architecture.tower
    every = [Recomputed(*each) for each in itertools.product(range(decoder.layers + 1), range(tower.layers + 1))]
    needs = {each: unlimited.peak(dearest, each, 1).needed for each in every}

    def work(each):
        return each.decoder * decoder.layer_weights[0] + each.tower * 4 * tower.layer_weights[0]

    assert unlimited.recomputed(dearest, 1) == every[0]
    for need in needs.values():
        memory = model.rank(layout, 0, need)
        assert work(memory.recomputed(dearest, 1)) == min(work(each) for each in every if needs[each] <= need)
        assert memory.recomputed(Sizes(lengths=(8,), labelled=8), 1) == every[0]
    assert model.rank(layout, 0, unlimited.state).recomputed(dearest, 1) == every[-1]


def test_the_trial_and_the_recomputation_that_memory_demands_change_no_weight(noisy_models, chat_shards, tmp_path):
    model = noisy_models("qwen2_5_vl")
    settings = "train.steps=2 parallel.pipeline=2 parallel.overlap=true lora.rank=2 lora.dropout=0.3"
    train(model, chat_shards, tmp_path / "free", settings, 2)
    train(model, chat_shards, tmp_path / "tight", f"{settings} runtime.memory_gib=0.001", 2)
    assert_same_tensors(read_tensors(tmp_path / "tight/hf"), read_tensors(tmp_path / "free/hf"))
    log = (tmp_path / "tight/train.log").read_text()
    assert "The dearest micro-batch (128 tokens)" in log and "Recomputing 3 decoder layers of each stage" in log
    text = api.dry_run(run_settings(model, chat_shards, tmp_path / "dry", f"{settings} runtime.memory_gib=0.001"), 2)
    assert "DOES NOT FIT" in text and "Recomputing 3 decoder layers" in text


def test_running_out_of_memory_in_the_trial_names_the_keys(noisy_models, chat_shards, tmp_path, monkeypatch):
    def forward(_, __, micro_batch, ___):
        raise torch.OutOfMemoryError() if micro_batch.tokens == 256 else AssertionError()

    monkeypatch.setattr(ChatTask, "forward", forward)
    with pytest.raises(UserError, match=r"dearest .* 256 tokens.*recompute=full.*micro_batch_size=2.*seq_length=128"):
        train(noisy_models("qwen2_vl"), chat_shards, tmp_path, "runtime.memory_gib=1 train.micro_batch_size=2")
