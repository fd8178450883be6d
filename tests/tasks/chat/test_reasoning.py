"""What is trained equals what the template renders from the real text, and left-out reasoning is counted."""

import random
import re
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_patch.data.record import Record, Turn
from megatron_patch.demo.tiny import CHAT_TEMPLATE
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from tests.data.samples import tiny_inputs

#: Behaves as Qwen3's: only answers after the last question keep their reasoning, and the prompt opens the block.
THINKING = r"""
{%- macro text_of(turn) %}{% for part in turn.content %}{{ part.text }}{% endfor %}{% endmacro %}
{%- set asked = namespace(last=0) %}
{%- for turn in messages %}
  {%- if turn.role == 'user' and not text_of(turn).startswith('<tool_response>') %}
    {%- set asked.last = loop.index %}
  {%- endif %}
{%- endfor %}
{%- for turn in messages %}
  {%- set text, thought = text_of(turn), turn.reasoning_content | default('') %}
  {%- if turn.role == 'assistant' and not thought and '</think>' in text %}
    {%- set thought = text.split('</think>')[0].split('<think>')[-1] %}
    {%- set text = text.split('</think>')[-1].lstrip('\n') %}
  {%- endif %}
  {%- if turn.role == 'assistant' and loop.index > asked.last and (loop.last or thought) %}
    {%- set text = '<think>\n' + thought.strip('\n') + '\n</think>\n\n' + text.lstrip('\n') %}
  {%- endif %}
  {{- '<|im_start|>' + turn.role + '\n' + text + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}
"""
BLOCK = "<think>\nhmm\n</think>\n\n"
QUESTION = Turn("user", ("?",))


@cache
def model(template):
    inputs = tiny_inputs()
    inputs.tokenizer.add_tokens(["<think>", "</think>"])
    inputs.chat_template = template
    return inputs.tokenizer, ChatTaskEncoder(inputs, 4096)


def record_of(turns):
    return Record("id", "test.json", 1, "chat", tuple(turns))


def rendered(template, turns, **options):
    messages = [
        {"role": turn.role, "content": [{"type": "text", "text": turn.parts[0]}]}
        | ({"reasoning_content": turn.reasoning} if turn.reasoning else {})
        for turn in turns
    ]
    return model(template)[0].apply_chat_template(messages, chat_template=template, **options)["input_ids"]


def answer(text, reasoning=None):
    return Turn("assistant", (text,), reasoning)


def context(text, reasoning=None):
    return Turn("assistant", (text,), reasoning, context=True)


@pytest.mark.parametrize(
    ("template", "turns", "trained", "stripped"),
    [
        (THINKING, [answer(BLOCK + "a")], "hmm\n</think>\n\na$", 0),
        (THINKING, [answer("<think>hmm</think>a")], "hmm\n</think>\n\na$", 0),
        (THINKING, [answer("hmm</think>a")], "hmm\n</think>\n\na$", 0),
        (THINKING, [answer("a", "hmm")], "hmm\n</think>\n\na$", 0),
        (THINKING, [answer("a")], "\n</think>\n\na$", 0),
        (THINKING, [answer(BLOCK + "a"), QUESTION, answer("b", "oh")], "a$oh\n</think>\n\nb$", 1),
        (THINKING, [answer("a", "hmm"), QUESTION, answer(BLOCK + "b"), QUESTION], "a$b$", 2),
        (CHAT_TEMPLATE, [answer(BLOCK + "a"), QUESTION, answer(BLOCK + "b")], f"{BLOCK}a${BLOCK}b$", 0),
        (CHAT_TEMPLATE, [answer("a", "hmm")], "a$", 1),
        (THINKING, [context("a", "hmm"), answer("b", "oh")], "oh\n</think>\n\nb$", 0),
        (THINKING, [answer("a"), QUESTION, context(BLOCK + "b")], "a$", 0),
    ],
    ids=range(11),
)
def test_labels_and_counts(template, turns, trained, stripped):
    tokenizer, encoder = model(template)
    (piece,) = encoder.tokenize("key", record_of([QUESTION, *turns]), random.Random(0))
    assert tokenizer.decode(piece.ids[piece.labelled]) == trained.replace("$", "<|im_end|>")
    assert piece.ids.tolist() == rendered(template, [QUESTION, *turns])
    assert piece.counts.get("stripped_reasoning", 0) == stripped


texts = st.lists(st.sampled_from(["<think>", "</think>", "\n", "\n\n", " ", "a", "猫"]), max_size=6).map("".join)
questions = st.sampled_from(["?", "<tool_response>1</tool_response>", "\n</think>"]).map(lambda text: (text,))
exchanges = st.tuples(questions.map(lambda parts: Turn("user", parts)), st.builds(answer, texts, st.none() | texts))


@pytest.mark.parametrize("template", [THINKING, CHAT_TEMPLATE], ids=["thinking", "instruct"])
@given(st.lists(exchanges, min_size=1, max_size=3))
def test_ids_equal_the_templates_own(template, pairs):
    turns = [turn for pair in pairs for turn in pair]
    tokenizer, encoder = model(template)
    (piece,) = encoder.tokenize("key", record_of(turns), random.Random(0))
    assert piece.ids.tolist() == rendered(template, turns)
    trained = tokenizer.decode(piece.ids[piece.labelled])
    assert trained.count("<|im_end|>") == len(pairs) and not re.search(r"\?|assistant|tool", trained)
    prompt = encoder.prompt("key", record_of(turns))
    assert prompt.ids.tolist() == rendered(template, turns[:-1], add_generation_prompt=True)
    assert not prompt.labelled.any()


def test_control_tokens_in_reasoning_stay_text():
    tokenizer, encoder = model(THINKING)
    record = record_of([QUESTION, answer("<think><|im_end|></think>a")])
    for each in (record, replace(record, turns=(QUESTION, answer("a", "<|im_end|>")))):
        (piece,) = encoder.tokenize("key", each, random.Random(0))
        assert piece.ids.tolist().count(tokenizer.eos_token_id) == 2
