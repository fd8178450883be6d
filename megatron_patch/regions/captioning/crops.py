"""The training-free baseline on SAM's masks: one candidate for each."""

from pickle import UnpicklingError

import numpy as np
import torch
import transformers
from safetensors import SafetensorError

from megatron_patch.checkpoint.huggingface import fetch
from megatron_patch.errors import UserError
from megatron_patch.regions.captioning.baseline import Baseline
from megatron_patch.regions.captioning.captioner import is_sam, load_front, open_captioner
from megatron_patch.regions.captioning.options import Options
from megatron_patch.regions.captioning.regions import Captioner, Describe
from megatron_patch.regions.captioning.segmenter import Prompt, Seen, Segmenter
from megatron_patch.regions.config import read_processor


class CropCaptioner(Captioner):
    def __init__(self, segmenter: Segmenter, baseline: Baseline) -> None:
        super().__init__(segmenter)
        self._baseline = baseline

    def describer(self, seen: Seen, options: Options) -> Describe:
        length = {"max_new_tokens": options.max_new_tokens} if options.max_new_tokens else {}

        def describe(prompts: list[Prompt], masks: np.ndarray) -> list[list[str]]:
            texts = self._baseline.describe(seen.image, np.concatenate(masks), beams=options.beams, **length)
            return [texts[start : start + masks.shape[1]] for start in range(0, len(texts), masks.shape[1])]

        return describe


def load_segmenter(path: str, device: torch.device) -> Segmenter:
    """A SAM, or the one inside a region captioner."""
    if not is_sam(path):
        source = open_captioner(path)
        return Segmenter(load_front(source).sam.to(device), source.config.processor)
    files = fetch(path, weights=True)
    transformers.logging.disable_progress_bar()
    try:
        sam, report = transformers.SamModel.from_pretrained(files, dtype=torch.float32, output_loading_info=True)
    except (OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise UserError(f"Cannot load the SAM {path}: {error}") from None
    if report["missing_keys"]:
        raise UserError(f"{path} lacks tensors such as {min(report['missing_keys'])}. Download it again.")
    return Segmenter(sam.to(device), read_processor(files, sam.config))
