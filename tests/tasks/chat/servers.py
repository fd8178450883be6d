"""Released templates on a tiny tokenizer, and conversations as a server's client sends them."""

import itertools
import json
import random
import shutil
from dataclasses import replace
from functools import cache

from megatron_patch.checkpoint.descriptions import read_templates, replace_template
from megatron_patch.config.parse import parse_config
from megatron_patch.data.record import Call, ImageEntry, Record, Slot, Turn
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from tests.data.samples import tiny_folder, tiny_inputs

QWEN2_5, QWEN3 = "Qwen2.5-VL-7B-Instruct", "Qwen3-VL-4B-Instruct"
THINKING_OFF, THINKING_ON, QWEN3_6 = "Qwen3.5-0.8B", "Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B"  # by default
END = "<|im_end|>"


@cache
def released(fixtures, name):
    return read_templates(fixtures / "models" / name)["default"]


@cache
def with_template(template, *keys):
    inputs = tiny_inputs()
    inputs.tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    inputs.chat_template = template
    inputs.follow(parse_config([f"data.{key}" for key in keys]).data)
    return inputs, ChatTaskEncoder(inputs, 2**16)


def model_with(template, folder, model=None):
    replace_template(shutil.copytree(model or tiny_folder(), folder), template)
    return folder


def user(*parts):
    return Turn("user", parts)


def answer(*parts, **fields):
    return Turn("assistant", parts, **fields)


def result(*parts):
    return Turn("tool", parts)


def call(name, /, **arguments):
    return Call(name, json.dumps(arguments, ensure_ascii=False))


def tool(name, description="Does it.", **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def record_of(turns, tools=()):
    images = [ImageEntry("image0", 56, 56) for turn in turns for part in turn.parts if isinstance(part, Slot)]
    record = Record("id", "test.json", 1, "chat", tuple(turns), tuple(images))
    return replace(record, tools=tuple(json.dumps(each, ensure_ascii=False) for each in tools))


def piece_of(encoder, turns, tools=()):
    (piece,) = encoder.tokenize("key", record_of(turns, tools), random.Random(0))
    return piece


def trained(inputs, piece):
    return inputs.tokenizer.decode(piece.ids[piece.labelled]).replace(END, "$")


def messages_of(turns):
    """Content is one text, unless it has images."""
    messages = []
    for turn in turns:
        parts = [{"type": "image"} if isinstance(p, Slot) else {"type": "text", "text": p} for p in turn.parts]
        has_image = {"type": "image"} in parts
        message = {"role": turn.role, "content": parts if has_image else "".join(turn.parts)}
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        if turn.calls:
            functions = [{"name": each.name, "arguments": json.loads(each.arguments)} for each in turn.calls]
            message["tool_calls"] = [{"type": "function", "function": each} for each in functions]
        messages.append(message)
    return messages


def served(inputs, template, turns, tools=(), **options):
    """The ids, with one placeholder for each image."""
    messages, tools = messages_of(turns), list(tools) or None
    return inputs.tokenizer.apply_chat_template(messages, tools, chat_template=template, **options)["input_ids"]


def unexpanded(inputs, piece):
    runs = itertools.groupby(piece.ids.tolist())
    return [each for token, run in runs for each in ([token] if token == inputs.placeholder_ids["image"] else run)]
