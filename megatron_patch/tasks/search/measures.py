"""What validation reports. Questions about something that is not there take no part."""

from collections.abc import Sequence

from torchvision.ops import box_iou

from megatron_patch.models.locator.heat import resize_heat
from megatron_patch.models.locator.module import Prediction
from megatron_patch.tasks.search.loss import corners
from megatron_patch.tasks.search.targets import Target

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
