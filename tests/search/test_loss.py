import numpy as np
import pytest
import torch

from megatron_patch.search.locator.module import Prediction
from megatron_patch.search.loss import measure, term_counts, term_sums
from megatron_patch.search.queries import PackedMask, Target
from tests.search.searching import assert_near, mean_terms

ZERO = torch.zeros(())


@pytest.mark.parametrize("seed", range(5))
def test_each_term_and_its_gradient_match_the_formula(seed):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.rand(shape, generator=generator)

    def mask(share, *size):
        return PackedMask.of((draw(*size) < share).numpy())

    targets = [
        Target(0.1 + 0.5 * draw(3, 4), mask(0.3, 9, 21)),
        Target(0.1 + 0.5 * draw(1, 4), None),
        Target(draw(0, 4), mask(0, 7, 5)),  # absent
        Target(None, mask(0.6, 30, 11)),  # a crowd
        Target(0.1 + 0.5 * draw(2, 4), mask(0.4, 5, 5)),
    ]
    leaves = [each.requires_grad_() for each in (8 * draw(5, 6) - 4, 0.1 + 0.5 * draw(5, 6, 4), 6 * draw(5, 8, 12) - 3)]
    predictions = [Prediction(*each) for each in zip(*leaves, strict=True)]
    sums, counts = term_sums(predictions, targets, ZERO), term_counts(targets)
    assert counts == {"bce": 4, "dice": 3, "focal": 4, "l1": 6, "giou": 6}
    for name, expected in mean_terms(predictions, targets).items():
        actual = sums[name] / counts[name]
        assert actual.item() == pytest.approx(expected.item(), rel=1e-5), name
        ours, theirs = (
            torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
            for value in (actual, expected)
        )
        for pair in zip(ours, theirs, strict=True):
            assert_near(*pair, name)


def test_more_boxes_than_cells_and_a_diverged_model_do_not_crash():
    target = Target(torch.tensor([[0.2, 0.2, 0.1, 0.1], [0.5, 0.5, 0.3, 0.3], [0.9, 0.9, 0.1, 0.1]]), None)
    one_cell = Prediction(torch.zeros(1), torch.tensor([[0.5, 0.5, 0.3, 0.4]]), None)
    assert term_sums([one_cell], [target], ZERO)["l1"].item() == pytest.approx(0.1)
    diverged = Prediction(torch.full((4,), torch.nan), torch.full((4, 4), torch.nan), None)
    assert term_sums([diverged], [target], ZERO)["focal"].isnan()


def test_measures_count_the_top_box_and_the_lit_pixels():
    boxes = torch.tensor([[0.25, 0.5, 0.5, 1.0], [0.75, 0.5, 0.5, 1.0]])
    left = np.arange(4)[None].repeat(2, axis=0) < 2
    heat = torch.tensor([[1.0, 1.0, 1.0, -1.0]] * 2)
    predictions = [Prediction(torch.tensor(logits), boxes, heat) for logits in ([2.0, 1.0], [1.0, 2.0], [1.0, 2.0])]
    targets = [
        Target(torch.tensor([[0.9, 0.9, 0.1, 0.1], [0.2, 0.5, 0.4, 1.0]]), PackedMask.of(left)),
        Target(boxes[:1], PackedMask.of(~left)),
        Target(boxes[:0], PackedMask.of(left & ~left)),
    ]
    assert measure(predictions, targets) == {
        "box_accuracy": (1, 2),
        "mask_iou": (pytest.approx(4 / 6 + 2 / 8), 2),
        "mask_total_iou": (4 + 2, 6 + 8),
    }
