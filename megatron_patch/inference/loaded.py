"""A model that answers calls from Python."""

import io
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from megatron_patch.config.keys import Limit, checked
from megatron_patch.data.media.image import upright_rgb
from megatron_patch.data.sources.reading import Reading
from megatron_patch.errors import UserError
from megatron_patch.inference.chat_model import ChatModel, check_answer_length
from megatron_patch.inference.decoding import Asking, Decoding, Wording
from megatron_patch.inference.generation import answer_batch, load_weights
from megatron_patch.inference.questions import typed_row

type Medium = str | os.PathLike[str] | bytes | Image.Image
type Row = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_OWN_MEDIA = 'Give each row of a batch its own, as in [{"prompt": "What is it?", "images": ["a.png"]}, ...].'


class LoadedModel:
    def __init__(self, model: ChatModel) -> None:
        self._model = model
        load_weights(model)

    def generate(
        self,
        prompt: Row | Sequence[Row] | None = None,
        images: Medium | Sequence[Medium] = (),
        videos: Medium | Sequence[Medium | Sequence[Medium]] = (),
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        batch_size: int = 8,
        details: bool = False,
        **decoding: Any,
    ) -> Any:
        """The answer's text, or for a list of prompts a list of them. With `details`, lines as `generate` writes them.

        A prompt is a text, a list of messages, or a row as in an annotation file. An image is a path, bytes or
        Pillow's; a video is a path, bytes or a list of frames. `decoding` takes the command's options, such as
        `max_new_tokens`.

        With `tools`, or for a row that has some, the answer is an assistant's message with `content` and `tool_calls`.
        """
        if (asked := messages if prompt is None else prompt) is None or (prompt is not None and messages is not None):
            raise UserError("Give either a prompt or messages.")
        media = {name: own for name, given in (("images", images), ("videos", videos)) if (own := _as_list(given))}
        is_batch = isinstance(asked, list | tuple) and not _is_conversation(asked)
        if is_batch and media:
            raise UserError(f"It is not clear which prompt the {next(iter(media))} are for. {_OWN_MEDIA}")
        shared = media | ({"tools": tools} if tools else {})
        contents = [_plain(_as_row(each) | shared) for each in (asked if is_batch else [asked])]
        size = checked(Limit, batch_size, f"batch_size={batch_size}")
        asking = Asking(Decoding.of(decoding), Wording(system=system), size)
        check_answer_length(self._model, asking.decoding.max_new_tokens)
        reading = Reading(bit_depth=self._model.data.bit_depth)
        rows = (typed_row(content, reading, number) for number, content in enumerate(contents, 1))
        lines = []
        while batch := list(itertools.islice(rows, min(size, len(contents)))):
            for line in (row.line for row in answer_batch(self._model, asking, batch)):
                if "error" in line:
                    which = f"prompt {line['row']}" if is_batch else "this"
                    raise UserError(f"Cannot ask {which}: {line['detail'].rstrip('.')}.")
                lines.append(line if details else _answer_in(line))
        return lines if is_batch else lines[0]


def _answer_in(line: dict[str, Any]) -> str | dict[str, Any]:
    if "tool_calls" not in line:
        return line["answer"]
    reasoning = {"reasoning_content": line["reasoning"]} if line.get("reasoning") else {}
    return {"role": "assistant", **reasoning, "content": line["answer"], "tool_calls": line["tool_calls"]}


def _is_conversation(asked: Sequence[Any]) -> bool:
    return bool(asked) and all(isinstance(each, Mapping) and "role" in each for each in asked)


def _as_row(asked: Any) -> dict[str, Any]:
    if isinstance(asked, str):
        return {"messages": [{"role": "user", "content": asked}]}
    if isinstance(asked, Mapping):
        return dict(asked)
    if isinstance(asked, list | tuple) and _is_conversation(asked):
        return {"messages": asked}
    raise UserError(f"A prompt is a text, a list of messages or a dict, and not {type(asked).__name__}.")


def _as_list(media: Any) -> list[Any]:
    return [] if media is None else list(media) if isinstance(media, list | tuple) else [media]


def _plain(value: Any) -> Any:
    """As a file would hold it."""
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Image.Image):
        kept = value if value.mode == "I;16" else upright_rgb(value)  # its depth is judged as a file's would be
        kept.save(encoded := io.BytesIO(), "PNG", compress_level=0)
        return encoded.getvalue()
    if not isinstance(value, str | bytes | int | float | os.PathLike | None):
        raise UserError(f"A prompt cannot hold a {type(value).__name__}. Give media as paths, bytes or Pillow images.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value
