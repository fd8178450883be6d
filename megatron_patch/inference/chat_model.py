"""A chat model in transformers, fed by the encoder that training uses."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig, LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from megatron_patch.config.data import READING_KEYS, DataConfig
from megatron_patch.config.keys import declared
from megatron_patch.config.parse import declared_name, parse_config
from megatron_patch.data.media.pixels import Member, from_pillow
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.inference.calls import ToolCall, split_calls
from megatron_patch.inference.decoding import Decoding
from megatron_patch.inference.pictures import not_thin
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.conversion import load_pretrained
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.models.locate import context_length
from megatron_patch.models.source import ModelSource
from megatron_patch.models.start import open_model, with_template
from megatron_patch.registry import FAMILIES
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import Batch, EncodedSample, TokenizedSample


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str | None  #: what stood in a <think> block before it
    tokens: int  #: with the end token
    finished: bool  #: False if it was cut at the limit
    calls: Sequence[ToolCall] = ()

    def calling(self, tools: Sequence[str] | None) -> "Answer":
        """With its calls taken out of its text. `tools` are its record's, or None where no call is looked for."""
        if tools is None:
            return self
        text, calls = split_calls(self.text, tools)
        return replace(self, text=text, calls=tuple(calls))


class ChatModel:
    def __init__(self, source: ModelSource, dtype: torch.dtype, device: torch.device, data: DataConfig) -> None:
        """Media shrink to fit `data.seq_length`, as in training. A prompt that cannot may fill the model's context."""
        self.source, self.dtype, self.device = source, dtype, device
        context = context_length(source.location)
        self.data = data
        self.inputs: ChatInputs = source.location.family.inputs(source.location.files, self.data)
        self.encoder = ChatTaskEncoder(self.inputs, self.data.seq_length, augment=False)
        self._roomy_encoder = cache(lambda: ChatTaskEncoder(self.inputs, max(context, self.data.seq_length), False))

    @cached_property
    def model(self) -> Any:
        """Loaded on first use, so that faults of the input show first. Of its defaults, only the stop tokens stay."""
        model = load_pretrained(self.source, self.dtype, self.device).eval()
        own = model.generation_config.eos_token_id
        stops = [*self.encoder.stop_ids, *([own] if isinstance(own, int) else own or [])]
        model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=self.inputs.end_of_document_id)
        return model

    def prompt(self, key: str, record: Record, members: Mapping[str, Member]) -> EncodedSample:
        """All that comes before the record's last answer. Raises Skip or MediaError."""
        return self.encoder.add_pixels(self._fitted(lambda encoder: encoder.prompt(key, record)), members)

    @torch.inference_mode()
    def generate(self, prompts: Sequence[EncodedSample], decoding: Decoding) -> list[Answer]:
        arguments = self.arguments(prompts)
        written = self.model.generate(
            **arguments,
            max_new_tokens=decoding.max_new_tokens,
            repetition_penalty=float(decoding.repetition_penalty),
            logits_processor=samplers(decoding, [prompt.__key__ for prompt in prompts], self.device),
        )
        return list(map(self._answer, prompts, written[:, arguments["input_ids"].shape[1] :].tolist()))

    def arguments(self, samples: Sequence[EncodedSample]) -> dict[str, Any]:
        """For the transformers model: on its device, padded on the left, and without labels."""
        arguments = self.on_device(self.encoder.batch(list(samples)))
        for row, sample in enumerate(samples):
            # The padding is masked, but a repetition penalty counts it. So it is a token that the row has anyway.
            arguments["input_ids"][row, len(sample.text) :] = int(sample.text[-1])
            for name in arguments.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
                arguments[name][row] = arguments[name][row].roll(-len(sample.text))
        return arguments

    def on_device(self, batch: Batch) -> dict[str, Any]:
        return {
            name: value.to(self.device, self.dtype if name.startswith("pixel_values") else None)
            for name, value in batch.to_transformers().items()
            if name != "labels"
        }

    def ask(self, images: Sequence[Image.Image], *parts: str | Slot, max_new_tokens: int = 100) -> str:
        """Greedily, about upright RGB images. Those that have no Slot among the `parts` come first."""
        record, members = question_about(images, parts)
        prompt = self.encoder.add_pixels(self._asked(lambda encoder: encoder.prompt("", record)), members)
        return self.generate([prompt], Decoding(max_new_tokens))[0].text

    @torch.inference_mode()
    def losses(self, images: Sequence[Image.Image], parts: Sequence[str | Slot], answers: Sequence[str]) -> list[float]:
        """For each answer, the mean loss of its tokens and its end token, as in training.

        A longer answer may make the images shrink further. All are then given those, or they could not be compared.
        """
        question, members = question_about(images, parts)

        def tokenized(answer: str) -> TokenizedSample:
            record = replace(question, turns=(*question.turns, Turn("assistant", (answer,))))
            return self._asked(lambda encoder: encoder.tokenize("", record, random.Random(0))[0])

        def loss(piece: TokenizedSample) -> float:
            sample = self.encoder.add_pixels(piece, members)
            target = torch.from_numpy(sample.target[piece.labelled.argmax() - 1 :]).to(self.device)
            logits = self.model(**self.arguments([sample]), logits_to_keep=len(target), use_cache=False).logits
            return cross_entropy(logits[0].float(), target).item()

        pieces = list(map(tokenized, answers))
        smallest = min(pieces, key=self._end_of_images)
        return [loss(self._with_images_of(smallest, piece)) for piece in pieces]

    def _end_of_images(self, piece: TokenizedSample) -> int:
        return int(np.flatnonzero(piece.ids == self.inputs.placeholder_ids["image"]).max(initial=-1)) + 1

    def _with_images_of(self, other: TokenizedSample, piece: TokenizedSample) -> TokenizedSample:
        """Both have the same question."""
        head, tail = slice(self._end_of_images(other)), slice(self._end_of_images(piece), None)
        ids, labelled = np.r_[other.ids[head], piece.ids[tail]], np.r_[other.labelled[head], piece.labelled[tail]]
        return replace(other, ids=ids, labelled=labelled)

    def _fitted(self, encode: Callable[[ChatTaskEncoder], TokenizedSample]) -> TokenizedSample:
        try:
            return encode(self.encoder)
        except Skip as skip:
            if skip.reason != "too_long":
                raise
        return encode(self._roomy_encoder())

    def _asked(self, encode: Callable[[ChatTaskEncoder], TokenizedSample]) -> TokenizedSample:
        try:
            return self._fitted(encode)
        except Skip as skip:
            raise UserError(f"The model cannot take this question: {skip}.") from None

    def _answer(self, prompt: EncodedSample, ids: list[int]) -> Answer:
        stops = self.model.generation_config.eos_token_id
        end = next((place for place, token in enumerate(ids) if token in stops), len(ids))
        decode = lambda ids: self.inputs.tokenizer.decode(ids, clean_up_tokenization_spaces=False)  # noqa: E731
        text, reasoning, asked = decode(ids[:end]), None, decode(prompt.text[-32:].tolist())
        if (header := self.encoder.generation_prompt).endswith(":") and asked.endswith(header):
            text = text.removeprefix(" ")  # the template's, which the model writes
        if asked.rstrip().endswith("<think>") or text.lstrip().startswith("<think>"):
            thought, _, text = text.partition("</think>")
            text, reasoning = text.lstrip("\n"), thought.strip().removeprefix("<think>").lstrip()
        return Answer(text, reasoning, min(end + 1, len(ids)), end < len(ids))


def open_chat_model(
    path: str, dtype: torch.dtype, device: torch.device, *, base: str | None = None, settings: Sequence[str] = ()
) -> ChatModel:
    """From an export, hub id, checkpoint, run folder or PEFT adapter. `settings` are key=value pairs."""
    check_settings(settings)
    source = with_template(as_exported(open_model(path, base)), parse_config(settings).model.chat_template)
    return ChatModel(source, dtype, device, data_settings(source, settings))


def question_about(images: Sequence[Image.Image], parts: Sequence[str | Slot]) -> tuple[Record, dict[str, Member]]:
    named = {f"image{number}": not_thin(picture.convert("RGB")) for number, picture in enumerate(images)}
    unplaced = len(named) - sum(isinstance(part, Slot) for part in parts)
    turn = Turn("user", (*[Slot("image")] * unplaced, *parts))
    entries = tuple(ImageEntry(name, *picture.size) for name, picture in named.items())
    members: dict[str, Member] = {name: from_pillow(picture) for name, picture in named.items()}
    return Record("1", "the question", 1, "chat", (turn,), entries), members


#: These decide how media and turns are shown. The others are about training.
_SHARED_KEYS = (
    "seq_length",
    "max_pixels",
    "min_pixels",
    "video_max_pixels",
    "video_max_frames",
    "video_fps",
    "decode",
    "swap_red_blue",
    "bit_depth",
    "max_tiles",
    "template_options",
    "keep_whitespace",
    *READING_KEYS,
)


def showing_keys() -> list[str]:
    """The `data.*` keys that apply outside training, without the prefix."""
    added = [key for entry in FAMILIES.values() for group in entry.keys for key in declared(group).values()]
    of_families = [key.field for key in added if key.group.section == "data" and "random" not in key.traits]
    return list(dict.fromkeys([*_SHARED_KEYS, *of_families]))


def check_settings(settings: Sequence[str]) -> None:
    names = showing_keys()
    for setting in settings:
        key, equals, _ = setting.partition("=")
        if not equals:
            raise UserError(f"Expected key=value, such as data.max_pixels=200704, but got {setting!r}.")
        parse_config([setting])
        if declared_name(key.strip().lower()) not in ("model.chat_template", *(f"data.{name}" for name in names)):
            raise UserError(
                f"{key} is for training. The keys that apply here are data.{{{', '.join(names)}}} "
                "and model.chat_template."
            )


def data_settings(source: ModelSource, settings: Sequence[str] = ()) -> DataConfig:
    """A model is shown what its own files ask for, as under a server, wherever it lies."""
    return parse_config([f"data.seq_length={context_length(source.location)}", *settings]).data


def check_answer_length(model: ChatModel, max_new_tokens: int) -> None:
    """A model that misses its end token would otherwise write until the memory is full."""
    most = max(context_length(model.source.location), model.data.seq_length, Decoding.max_new_tokens)
    if max_new_tokens > most:
        raise UserError(f"--max-new-tokens {max_new_tokens} exceeds the model's context. Ask for at most {most}.")


class _Temperature:
    """In fp64 and from the best token down, so that no temperature overflows, or rounds unequal scores together."""

    def __init__(self, temperature: float) -> None:
        self._temperature = min(max(temperature, 1e-100), 1e100)  # beyond these, no chance changes any more

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return (scores.double() - scores.amax(-1, keepdim=True)) / self._temperature


class _Draw:
    """Leaves each row only its drawn token, which greedy decoding then takes."""

    def __init__(self, seeds: Sequence[str], device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(random.Random(seed).getrandbits(63)) for seed in seeds]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.float()
        rows = zip(scores.softmax(-1), self._generators, strict=True)
        drawn = torch.stack([torch.multinomial(chances, 1, generator=generator) for chances, generator in rows])
        return torch.full_like(scores, -torch.inf).scatter(1, drawn, 0.0)


def samplers(decoding: Decoding, keys: Sequence[str], device: torch.device) -> LogitsProcessorList:
    """A row's answer depends on its key and the seed, and not on the other rows of its batch."""
    if not decoding.temperature:
        return LogitsProcessorList()
    steps: list[Any] = [_Temperature(decoding.temperature)]
    if decoding.top_k:
        steps.append(TopKLogitsWarper(decoding.top_k))
    if decoding.top_p < 1:
        steps.append(TopPLogitsWarper(decoding.top_p))
    return LogitsProcessorList([*steps, _Draw([f"{decoding.seed} {key}" for key in keys], device)])
