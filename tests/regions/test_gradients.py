import functools

import pytest
import torch

from megatron_patch.planning.memory import Recomputed
from megatron_patch.planning.sizes import Sizes
from megatron_patch.runtime.launch import Launch, run_ranks
from tests.regions import building
from tests.regions.reference import Reference
from tests.support import gradients
from tests.training.test_memory import build, kept_bytes

TP2, PP2 = "parallel.tensor=2 parallel.sequence=true", "parallel.pipeline=2"
EVERYTHING = "model.unfreeze=[tower,sam,language_model]"
TRAINED = ("mask_decoder.additional_transformer.", "mask_decoder.caption_tokens.", "task_tokens.", "language_project.")
ROUNDING = 5e-8  #: absolute; the largest gradients are 0.1 to 1


@functools.cache
def reference_gradients(folder):
    """In fp64, so that the rounding is all ours."""
    return Reference(folder, torch.float64).gradients(building.rows())


def compare(folder, settings, ranks, batches=None):
    """Returns the names of the tensors that train, and of all."""
    expected_loss, expected = reference_gradients(folder)
    loss, found = gradients(
        f"model.path={folder} data.path={building.shards()} {building.BASE} {settings}".split(), ranks, batches
    )
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    wrong = {}
    for name, gradient in found.items():
        error, size = (gradient - expected[name]).abs().max().item(), expected[name].abs().max().item()
        # A key's bias cannot change a softmax without rotary positions, so its gradient is only rounding.
        vanishes = name.endswith("k_proj.bias") and size < ROUNDING
        if not error <= (ROUNDING if vanishes else 1e-5 * size):  # what the loss does not use must be exactly 0
            wrong[name] = error, size
    assert wrong == {}
    return set(found), set(expected)


@pytest.mark.parametrize(
    ("kind", "settings", "ranks"),
    [
        ("gpt2", "", 1),
        ("gpt2", TP2, 2),  # one image, and one with a single region, leave a rank without work
        ("gpt2", PP2, 2),
        ("gpt2", "data.balance=false", 2),  # 3 regions against 8
        ("llama", f"{TP2} {EVERYTHING} train.recompute=full", 2),
        pytest.param(
            "gpt2",
            f"parallel.tensor=2 {EVERYTHING} train.micro_batch_size=2 parallel.overlap=true",
            4,
            marks=pytest.mark.slow,
        ),
        pytest.param("gpt2", f"{TP2} regions.cached_images=1 parallel.overlap=true", 4, marks=pytest.mark.slow),
        *(pytest.param(kind, TP2, 2, marks=pytest.mark.slow) for kind in ("qwen2", "qwen3", "phi3")),
        pytest.param("llama", f"{TP2} {PP2} train.micro_batch_size=2", 4, marks=pytest.mark.slow),
        pytest.param(
            "llama", f"{PP2} parallel.virtual_pipeline=2 parallel.stage_layers=[1,0,0,1]", 4, marks=pytest.mark.slow
        ),
    ],
)
def test_the_loss_and_every_gradient_equal_the_plain_reference(kind, settings, ranks):
    trained, names = compare(building.captioner(kind), settings, ranks)
    if EVERYTHING in settings:
        assert names - trained == {"shared_image_embedding.positional_embedding"}
    else:
        assert trained == {name for name in names if name.startswith(TRAINED)}


@pytest.mark.parametrize(("layout", "ranks"), [("", 2), pytest.param(TP2, 4, marks=pytest.mark.slow)])
def test_a_data_parallel_rank_without_any_region(layout, ranks):
    def all_on_the_first(task):
        batches = task.loader(str(building.shards()), 0, 1).next_step().batches
        return [*batches, *[None] * len(batches)]

    settings = f"{layout} {EVERYTHING} train.micro_batch_size=2 train.recompute=full parallel.overlap=true"
    compare(building.captioner(), settings, ranks, all_on_the_first)


@pytest.mark.parametrize(
    "variant",
    ["other_encoder", *(pytest.param(name, marks=pytest.mark.slow) for name in list(building.VARIANTS)[1:-1])],
)
def test_the_variants_gradients_under_tensor_parallelism(variant):
    trained, names = compare(building.captioner("gpt2", variant), TP2, 2)
    assert trained == {name for name in names if name.startswith((*TRAINED, "neck."))}


def test_auto_recomputes_the_mixer_only_when_memory_demands_it():
    def measure():
        engine = build(building.captioner("gpt2"), "regions.per_image=16 regions.max_tokens=3")
        dearest, kept = engine.task.dearest_micro_batch(), []
        needed = engine.memory.peak(Sizes.of(dearest), Recomputed(0, 0), 1).tensors
        for engine.memory.total in (None, needed):
            kept.append(kept_bytes(engine, dearest, modules=[engine.stages[0].tower]))
        return kept

    plain, tight = run_ranks(Launch("cpu", 1, False), measure)
    assert tight < plain / 4
