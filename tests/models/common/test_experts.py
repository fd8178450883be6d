"""The gradients of a mixture of experts on real ranks, against transformers on the whole global batch at once."""

import functools
import itertools

import pytest
import transformers

from megatron_patch.config.parse import parse_config
from megatron_patch.models.start import open_start
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.rows import probe_samples
from tests.support import gradients

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BALANCE = 0.5  # so that its gradient is far above the tolerance
EP2 = "parallel.expert=2"
LAYOUTS = {
    "one rank": ("", 1),
    "EP2": (EP2, 2),
    "TP2+SP x EP2": (f"{EP2} parallel.tensor=2 parallel.sequence=true", 2),
    "PP2 x EP2, recomputed": (f"{EP2} parallel.pipeline=2 train.recompute=full", 4),
    "CP2 x EP2": (f"{EP2} parallel.context=2", 2),
}
FURTHER_LAYOUTS = {
    "TP2 without EP": ("parallel.tensor=2 train.recompute=selective", 2),
    "copies of the experts, overlap": (f"{EP2} parallel.overlap=true", 4),
    "virtual stages, overlap": (f"{EP2} parallel.pipeline=2 parallel.virtual_pipeline=2 parallel.overlap=true", 4),
    "TP2 x CP2 x EP4": ("parallel.expert=4 parallel.tensor=2 parallel.context=2 parallel.vision=data", 4),
}


def samples_of(task):
    """Numbers 1, 4 and 5 are text alone."""
    return probe_samples(task.encoder(training=False), 8, video=False)


def packs(task, groups=((0, 1, 2), (3,), (4, 5), (6, 7))):
    encoder, samples = task.encoder(training=False), samples_of(task)
    return [encoder.collate([encoder.pack_selected_samples([samples[n] for n in group])]) for group in groups]


@functools.cache
def expected(model, balance, numbers=tuple(range(8))):
    config = parse_config([f"model.path={model}"])
    task = ChatTask(open_start(config), config)
    peer = transformers.AutoModelForImageTextToText.from_pretrained(model)
    peer.config.text_config.router_aux_loss_coef = balance
    samples = samples_of(task)
    batch = task.encoder(training=False).collate([samples[number] for number in numbers])
    loss = peer(**batch.padded().to_transformers(), output_router_logits=True).loss
    loss.backward()
    return loss.item(), {task.source.mapping.usual_name(name): each.grad for name, each in peer.named_parameters()}


def assert_matches(model, settings, ranks, balance, groups=None, trained=""):
    batches = functools.partial(packs, groups=groups) if groups else packs
    loss, found = gradients([f"model.path={model}", f"train.balance_loss={balance}", *settings.split()], ranks, batches)
    numbers = [tuple(sorted(itertools.chain(*groups)))] if groups else []
    wanted_loss, wanted = expected(model, balance, *numbers)
    assert found.keys() == {name for name in wanted if any(part in name for part in trained.split("|"))}
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    for name, gradient in found.items():
        assert (gradient - wanted[name]).abs().max() <= 1e-5 * wanted[name].abs().max(), name
    return found


@pytest.mark.parametrize("balance", [0.0, BALANCE])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_gradient_matches(noisy_models, layout, balance):
    assert_matches(noisy_models("qwen3_vl_moe"), *LAYOUTS[layout], balance)


@pytest.mark.parametrize("layout", FURTHER_LAYOUTS)
def test_further_layouts_match_with_dense_layers_among_the_others(noisy_models, layout):
    model = noisy_models("qwen3_vl_moe", decoder_sparse_step=2)
    assert_matches(model, *FURTHER_LAYOUTS[layout], BALANCE)
