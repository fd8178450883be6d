import functools

import pytest

from tests.support import gradients
from tests.tasks.regions import building
from tests.tasks.regions.reference import Reference

TP2, PP2 = "parallel.tensor=2 parallel.sequence=true", "parallel.pipeline=2"
EVERYTHING = "model.unfreeze=[tower,sam,language_model]"
TRAINED = ("mask_decoder.additional_transformer.", "mask_decoder.caption_tokens.", "task_tokens.", "language_project.")


@functools.cache
def reference_gradients(folder):
    return Reference(folder).gradients(building.rows())


def compare(folder, settings, ranks):
    """Returns the names of the tensors that train, and of all."""
    expected_loss, expected = reference_gradients(folder)
    loss, found = gradients(
        f"model.path={folder} data.path={building.shards()} {building.BASE} {settings}".split(), ranks
    )
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    # A key's bias has no gradient in theory, so its error is judged against the others' size.
    floor = 1e-2 * max(expected[name].abs().max() for name in found)
    errors = {n: (g - expected[n]).abs().max() / expected[n].abs().max().clamp(min=floor) for n, g in found.items()}
    assert {name: float(error) for name, error in errors.items() if not error <= 1e-5} == {}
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


@pytest.mark.parametrize(
    "variant",
    ["other_encoder", *(pytest.param(name, marks=pytest.mark.slow) for name in list(building.VARIANTS)[1:-1])],
)
def test_the_variants_gradients_under_tensor_parallelism(variant):
    trained, names = compare(building.captioner("gpt2", variant), TP2, 2)
    assert trained == {name for name in names if name.startswith((*TRAINED, "neck."))}
