"""What a micro-batch must not do: wait for the device, or keep what the backward pass has no use for."""

from dataclasses import replace

import torch
from megatron.core.tensor_parallel import layers

from megatron_patch.config.parse import parse_config
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.layers import apply_tuning
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.feeding import prepare
from megatron_patch.verification.rows import probe_samples


def on_meta_device(model, settings, watch):
    """Meta tensors have no values, so anything that would make a GPU hand one back raises."""
    config = parse_config([f"model.path={model}", *settings.split()])

    def job():
        task = ChatTask(open_start(config), config)
        groups = init_groups(plan_layout(config, task.source.architecture, "cpu", 1), long_timeout_group())
        groups = replace(groups, device=torch.device("meta"))
        layers.torch.cuda.current_device = lambda: groups.device  # the CPU shim's, in this process alone
        stage = task.build_model(groups, 0).to("meta")
        apply_tuning(stage, task.source, plan_tuning(task.source, config), groups)
        for parameter in stage.parameters():
            parameter.main_grad, parameter.grad_added_to_main_grad = torch.empty_like(parameter), False
        encoder = ChatTaskEncoder(task.inputs, 4096)
        (micro_batch,) = prepare(task, [encoder.collate(probe_samples(encoder, 4))], groups.device)
        return watch(stage, lambda: task.forward(stage, micro_batch, groups), micro_batch)

    return run_ranks(Launch("cpu", 1, False), job)


def test_a_micro_batch_never_reads_a_value_back_and_computes_only_what_is_read(noisy_models):
    def watch(stage, forward, micro_batch):
        rows = []
        for layer in stage.decoder.layers[-2:]:
            layer.register_forward_hook(lambda _, __, output: rows.append(len(output[0])))
        losses = forward()
        losses.sum().backward()
        return (rows, len(losses)), ([micro_batch.tokens, micro_batch.labelled], micro_batch.labelled)

    computed, real = on_meta_device(noisy_models("qwen2_5_vl"), "", watch)
    assert computed == real


def test_a_frozen_tower_keeps_no_activations(noisy_models):
    def saved_by_the_blocks(stage, forward, _):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t)
        stage.tower.blocks.register_forward_pre_hook(lambda *_: hooks.__enter__())
        stage.tower.blocks.register_forward_hook(lambda *_: hooks.__exit__())
        stage.tower.recomputed = 99
        forward()
        return len(saved)

    model = noisy_models("qwen2_5_vl")
    assert on_meta_device(model, "model.freeze=[tower]", saved_by_the_blocks) == 0
    assert on_meta_device(model, "model.unfreeze_tower_blocks=1", saved_by_the_blocks) == 1, (
        "a recomputed layer's input"
    )
