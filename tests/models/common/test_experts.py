"""The gradients of a mixture of experts on real ranks, against transformers on the whole global batch at once."""

import functools
import itertools

import pytest
import torch
import transformers

from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.planning.memory import RankMemory, Recomputed
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.rows import probe_samples
from tests.support import gradients, noisy_model, rewrite_tensors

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


@pytest.mark.parametrize(
    ("layout", "balance"),
    [*((layout, BALANCE) for layout in LAYOUTS), *(slow(layout, 0.0) for layout in LAYOUTS)],
)
def test_every_gradient_matches(noisy_models, layout, balance):
    assert_matches(noisy_models("qwen3_vl_moe"), *LAYOUTS[layout], balance)


@pytest.mark.parametrize("layout", [slow(layout) for layout in FURTHER_LAYOUTS])
def test_further_layouts_match_with_dense_layers_among_the_others(noisy_models, layout):
    model = noisy_models("qwen3_vl_moe", decoder_sparse_step=2)
    assert_matches(model, *FURTHER_LAYOUTS[layout], BALANCE)


@pytest.mark.parametrize(
    ("settings", "trained", "balance"),
    [
        ("model.freeze=[tower,embeddings,decoder]", "merger|lm_head", BALANCE),
        ("model.freeze=[tower,projector,embeddings,decoder,head] model.unfreeze=[experts]", "experts", 0.0),
        slow("model.freeze=[experts,mlp.gate]", "visual|attn|norm|embed|lm_head", BALANCE),
    ],
)
def test_ranks_stay_in_step_whatever_each_is_given(noisy_models, monkeypatch, settings, trained, balance):
    """The first has images, would recompute, and runs a blank. The second has text, and a row that did not decode."""
    monkeypatch.setattr(RankMemory, "recomputed", lambda _, each, *__: Recomputed(2 if each.frames else 0, 0))
    assert_matches(noisy_models("qwen3_vl_moe"), f"{EP2} {settings}", 2, balance, ((0, 3), (1, 4), ()), trained)


def test_ranks_stay_in_step_where_expert_groups_straddle_the_replicas(noisy_models, monkeypatch):
    monkeypatch.setattr(RankMemory, "recomputed", lambda _, each, *__: Recomputed(2 if each.frames else 0, 0))
    assert_matches(noisy_models("qwen3_vl_moe"), f"{EP2} parallel.context=3", 6, 0.0, ((0, 3), (1, 4)))


def test_a_rank_whose_experts_get_no_token_has_gradients_of_zero(tmp_path):
    def starving(router):  # of a logit and its negative, one is above the zeros of the last four experts
        return torch.cat([router[:2], -router[:2], torch.zeros_like(router[4:])])

    model = noisy_model(tmp_path, "qwen3_vl_moe", num_hidden_layers=2)
    rewrite_tensors(model, lambda tensors: {k: starving(v) if "mlp.gate." in k else v for k, v in tensors.items()})
    found = assert_matches(model, f"{EP2} parallel.overlap=true", 2, BALANCE)
    assert not any(gradient[4:].any() for name, gradient in found.items() if ".experts." in name)


@pytest.mark.parametrize(
    ("family", "settings", "ranks", "message"),
    [
        ("qwen3_vl", EP2, 2, "parallel.expert=2 is for a mixture of experts"),
        ("qwen3_vl", "train.balance_loss=0.001", 1, "train.balance_loss=0.001 is for a mixture of experts"),
        ("qwen3_vl_moe", "parallel.expert=3", 3, "does not divide the model's 8 experts. Use one of: 1, 2, 4, 8"),
        ("qwen3_vl_moe", f"{EP2} parallel.pipeline=2", 2, "parallel.expert=2 x parallel.pipeline=2 .* multiple of 4"),
    ],
)
def test_keys_that_cannot_work_are_refused(noisy_models, family, settings, ranks, message):
    config = parse_config([f"model.path={noisy_models(family)}", *settings.split()])
    with pytest.raises(UserError, match=message):
        plan_layout(config, open_start(config).architecture, "cpu", ranks)
