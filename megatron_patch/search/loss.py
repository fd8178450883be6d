"""The locator's predictions, loss and measures. A term is a sum, which the engine divides by its global count."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, box_iou, generalized_box_iou, generalized_box_iou_loss, sigmoid_focal_loss

from megatron_patch.models.common.attention import to_device
from megatron_patch.search.encoder import Question
from megatron_patch.search.locator.module import Locator, Prediction, resize_heat
from megatron_patch.search.queries import Target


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


ALPHA, GAMMA = 0.25, 2.0
CLASS_COST, L1_COST, GIOU_COST = 2.0, 5.0, 2.0
DICE_SMOOTHING = 1e-3


def term_counts(targets: Sequence[Target]) -> dict[str, int]:
    masks = [target.mask for target in targets if target.mask]
    boxes = [len(target.boxes) for target in targets if target.boxes is not None]
    filled = sum(not mask.empty for mask in masks)
    return {"bce": len(masks), "dice": filled, "focal": len(boxes), "l1": sum(boxes), "giou": sum(boxes)}


def term_sums(predictions: Sequence[Prediction], targets: Sequence[Target], zero: Tensor) -> dict[str, Tensor]:
    """Unweighted. A term with nothing to add up is `zero`."""
    sums = dict.fromkeys(term_counts(()), zero)
    logits, labels, matched, wanted = [], [], [], []
    for prediction, target in zip(predictions, targets, strict=True):
        if target.mask and prediction.heat is not None:
            mask = target.mask.pixels(zero.device).float()
            heat = resize_heat(prediction.heat, mask.shape)
            sums["bce"] = sums["bce"] + F.binary_cross_entropy_with_logits(heat, mask)
            if not target.mask.empty:  # against nothing, Dice stays near 1 whatever is predicted
                sums["dice"] = sums["dice"] + _dice(heat.sigmoid(), mask)
        if target.boxes is not None:
            logits.append(prediction.logits)
            labels.append(torch.zeros_like(prediction.logits))
            if len(target.boxes):
                boxes = to_device(target.boxes, zero.device)
                cells, order = match(prediction, boxes)
                labels[-1][cells] = 1
                matched.append(prediction.boxes[cells])
                wanted.append(boxes[order])
    if logits:
        sums["focal"] = zero + sigmoid_focal_loss(torch.cat(logits), torch.cat(labels), ALPHA, GAMMA, "sum")
    if matched:
        ours, theirs = torch.cat(matched), torch.cat(wanted)
        sums["l1"] = zero + F.l1_loss(ours, theirs, reduction="sum")
        sums["giou"] = zero + generalized_box_iou_loss(corners(ours), corners(theirs), "sum", eps=1e-12)
    return sums


@torch.no_grad()
def match(prediction: Prediction, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The cheapest one-to-one pairing: cells, and the box of each."""
    logits, p = prediction.logits, prediction.logits.sigmoid()
    kind = (1 - ALPHA) * p**GAMMA * F.logsigmoid(-logits) - ALPHA * (1 - p) ** GAMMA * F.logsigmoid(logits)
    distance = (prediction.boxes[:, None] - boxes).abs().sum(dim=2)
    overlap = generalized_box_iou(corners(prediction.boxes), corners(boxes))
    cost = CLASS_COST * kind[:, None] + L1_COST * distance - GIOU_COST * overlap
    # SciPy refuses a NaN. The loss keeps it, and the step is then skipped like any that is not finite.
    cells, order = linear_sum_assignment(cost.nan_to_num(0, 0, 0).cpu().numpy())
    return to_device(torch.from_numpy(cells), boxes.device), to_device(torch.from_numpy(order), boxes.device)


def corners(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "cxcywh", "xyxy")


def _dice(probabilities: Tensor, mask: Tensor) -> Tensor:
    both = (probabilities * mask).sum()
    return 1 - (2 * both + DICE_SMOOTHING) / (probabilities.sum() + mask.sum() + DICE_SMOOTHING)


BOX_ACCURACY = "box_accuracy"
FOUND_IOU = 0.5


def measure(predictions: Sequence[Prediction], targets: Sequence[Target]) -> dict[str, tuple[float, float]]:
    """Numerators and denominators."""
    found, overlaps = [], []
    for prediction, target in zip(predictions, targets, strict=True):
        if target.boxes is not None and len(target.boxes):
            top = prediction.boxes[prediction.logits.argmax()].cpu()
            found.append(bool(box_iou(corners(top[None]), corners(target.boxes)).max() > FOUND_IOU))
        if target.mask and not target.mask.empty and prediction.heat is not None:
            mask = target.mask.pixels(prediction.heat.device)
            lit = resize_heat(prediction.heat, mask.shape) > 0
            overlaps.append((int((lit & mask).sum()), int((lit | mask).sum())))
    return {
        BOX_ACCURACY: (sum(found), len(found)),
        "mask_iou": (sum(both / either for both, either in overlaps), len(overlaps)),
        "mask_total_iou": (sum(both for both, _ in overlaps), sum(either for _, either in overlaps)),
    }
