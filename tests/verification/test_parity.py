"""Loss, logits and every gradient against transformers, on real ranks."""

import functools
import itertools

import pytest
import torch

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.models.common import head, linear, stack
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification import run
from megatron_patch.verification.check import Check
from megatron_patch.verification.compare import OurStep, reference_on_first_rank
from megatron_patch.verification.reference import compute_reference
from megatron_patch.verification.rows import probe_samples
from tests.support import FAMILIES, noisy_model, read_tensors, write_shards

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
TP2_SP = "parallel.tensor=2 parallel.sequence=true"
EVERY_SPLIT = f"{TP2_SP} parallel.pipeline=2 parallel.context=2 train.recompute=full"
CORE_LAYOUTS = {
    "one process": ("", 1),
    "TP2": ("parallel.tensor=2", 2),
    "TP2+SP": (TP2_SP, 2),
    "PP2": ("parallel.pipeline=2", 2),
    "DP2": ("", 2),
    "TP2+SP x PP2": (f"{TP2_SP} parallel.pipeline=2", 4),
    "some layers recomputed": (f"{TP2_SP} train.recompute=3 train.recompute_tower=1", 2),
    "selective recompute": (f"{TP2_SP} train.recompute=selective", 2),
    "CP2": ("parallel.context=2", 2),
}
FURTHER_LAYOUTS = {
    "one row at a time": ("train.micro_batch_size=1", 1),
    "all rows at once": ("train.micro_batch_size=8", 1),
    "more ranks than key-value heads": ("parallel.tensor=4 parallel.sequence=true", 4),
    "uneven PP3": ("parallel.pipeline=3 parallel.stage_layers=[1,2,1]", 3),
    "a stage without layers": ("parallel.pipeline=2 parallel.stage_layers=[0,4] train.recompute=full", 2),
    "virtual stages": ("parallel.pipeline=2 parallel.virtual_pipeline=2", 2),
    "virtual stages, one micro-batch": ("parallel.pipeline=2 parallel.virtual_pipeline=2 train.micro_batch_size=8", 2),
    "virtual stages on PP3": ("parallel.pipeline=3 parallel.virtual_pipeline=2 parallel.stage_layers=[0,1,1,1,1,0]", 3),
    "DP3": ("", 3),
    "replicated tower": ("parallel.tensor=2 parallel.vision=data train.micro_batch_size=1", 2),
    "fewer images than ranks": (f"{TP2_SP} parallel.context=2 parallel.vision=data train.micro_batch_size=1", 4),
    "overlap": ("parallel.overlap=true train.micro_batch_size=1", 2),
    "overlap, virtual stages": ("parallel.overlap=true parallel.pipeline=2 parallel.virtual_pipeline=2", 4),
    "overlap, CP2, recompute": ("parallel.overlap=true parallel.context=2 train.recompute=full", 4),
}


def verify(model, settings, nproc, **options):
    config = parse_config([f"model.path={model}", "runtime.device=cpu", "train.micro_batch_size=2", *settings.split()])
    return api.verify(config, nproc, **options)


def compare(task, groups, batches, as_reference=None, peer=compute_reference):
    """`as_reference` holds the same samples in other rows."""
    compute = functools.partial(peer, task.source, as_reference or batches, torch.float32, groups.device)
    reference = reference_on_first_rank(groups, compute)
    return OurStep(Check(task), groups, batches).errors(reference)


def assert_matches(errors, model, without=()):
    assert errors.gradients.keys() == {name for name in read_tensors(model) if not name.startswith(without)}
    assert errors.worst < 1e-5, errors


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("qwen2_5_vl", layout) for layout in CORE_LAYOUTS),
        # Only its tower differs. Tests below have it under TP2, and under TP2+SP x PP2.
        *(
            ("qwen2_vl", layout) if layout in ("one process", "full recompute", "CP2") else slow("qwen2_vl", layout)
            for layout in CORE_LAYOUTS
        ),
    ],
)
def test_each_family_matches(noisy_models, family, layout):
    model = noisy_models(family)
    assert_matches(verify(model, *CORE_LAYOUTS[layout]).errors, model)


def test_the_tiny_model_has_sizes_that_need_padding(noisy_models):
    tensors = read_tensors(noisy_models("qwen2_5_vl"))
    assert len(tensors["lm_head.weight"]) % 2 == len(tensors["visual.blocks.0.mlp.up_proj.weight"]) % 2 == 1


@pytest.mark.parametrize("layout", FURTHER_LAYOUTS)
def test_further_layouts_match_with_a_tied_head(noisy_models, layout):
    model = noisy_models("qwen2_5_vl", tie_word_embeddings=True)
    assert_matches(verify(model, *FURTHER_LAYOUTS[layout]).errors, model)


def test_tied_head_matches_across_stages_under_tensor_parallelism(noisy_models):
    model = noisy_models("qwen2_vl", tie_word_embeddings=True)
    assert_matches(verify(model, *CORE_LAYOUTS["TP2+SP x PP2"]).errors, model)


def test_a_pad_token_in_the_text_gets_no_embedding_gradient(noisy_models):
    model = noisy_models("qwen2_vl", pad_token_id=258)  # <|im_end|>
    assert_matches(verify(model, "parallel.tensor=2", 2).errors, model)


def test_a_tower_whose_heads_do_not_divide_is_replicated(tmp_path):
    tower = {"depth": 2, "num_heads": 3, "embed_dim": 48, "mlp_ratio": 2, "hidden_size": 64}
    model = noisy_model(tmp_path, "qwen2_vl", vision_config=tower)
    verdict = verify(model, TP2_SP, 2)
    assert verdict.layout.replicated_tower
    assert_matches(verdict.errors, model)


@pytest.mark.parametrize(
    ("parts", "prefixes"),
    [("tower", ("visual.blocks", "visual.patch_embed")), ("projector", "visual.merger"), ("tower,projector", "visual")],
)
def test_frozen_parts_leave_the_other_gradients_alone(noisy_models, parts, prefixes):
    model = noisy_models("qwen2_5_vl")
    errors = verify(model, f"model.freeze=[{parts}] train.recompute=full parallel.context=2", 2).errors
    assert_matches(errors, model, without=prefixes)


@pytest.mark.parametrize(
    ("frozen", "settings"),
    [
        ("", f"{TP2_SP} parallel.pipeline=2"),
        ("", "parallel.overlap=true parallel.context=2"),
        ("tower,projector", "parallel.overlap=true parallel.context=2"),
        slow("tower,projector", f"{TP2_SP} parallel.pipeline=2"),
    ],
)
def test_text_alone_matches(noisy_models, tmp_path, frozen, settings):
    model, data = noisy_models("qwen2_5_vl"), write_shards(tmp_path, images=False)
    errors = verify(model, f"data.path={data} model.freeze=[{frozen}] {settings}", 4).errors
    assert_matches(errors, model, without="visual" if frozen else ())


def compare_packs_with_single_samples(config):
    everyone = long_timeout_group()
    source = open_start(config)
    task = ChatTask(source, config)
    encoder = ChatTaskEncoder(task.inputs, config.data.seq_length)
    samples = probe_samples(encoder, 8)
    packs = [encoder.pack_selected_samples(samples[start:end]) for start, end in itertools.pairwise([0, 3, 4, 6, 8])]
    groups = init_groups(plan_layout(config, source.architecture, "cpu", everyone.size()), everyone)
    return compare(
        task, groups, [encoder.collate(packs[:2]), encoder.collate(packs[2:])], [encoder.collate([s]) for s in samples]
    )


@pytest.mark.parametrize(
    ("family", "settings", "nproc"),
    [*((family, "", 1) for family in FAMILIES), ("qwen2_5_vl", EVERY_SPLIT, 8), slow("qwen2_vl", EVERY_SPLIT, 8)],
)
def test_packs_match_transformers_on_single_samples(noisy_models, family, settings, nproc):
    model = noisy_models(family, tie_word_embeddings=True)
    config = parse_config([f"model.path={model}", *settings.split()])
    assert_matches(
        run_ranks(Launch("cpu", nproc, False), functools.partial(compare_packs_with_single_samples, config)), model
    )


def test_a_head_that_works_in_many_chunks_and_keeps_only_some_matches(noisy_models, monkeypatch):
    monkeypatch.setattr(head, "MIN_CHUNK_COLUMNS", 25)
    monkeypatch.setattr(head, "KEPT_BYTES", 10_000)
    model = noisy_models("qwen2_5_vl", tie_word_embeddings=True)
    assert_matches(verify(model, "parallel.tensor=2", 2).errors, model)


def test_bf16_follows_fp32_as_on_a_gpu_and_passes_but_is_not_fp32(noisy_models, monkeypatch):
    monkeypatch.setitem(run.PRECISIONS, "cpu", run.PRECISIONS["cuda"])
    verdict = verify(noisy_models("qwen2_5_vl", torch.bfloat16), TP2_SP, 2, layers=1)
    assert verdict.passed and verdict.errors.worst < 1e-5 and verdict.following.errors.worst > 1e-3
    assert not any(".1." in name for name in verdict.errors.gradients)
    assert str(verdict).count("PASS") == 2 and "Attention: torch's SDPA. Linear layers: torch's" in str(verdict)


def test_a_fault_that_only_bf16_has_fails_and_is_not_put_down_to_noise(noisy_models, monkeypatch):
    add = linear.add_product
    monkeypatch.setitem(run.PRECISIONS, "cpu", run.PRECISIONS["cuda"])
    monkeypatch.setattr(linear, "add_product", lambda total, a, b: add(total, a, b * (0.6 + a.element_size() / 10)))
    verdict = verify(noisy_models("qwen2_5_vl", torch.bfloat16), "", 1, layers=1)
    assert verdict.errors.worst < 1e-5 and not verdict.passed and verdict.following.errors.worst > 0.19


def test_verify_fails_and_names_the_tensors_when_a_gradient_is_wrong(noisy_models, monkeypatch):
    def forgetful_norm(config, hidden_size, eps, **_):  # right forward, but never summed over the sequence's ranks
        return torch.nn.RMSNorm(hidden_size, eps=eps)

    monkeypatch.setattr(stack, "build_norm", forgetful_norm)
    verdict = verify(noisy_models("qwen2_5_vl"), TP2_SP, 2)
    assert verdict.errors.loss < 1e-5 and not verdict.passed
    assert "FAIL" in str(verdict) and "norm" in max(verdict.errors.gradients, key=verdict.errors.gradients.get)
