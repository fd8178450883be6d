"""Each loss and every gradient, with a policy that differs from its reference."""

import functools
import shutil

import pytest
import torch

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.preference.keys import PreferenceKeys
from megatron_patch.preference.losses import Answers, PairLoss
from tests.preference import peers
from tests.support import gradients, rewrite_tensors

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
TP2_SP = "parallel.tensor=2 parallel.sequence=true"
BETA = 0.5  # with it, some pairs are beyond the hinge


@pytest.fixture(scope="module")
def case(noisy_models, tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("pairs"), torch.Generator().manual_seed(2)
    policy = noisy_models("qwen2_5_vl", tie_word_embeddings=True)
    reference = shutil.copytree(policy, folder / "reference")
    rewrite_tensors(
        reference, lambda old: {n: v + 0.02 * torch.randn(v.shape, generator=generator) for n, v in old.items()}
    )
    write_dataset([pairs := peers.write_pairs(folder)], folder / "shards", workers=0, progress=False)

    @functools.cache
    def theirs(loss):
        if loss in peers.TRL_LOSSES:
            return peers.with_trl(policy, reference, pairs, loss, folder / "trl", BETA)[:2]
        return peers.without_reference(policy, pairs, loss)

    def ours(loss, settings="", nproc=1):
        keys = f"model.path={policy} data.path={folder / 'shards'} train.task=preference preference.loss={loss}"
        beta = [f"preference.beta={BETA}"] if loss in peers.TRL_LOSSES else []
        return gradients([*keys.split(), *beta, *settings.split()], nproc, reference=reference)

    return ours, theirs


def assert_close(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    assert ours[1].keys() == theirs[1].keys()
    errors = {n: float((ours[1][n].view_as(g) - g).abs().max() / g.abs().max()) for n, g in theirs[1].items()}
    assert max(errors.values()) < 1e-5, max(errors.items(), key=lambda item: item[1])


@pytest.mark.parametrize("loss", ["dpo", "hinge", "ipo", "mpo", "simpo", "orpo"])
def test_each_loss_is_trls_over_the_whole_batch(case, loss):
    ours, theirs = case
    assert_close(ours(loss, "train.micro_batch_size=2"), theirs(loss))


@pytest.mark.parametrize(
    ("loss", "settings", "nproc"),
    [
        ("dpo", "data.packing=true data.seq_length=1024 train.global_batch_size=1", 1),
        ("dpo", f"{TP2_SP} train.micro_batch_size=8 train.recompute=full", 2),
        ("dpo", "parallel.pipeline=2 train.micro_batch_size=1", 2),
        ("dpo", "parallel.context=2 train.micro_batch_size=4", 2),
        ("dpo", "parallel.overlap=true train.micro_batch_size=1", 2),
        slow("dpo", "", 2),
        slow("mpo", "parallel.context=2 train.micro_batch_size=1", 4),
        slow("orpo", "parallel.context=2", 2),
        slow("dpo", "parallel.pipeline=2 parallel.virtual_pipeline=2 parallel.overlap=true", 4),
        slow("dpo", f"{TP2_SP} parallel.pipeline=2 parallel.context=2 parallel.vision=data", 8),
    ],
)
def test_every_layout_is_trls(case, loss, settings, nproc):
    ours, theirs = case
    assert_close(ours(loss, settings, nproc), theirs(loss))


@pytest.mark.parametrize(
    ("family", "settings", "nproc"),
    [
        ("qwen3_vl_moe", "parallel.expert=2", 2),
        ("qwen3_5", "", 1),
        ("idefics3", "lora.rank=4 model.unfreeze=[projector] preference.loss=mpo", 1),
        slow("qwen3_vl", f"{TP2_SP} parallel.pipeline=2", 4),
        slow("qwen3_vl_moe", "parallel.tensor=2 train.recompute=full lora.rank=4 lora.targets=[decoder,experts]", 2),
        slow("qwen3_5_moe", TP2_SP, 2),
        slow("qwen2_vl", "lora.rank=4 model.new_tokens=[bird] parallel.pipeline=2", 2),
        slow("internvl", "parallel.context=2 preference.loss=simpo", 2),
        slow("internvl_chat", "", 1),
        slow("smolvlm", "", 1),
    ],
)
def test_verify_passes_on_each_family(noisy_models, family, settings, nproc):
    """Its made-up pairs have videos, earlier answers and rejected images."""
    keys = f"model.path={noisy_models(family)} runtime.device=cpu train.task=preference train.micro_batch_size=2"
    verdict = api.verify(parse_config([*keys.split(), *settings.split()]), nproc, tolerance=1e-5)
    assert verdict.passed and verdict.inputs.compared, verdict


def test_rounding_breaks_no_tie():
    reference = torch.full((3, 2), -5.0, dtype=torch.float64)
    logps = reference + torch.tensor([[1e-6, 0], [1e-3, 0], [0, 1e-3]])
    answers = Answers(logps, reference, torch.ones(3, 2), torch.zeros(3))
    assert PairLoss(PreferenceKeys()).measures(answers)["pair_accuracy"] == 0.5 + 1 + 0
