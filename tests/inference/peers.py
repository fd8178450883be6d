"""transformers' processor and `generate`, as their users call them."""

import json

import torch
from transformers import AutoProcessor


def message(role, *parts):
    """A part is "image", "video" or a text."""
    content = [{"type": part} if part in ("image", "video") else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content}


def processed(files, messages, prompt=True, **media):
    processor = AutoProcessor.from_pretrained(files)
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    inputs = processor(text=text, return_tensors="pt", **media)
    inputs.pop("video_metadata", None)
    return processor.tokenizer, inputs


def generated(model, files, messages, tokens, options=None, **media):
    """The text, and the length of its prompt."""
    tokenizer, inputs = processed(files, messages, **media)
    stops, length = (
        tokenizer.convert_tokens_to_ids([tokenizer.eos_token, "<|endoftext|>"]),
        inputs["input_ids"].shape[1],
    )
    with torch.no_grad():
        ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=stops, **options or {})
    return tokenizer.decode([each for each in ids[0, length:].tolist() if each not in stops]), length


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
