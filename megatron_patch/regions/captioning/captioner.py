"""A trained region captioner, in transformers' modules."""

import copy
from typing import Any

import numpy as np
import torch
import transformers

from megatron_patch.checkpoint.hub import fetch
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.conversion import huggingface_tensors
from megatron_patch.models.source import ModelSource
from megatron_patch.models.start import open_model
from megatron_patch.regions.captioning.options import Options
from megatron_patch.regions.captioning.regions import Captioner, Describe, Prompt, Seen, Segmenter
from megatron_patch.regions.config import CaptionerConfig, read_tokenizer
from megatron_patch.regions.family import FRONT, LANGUAGE, stored_name
from megatron_patch.regions.front import Front
from megatron_patch.regions.keys import TASKS


class TrainedCaptioner(Captioner):
    """SAM and the mixer run in fp32, so that the masks are SAM's whatever type the language model has."""

    def __init__(self, source: ModelSource, device: torch.device, dtype: torch.dtype) -> None:
        self.config: CaptionerConfig = source.config
        self.tokenizer = read_tokenizer(source.location.files, self.config.text_config)
        self.front = load_front(source).to(device)
        self.language_model = _load_language_model(source, dtype).to(device)
        super().__init__(Segmenter(self.front.sam, self.config.processor))

    @torch.no_grad()
    def describer(self, seen: Seen, options: Options) -> Describe:
        front, generation = self.front, self._generation(options)
        features = seen.features if front.encoder is None else front.run_neck(front.run_backbone(seen.pixels))
        task = TASKS.index(options.task or "caption")

        @torch.no_grad()
        def describe(prompts: list[Prompt], masks: np.ndarray) -> list[list[str]]:
            check_options(self.config, options, points=len(prompts[0]) == 2)
            image_of = torch.zeros(len(prompts), dtype=torch.long, device=features.device)
            prefixes = front.prefixes(features, image_of, seen.scaled(prompts), image_of + task).flatten(0, 1)
            ids = self.language_model.generate(  # all prefixes have one length, so no text depends on its neighbours
                inputs_embeds=prefixes.to(self.language_model.dtype),
                attention_mask=image_of.new_ones(prefixes.shape[:2]),
                generation_config=generation,
            )
            texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            return [texts[start : start + self.config.heads] for start in range(0, len(texts), self.config.heads)]

        return describe

    def _generation(self, options: Options) -> Any:
        end = self.tokenizer.eos_token_id
        most = options.max_new_tokens or self.config.max_caption_tokens + 1
        return transformers.GenerationConfig(
            do_sample=False, num_beams=options.beams, max_new_tokens=most, eos_token_id=end, pad_token_id=end
        )


def open_captioner(path: str) -> ModelSource:
    if is_sam(path):
        raise UserError(f"{path} is a SAM, which writes no text. Add --baseline CAPTIONER, or train a captioner on it.")
    source = as_exported(open_model(path))
    if source.location.family.task != "regions":
        raise UserError(f"{path} is not a region captioner. Use `megatron-patch generate`, or train one from a SAM.")
    return source


def is_sam(path: str) -> bool:
    config = fetch(path, weights=False) / "config.json"
    return config.exists() and read_json(config).get("model_type") == "sam"


def check_options(config: CaptionerConfig, options: Options, *, points: bool) -> None:
    if points and config.design.mixer == "roi_pool":
        raise UserError("This model pools the features inside a box, so it cannot caption a point. Give it boxes.")
    room = config.text_config.max_position_embeddings - config.design.prefix_length
    if (options.max_new_tokens or 0) > room:
        raise UserError(
            f"The language model has room for {room} new tokens, not {options.max_new_tokens}. Ask for fewer."
        )


def load_front(source: ModelSource) -> Front:
    with torch.random.fork_rng(devices=[]):
        front = Front(source.config)
    rules = [rule for rule in source.mapping.rules if rule.key.startswith(FRONT)]
    tensors = dict(huggingface_tensors(source, "float32", rules))
    front.load_state_dict({name: tensors[stored_name(name)] for name in front.state_dict()}, assign=True)
    return front.requires_grad_(False)


def _load_language_model(source: ModelSource, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(source.config.text_config)
    config.tie_word_embeddings = source.config.tie_word_embeddings
    rules = [rule for rule in source.mapping.rules if not rule.key.startswith(FRONT)]
    tensors = huggingface_tensors(source, str(dtype).removeprefix("torch."), rules)
    state = {name.removeprefix(LANGUAGE): tensor for name, tensor in tensors}
    transformers.logging.disable_progress_bar()
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"], f"transformers found no value for {report['missing_keys']}"
    return model
