"""From a chat model's states to the locator's predictions, in training and in inference alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_patch.models.common.attention import to_device
from megatron_patch.models.locator.module import Locator, Prediction
from megatron_patch.tasks.search.encoder import Question


def predict(
    locator: Locator,
    questions: Sequence[Question],
    with_heat: list[bool],
    hidden: Tensor,
    features: Tensor,
    feature_rows: Tensor,
) -> list[Prediction]:
    """`hidden` has a row for each token, and `feature_rows` gives a visual token's row of `features`."""
    if not questions:
        return []
    device = hidden.device
    if locator.encoder:
        views = [to_device(question.view, device) for question in questions]
    else:
        rows = [feature_rows[question.image_start + question.view] for question in questions]
        cells = features.index_select(0, to_device(torch.cat([each.flatten() for each in rows]), device))
        parts = cells.split([each.numel() for each in rows])
        views = [part.unflatten(0, each.shape) for part, each in zip(parts, rows, strict=True)]
    states = hidden.index_select(0, to_device(torch.tensor([question.state for question in questions]), device))
    return locator(states, views, with_heat)


def zero_through(locator: Locator, predictions: Sequence[Prediction], hidden: Tensor) -> Tensor:
    """A zero that depends on every head. Overlapped communication starts from hooks on each module and parameter,
    which must fire on every rank alike, whether it has boxes and masks or not."""
    whole = next((each for each in predictions if each.heat is not None), None)
    whole = whole or locator(hidden[:1], [locator.blank_view(hidden)], [True])[0]
    assert whole.heat is not None
    return 0 * (whole.logits.sum() + whole.boxes.sum() + whole.heat.sum())
