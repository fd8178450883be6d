"""`verify` on a mixture of experts passes when rounding flips a choice, and fails when the router is wrong."""

import functools
import json
import shutil

import pytest

from megatron_patch.models.common.experts import Router
from megatron_patch.verification import routing
from tests.support import edit_json, rewrite_tensors
from tests.verification.test_failing import swap_rows
from tests.verification.test_parity import verify

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def tied(noisy_models, tmp_path_factory):
    """Three experts have all but the same row in each router."""

    def tie(tensors):
        for router in (value for name, value in tensors.items() if name.endswith("mlp.gate.weight")):
            router[1], router[2] = router[0] + 3e-8, router[0] - 3e-8
        return tensors

    folder = shutil.copytree(noisy_models("qwen3_vl_moe"), tmp_path_factory.mktemp("tied") / "model")
    rewrite_tensors(folder, tie)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"output_router_logits": True})  # as fine-tunes may leave it
    return folder


@pytest.mark.parametrize(
    ("settings", "nproc", "layers"),
    [
        ("parallel.tensor=2 parallel.expert=2 train.recompute=full", 2, 2),
        slow("parallel.pipeline=2 parallel.expert=2 train.recompute=full train.balance_loss=0.01", 4, None),
        slow("parallel.pipeline=2 parallel.virtual_pipeline=2 train.micro_batch_size=8", 2, None),
        slow("parallel.context=2 parallel.expert=4 parallel.overlap=true", 4, None),
        slow("lora.rank=2 lora.targets=[all-linear,experts] parallel.expert=2", 2, 3),
    ],
)
def test_flipped_choices_are_counted_and_pass(tied, settings, nproc, layers):
    verdict = verify(tied, settings, nproc, layers=layers)
    flips = verdict.comparisons[-1].flips
    assert verdict.passed and verdict.errors.worst < 1e-5, str(verdict)
    assert flips.ties > 0 == flips.others
    assert f"{flips.ties:,} flipped in rounding" in str(verdict)


@pytest.mark.slow
def test_the_same_flips_would_fail_if_each_side_kept_its_own(tied, monkeypatch):
    monkeypatch.setitem(routing.NEAR_TIE, "fp32", -1)
    assert not verify(tied, "", 1, layers=2).passed


@pytest.mark.slow
def test_bf16_passes(noisy_models):
    verdict = verify(noisy_models("qwen3_vl_moe"), "train.precision=bf16", 1)
    assert verdict.passed and verdict.comparisons[-1].flips.ties, str(verdict)


@pytest.mark.parametrize("precision", ["fp32", slow("bf16")])
def test_a_router_that_takes_the_wrong_experts_fails(noisy_models, monkeypatch, precision):
    """Its logits and its weights agree with its choices, so giving those to transformers would hide the fault."""

    def second_and_third(self, logits, **_):
        logits = logits.flatten(0, -2)
        chosen = logits.topk(3).indices[:, 1:]
        weights = (0 * logits).scatter(1, chosen, logits.gather(1, chosen).softmax(dim=1))
        return weights, weights > 0

    monkeypatch.setattr(Router, "routing", second_and_third)
    verdict = verify(noisy_models("qwen3_vl_moe"), f"train.precision={precision}", 1, layers=1)
    flips = verdict.comparisons[-1].flips
    assert not verdict.passed and flips.others > 0.6 * flips.choices


@pytest.mark.slow
def test_the_router_of_another_layer_fails(noisy_models, monkeypatch):
    model = noisy_models("qwen3_vl_moe")
    swap_rows(monkeypatch, model, [f"decoder.layers.{layer}.mlp.router.weight" for layer in (0, 1)])
    assert not verify(model, "", 1).passed
