"""A row as transformers' processor prepares it, with its labels worked out from the template's own text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image
from transformers.video_utils import VideoMetadata

from megatron_patch.data.media.image import decode_image, open_image
from megatron_patch.data.media.pixels import Member, to_pillow
from megatron_patch.data.media.video import decode_frames
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.prefixes import shared_length
from megatron_patch.data.record import Record, Slot, Turn, VideoEntry, Weight
from megatron_patch.files import scratch_folder
from megatron_patch.inference.calls import tool_calls
from megatron_patch.models.common.labels import IGNORED
from megatron_patch.models.export_files import write_descriptions
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.models.source import ModelSource
from megatron_patch.models.template_options import THINKING
from megatron_patch.tasks.chat.tokenization import with_last_answer_only
from megatron_patch.tasks.chat.tokens import TextTokenizer

_COMPARED = ("input_ids", "pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")


class NotComparable(Exception):
    """transformers has no answer for this. The message says why."""


class Processor:
    def __init__(self, source: ModelSource, inputs: ChatInputs) -> None:
        """Of `inputs` it takes what transformers has no rule for: the text of boxes, and how a document ends."""
        files, family = scratch_folder(), source.location.family
        write_descriptions(source.location.files, files, inputs.training_patches())
        self._inputs, self._patch = inputs, source.architecture.tower.patch
        self._control = [*TextTokenizer(inputs).control_tokens, *inputs.media_marks]
        try:
            if reference := family.own_reference(source.config):
                self._processor = reference.processor(files, inputs)
            else:
                self._processor = transformers.AutoProcessor.from_pretrained(files, trust_remote_code=False)
            self._tokenizer = self._processor.tokenizer
        except (OSError, ValueError, ImportError, AttributeError) as error:
            raise NotComparable(str(error).strip().splitlines()[0]) from None
        if template := self._processor.chat_template:  # as an export has it once tools have trained
            own = template["default"] if isinstance(template, dict) else template
            self._processor.chat_template = inputs.tool_prelude() + own

    def __call__(
        self, record: Record, members: Mapping[str, Member], visuals: list[Visual]
    ) -> tuple[dict[str, torch.Tensor], set[str]]:
        """The model's arguments, and notes on what was not taken as it is."""
        notes: set[str] = set()
        turns = self._written(record, visuals)
        images = [_image(members[image.member], image.bit_depth, notes) for image in record.images]
        planned = [visual for visual in visuals if visual.modality == "video"]
        videos = [self._video(*each, members, notes) for each in zip(record.videos, planned, strict=True)]
        if record.kind == "document":
            text = self._document(turns)
        else:
            turns = self._inputs.arrange(turns)
            turns = with_last_answer_only(turns) if self._inputs.data.last_answer_only else turns
            text = self._render(turns, record.tools)
        expected = self._process(text, images, videos, [visual.modality for visual in visuals])

        if record.kind == "document":
            end = torch.tensor([[self._inputs.end_of_document_id]])
            expected["input_ids"] = torch.cat([expected["input_ids"], end], dim=1)
        if any(isinstance(part, Slot) for turn in turns if turn.is_trained for part in turn.parts):
            notes.add("labels not compared, since media stand in the text that is trained")
        elif any(turn.weight == 0 or Weight(0) in turn.parts for turn in turns):
            notes.add("labels not compared, since only a part of an answer is trained")
        elif record.kind == "document":
            expected["labels"] = expected["input_ids"].clone()
            expected["labels"][0, 0] = IGNORED  # nothing predicts it
        else:
            expected["labels"] = self._labels(turns, record.tools, text, expected["input_ids"])
        return expected, notes

    def _written(self, record: Record, visuals: list[Visual]) -> list[Turn]:
        images = [visual for visual in visuals if visual.modality == "image"]
        turns = [*record.turns, *(Turn("assistant", (answer,)) for answer in record.answers)]
        turns = [replace(turn, parts=self._inputs.grounding.write(turn.parts, images)) for turn in turns]
        texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
        texts += [*record.tools, *(call.name + call.arguments for turn in turns for call in turn.calls)]
        if spelt := next((token for token in self._control for text in texts if token in text), None):
            raise NotComparable(f"its text spells {spelt}, which stays text here but not in transformers")
        return turns

    def _render(self, turns: list[Turn], tools: Sequence[str] = (), prompt: bool = False, **options: Any) -> str:
        options = {**self._inputs.template_options, **options, "tools": list(map(json.loads, tools)) or None}
        messages = list(map(_message, turns))
        try:
            return self._processor.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **options
            )
        except Exception as error:  # a template's expressions can raise any type
            raise NotComparable(f"the chat template raises an error in transformers ({error})") from None

    def _document(self, turns: list[Turn]) -> str:
        """Its text, with what the template writes for each medium."""
        if not self._processor.chat_template:
            raise NotComparable("the model has no chat template")
        text = self._tokenizer.decode(list(self._inputs.start_ids))
        for part in (part for turn in turns for part in turn.parts):
            if isinstance(part, Slot):
                part = self._render([Turn("user", ("[[", part, "]]"))]).partition("[[")[2].partition("]]")[0].strip()
            text += str(part)
        return text

    def _process(self, text: str, images: list[Any], videos: list[Any], order: list[Any]) -> dict[str, torch.Tensor]:
        processor, media = self._processor, dict[str, Any]()
        if images:
            media["images"] = images
        if videos:
            frames, metadata = map(list, zip(*videos, strict=True))
            media |= {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}
        has_bos = bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)
        try:
            result = processor(text=[text], add_special_tokens=not has_bos, return_tensors="pt", **media)
        except (ValueError, RuntimeError) as error:
            raise NotComparable(f"transformers' processor cannot take it: {str(error).splitlines()[0]}") from None
        expected = {name: result[name] for name in _COMPARED if name in result}
        if "pixel_values" in expected and expected["pixel_values"].ndim == 5:  # [1, tiles, 3, side, side]
            if videos:  # a video's frames would replace the images' tiles, and pad the other videos
                expected["pixel_values"] = self._tiles_one_by_one(images, [frames for frames, _ in videos], order)
            seen = expected["pixel_values"].shape[-1] // self._patch * self._patch  # the model drops the rest
            expected["pixel_values"] = expected["pixel_values"][..., :seen, :seen]
        return expected

    def _tiles_one_by_one(self, images: list[Any], videos: list[Any], order: list[str]) -> torch.Tensor:
        waiting = {"image": iter(images), "video": iter(videos)}
        processors = {"image": self._processor.image_processor, "video": self._processor.video_processor}
        results = [processors[kind]([next(waiting[kind])], return_tensors="pt") for kind in order]
        return torch.cat([result["pixel_values"] for result in results], dim=1)

    def _labels(self, turns: list[Turn], tools: Sequence[str], text: str, ids: torch.Tensor) -> torch.Tensor:
        """What follows each generation prompt, up to and with the token that ends a turn."""
        end_id, plain = self._end_of_turn(), self._tokenizer.encode(text, add_special_tokens=False)
        labels = torch.full_like(ids, IGNORED)
        # The processor has expanded the media, so answers are found again by counting back from their end tokens.
        ends = (ids[0] == end_id).nonzero()[:, 0].tolist()
        for number in (number for number, turn in enumerate(turns) if turn.is_trained):
            if number == 0:
                raise NotComparable("it starts with an answer, for which no template has a prompt")
            start = self._answer_start(turns[:number], tools, plain, end_id)
            stop = plain.index(end_id, start) + 1
            end = ends[plain[:stop].count(end_id) - 1] + 1
            answer = slice(end - (stop - start), end)
            labels[0, answer] = ids[0, answer]
        return labels

    def _answer_start(self, before: list[Turn], tools: Sequence[str], whole: list[int], end_id: int) -> int:
        """After the prompt that turns thinking off, if the answer follows that one.

        Only a prompt's last turn is compared, since a later question takes the reasoning out of the others.
        """
        has_switch = THINKING in self._processor.chat_template
        for options in [{THINKING: False}, {THINKING: True}] if has_switch else [{}]:
            prompt = self._tokenizer.encode(self._render(before, tools, True, **options), add_special_tokens=False)
            ours, its = ([0, *(at + 1 for at, each in enumerate(ids) if each == end_id)] for ids in (whole, prompt))
            first, ending = ours[len(its) - 1], prompt[its[-1] :]
            if (shared := shared_length(ending, whole[first:])) == len(ending):
                break
        return first + shared

    def _end_of_turn(self) -> int:
        after = self._render([Turn("user", ("?",)), Turn("assistant", ("[[]]",))]).partition("[[]]")[2]
        added = self._tokenizer.added_tokens_decoder
        return next(token for token in self._tokenizer.encode(after, add_special_tokens=False) if token in added)

    def _video(
        self, video: VideoEntry, ours: Visual, members: Mapping[str, Member], notes: set[str]
    ) -> tuple[np.ndarray, VideoMetadata]:
        """Its frames. The processor chooses those of a whole file; for a clip or a list it has no rule."""
        sampler = self._processor.video_processor
        fps = video.fps or sampler.fps or 1
        metadata = VideoMetadata(video.ticks, fps, video.width, video.height, duration=video.ticks / fps)
        if ours.frame_indices is None:
            metadata.frames_indices = [video.members.index(name) for name in ours.members]
            frames = [np.asarray(_image(members[name], video.bit_depth, notes)) for name in ours.members]
            return np.stack(frames), metadata
        member = members[video.members[0]]
        assert isinstance(member, bytes)
        if video.times:
            notes.add("the processor assumes a steady frame rate, and was given our frames and their times")
            metadata.frames_indices = [round(seconds * fps) for seconds in ours.timestamps]
            return np.stack(list(decode_frames(member, ours.frame_indices))), metadata
        metadata.frames_indices = list(ours.frame_indices)
        try:
            if video.clip is None:
                chosen = sampler.sample_frames(metadata, fps=sampler.fps)
                # Rounding sometimes gives its range one index more, at the very end.
                surplus = len(chosen) == len(ours.frame_indices) + 1 and chosen[-1] >= video.frames - 1
                metadata.frames_indices = chosen.tolist()[: -1 if surplus else None]
        except (ValueError, ZeroDivisionError, TypeError):
            notes.add("the processor cannot sample its video, and was given our frames")
        return np.stack(list(decode_frames(member, metadata.frames_indices))), metadata


def _message(turn: Turn) -> dict[str, Any]:
    content: list[dict[str, Any]] = []
    for part in turn.parts:
        if isinstance(part, Slot):
            content.append({"type": part.modality})
        elif isinstance(part, str) and content and "text" in content[-1]:  # a weight stood between them
            content[-1]["text"] += part
        elif isinstance(part, str) and (part or not turn.calls):
            content.append({"type": "text", "text": part})
    message = {"role": turn.role, "content": content or ([] if turn.calls else [{"type": "text", "text": ""}])}
    optional = {"reasoning_content": turn.reasoning, "tool_calls": tool_calls(turn.calls)}
    return message | {name: value for name, value in optional.items() if value}


def _image(member: Member, bit_depth: int | None, notes: set[str]) -> Image.Image:
    if isinstance(member, torch.Tensor):
        return to_pillow(member)
    with open_image(member) as image:
        if not (bit_depth or image.has_transparency_data or image.mode.startswith("I")):
            return load_image(image)
        notes.add("a transparent or 16-bit image was first converted as in training, which transformers does not do")
        return decode_image(member, bit_depth=bit_depth)
