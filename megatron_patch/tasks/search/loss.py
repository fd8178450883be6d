"""The locator's loss. Each term is a sum, which the engine divides by that term's count over the global batch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, generalized_box_iou_loss, sigmoid_focal_loss

from megatron_patch.models.common.attention import to_device
from megatron_patch.models.locator.heat import resize_heat
from megatron_patch.models.locator.module import Prediction
from megatron_patch.tasks.search.targets import Target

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
