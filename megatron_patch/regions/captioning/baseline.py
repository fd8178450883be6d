"""The baseline: each mask's crop goes to an image captioner."""

import inspect
import itertools
import string
from collections import defaultdict
from collections.abc import Sequence
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError

from megatron_patch.checkpoint.hub import fetch, is_hub_id, split_revision
from megatron_patch.errors import UserError
from megatron_patch.inference.pictures import not_thin
from megatron_patch.regions.captioning.captioner import is_sam, load_front, open_captioner
from megatron_patch.regions.captioning.options import Options
from megatron_patch.regions.captioning.regions import Captioner, Describe, Prompt, Seen, Segmenter
from megatron_patch.regions.config import read_processor, require_words

CROPS_PER_CALL = 64
NEW_TOKENS = 20
DESCRIBE = "Describe this image in a few words."  # for a chat model; any other captions unasked
FIRST_QUESTION = "What is this?"
SECOND_QUESTION = "Describe the {answer} in the image."
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_USUAL_CONTEXT = 2048  # for a model that states none
_LEAST_SIDE = 4  # processors mistake a shorter side for the colours


class Baseline:
    def __init__(self, path: str, device: torch.device | str, two_pass: bool = False) -> None:
        """`path` is the folder or hub id of an image-text-to-text model, with or without a chat template."""
        self._two_pass = two_pass
        files = fetch(path, weights=False)  # or transformers would look for a mistyped folder on the hub
        path, commit = (split_revision(path)[0], files.name) if is_hub_id(path) else (path, None)
        transformers.logging.disable_progress_bar()
        safely = {"trust_remote_code": False, "revision": commit}
        try:
            config = transformers.AutoConfig.from_pretrained(path, **safely)
            if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                raise UserError(f"{path} is a {config.model_type} model, which does not write text about images.")
            model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
            if "input_ids" in inspect.signature(model_class.forward).parameters:
                self._processor = transformers.AutoProcessor.from_pretrained(path, **safely)
                self._tokenizer = self._processor.tokenizer
            elif two_pass:
                raise UserError(f"{path} takes no question, so it cannot make two passes. Use one, or a chat model.")
            else:
                self._processor = transformers.AutoImageProcessor.from_pretrained(path, **safely)
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(path, **safely)
            require_words(self._tokenizer, path)
            dtype = torch.float32 if torch.device(device).type == "cpu" else _half_type(config)
            self._model = model_class.from_pretrained(path, dtype=dtype, revision=commit).to(device)
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            raise UserError(f"Cannot load the captioner {path}: {str(error).strip().splitlines()[0]}") from None
        self._context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", _USUAL_CONTEXT)
        self._chats = bool(getattr(self._processor, "chat_template", None))

    def describe(
        self, image: Image.Image, masks: np.ndarray, beams: int = 1, max_new_tokens: int = NEW_TOKENS
    ) -> list[str]:
        """One text for each of the masks, which are bool [n, height, width]."""
        decoding = {"num_beams": beams, "max_new_tokens": max_new_tokens, "do_sample": False}
        boxes = [tight_box(mask) for mask in masks]
        questions = [DESCRIBE if self._chats else ""] * len(boxes)
        if self._two_pass:
            alone = [on_white(image, mask, box) for mask, box in zip(masks, boxes, strict=True)]
            answers = self._answer(alone, [FIRST_QUESTION] * len(boxes), decoding)
            names = (" ".join(answer.translate(_NO_PUNCTUATION).split()) for answer in answers)
            questions = [SECOND_QUESTION.format(answer=name or "region") for name in names]
        return self._answer([image.crop(box) for box in boxes], questions, decoding)

    def _answer(self, crops: Sequence[Image.Image], questions: Sequence[str], decoding: dict[str, Any]) -> list[str]:
        # Only crops with the same question share a call: models such as BLIP cannot go on from padded text.
        places = defaultdict(list)
        for place, question in enumerate(questions):
            places[question].append(place)
        texts: dict[int, str] = {}
        for question, group in places.items():
            for batch in itertools.batched(group, CROPS_PER_CALL):
                answers = self._generate([not_thin(crops[place], _LEAST_SIDE) for place in batch], question, decoding)
                texts.update(zip(batch, answers, strict=True))
        return [texts[place] for place in range(len(crops))]

    @torch.inference_mode()
    def _generate(self, crops: list[Image.Image], question: str, decoding: dict[str, Any]) -> list[str]:
        if self._chats:
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
            text = self._processor.apply_chat_template([turn], add_generation_prompt=True)
            started = bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)
            words = {"text": [text] * len(crops), "padding": True, "padding_side": "left"}
            inputs = self._processor(
                images=[[crop] for crop in crops], add_special_tokens=not started, return_tensors="pt", **words
            )
        else:
            words = {"text": [question] * len(crops)} if question else {}
            inputs = self._processor(images=crops, return_tensors="pt", **words)
        inputs = inputs.to(self._model.device, self._model.dtype)
        room = max(self._context - (inputs["input_ids"].shape[1] if "input_ids" in inputs else 1), NEW_TOKENS)
        if (wanted := decoding["max_new_tokens"]) > room:
            raise UserError(f"The captioner has room for {room} new tokens, not {wanted}. Ask for fewer.")
        given = self._decode(inputs["input_ids"]) if "input_ids" in inputs else [""] * len(crops)
        # Some models repeat what they were given, with other special tokens, and some do not.
        written = self._decode(self._model.generate(**inputs, **decoding))
        return [text.removeprefix(prompt).strip() for text, prompt in zip(written, given, strict=True)]

    def _decode(self, ids: torch.Tensor) -> list[str]:
        return self._tokenizer.batch_decode(ids, skip_special_tokens=True)


def tight_box(mask: np.ndarray) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, with sides of at least 2 pixels. An empty mask gives the top left corner."""
    (left, right), (top, bottom) = (_extent(mask.any(axis)) for axis in (0, 1))
    return left, top, right, bottom


def on_white(image: Image.Image, mask: np.ndarray, box: tuple[int, int, int, int]) -> Image.Image:
    crop = image.crop(box)
    return Image.composite(crop, Image.new("RGB", crop.size, "white"), Image.fromarray(mask).crop(box))


def _extent(filled: np.ndarray) -> tuple[int, int]:
    places = np.flatnonzero(filled).tolist() or [0]
    end = min(max(places[-1] + 1, places[0] + 2), len(filled))
    return max(min(places[0], end - 2), 0), end


def _half_type(config: Any) -> torch.dtype:
    return torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float16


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
