"""Tool calls, from what a model writes to the lines and messages that users get."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_patch import api
from megatron_patch.inference import chat_model
from megatron_patch.inference.calls import split_calls, tool_calls
from megatron_patch.inference.journal import Journal
from tests.data.samples import tiny_folder
from tests.inference.peers import read_lines
from tests.inspection.pages import write_rows
from tests.tasks.chat.servers import (
    END,
    QWEN3,
    QWEN3_6,
    THINKING_ON,
    answer,
    call,
    messages_of,
    piece_of,
    released,
    result,
    tool,
    trained,
    user,
    with_template,
)

NULLABLE = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
SIMPLE = {"text": "string", "count": "integer", "share": "number", "flag": "boolean", "box": "array", "more": "object"}
TOOL = tool("f", limit=NULLABLE, level={"enum": ["1", "2"]}, **{name: {"type": kind} for name, kind in SIMPLE.items()})
texts = st.lists(st.sampled_from(["1", "true", "\n", " ", '"', "猫", "</tool_call>", "</parameter>x"]), max_size=3).map(
    "".join
)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "count": st.integers(-9, 9),
        "share": st.sampled_from([1, 0.5]),
        "flag": st.booleans(),
        "box": st.lists(texts | st.none(), max_size=2),
        "more": st.dictionaries(texts, st.booleans(), max_size=1),
        "limit": st.none() | st.just(3),
        "level": st.just("1"),
    },
)


@pytest.mark.parametrize("name", [QWEN3, THINKING_ON, QWEN3_6])
@given(st.sampled_from(["", "I look."]), st.lists(arguments, min_size=1, max_size=2))
def test_what_trains_is_read_back_with_its_types(fixtures, name, text, made):
    (inputs, encoder), calls = with_template(released(fixtures, name)), tuple(call("f", **each) for each in made)
    written = trained(inputs, piece_of(encoder, [user("?"), answer(text, calls=calls)])).removesuffix("$")
    assert json.dumps(split_calls(written, [json.dumps(TOOL)])) == json.dumps((text, tool_calls(calls)))


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "arguments": {"a": 1}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "parameters": {"a": 1}}',
        '{"arguments": {}}',
        '{"name": "f"} and more',
        "<function=f>\n<parameter=a>\n1\n</function>",
        "<function=f>\n<parameter=a>\n1\n</parameter>",
        "<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>",
        "[" * 100_000,
    ],
    ids=range(10),
)
def test_a_malformed_call_stays_text(body):
    bad, good = f"<tool_call>\n{body}\n</tool_call>", '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>'
    assert split_calls(f" {bad}", []) == (f" {bad}", [])
    assert split_calls(f"{good}\n{bad}", []) == (bad, tool_calls([call("g")]))
    assert split_calls(good.removesuffix(">"), [])[1] == []


def test_a_value_of_the_wrong_type_stays_text_and_an_unknown_parameter_is_read_as_json():
    written = (
        "<tool_call><function=f><parameter=count>1.5</parameter><parameter=new>[1]</parameter></function></tool_call>"
    )
    assert split_calls(written, [json.dumps(TOOL)]) == ("", tool_calls([call("f", count="1.5", new=[1])]))


WRITTEN = '<tool_call>\n{"name": "f", "arguments": {"flag": true, "count": 1}}\n</tool_call>'
MADE = call("f", count=1, flag=True)


@pytest.fixture
def prompts(monkeypatch):
    """The model always writes the same call. Its prompts are kept."""
    load, seen = chat_model.load_pretrained, []
    tokenizer = with_template("")[0].read_tokenizer(tiny_folder())

    def generate(input_ids, **_):
        seen.extend(tokenizer.batch_decode(input_ids))
        return torch.cat([input_ids, torch.tensor([tokenizer.encode(WRITTEN + END)] * len(input_ids))], dim=1)

    def loaded(*given):
        (model := load(*given)).generate = generate
        return model

    monkeypatch.setattr(chat_model, "load_pretrained", loaded)
    return seen


def test_a_prompt_takes_tools_and_its_answer_can_be_sent_back(prompts, command, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([TOOL["function"]]), "utf-8-sig")
    printed = command("generate", tiny_folder(), "--prompt", "?", "--tools", "tools.json")
    assert json.loads(printed) == tool_calls([MADE])[0]["function"] and json.dumps(TOOL) in prompts[0]
    assert "Cannot read --tools" in command("generate", tiny_folder(), "--prompt", "?", "--tools", "none.json")

    model = api.load_model(tiny_folder())
    message = model.generate("?", tools=[TOOL])
    assert message == {"role": "assistant", "content": "", "tool_calls": tool_calls([MADE])}
    model.generate([*messages_of([user("?")]), message, *messages_of([result("7")])], tools=[TOOL])
    assert prompts[-1].startswith(prompts[0] + WRITTEN + END) and "<tool_response>\n7\n" in prompts[-1]
    assert model.generate("?") == WRITTEN


def test_rows_are_scored_by_their_calls(prompts, command, tmp_path):
    endings = [
        [answer(calls=(MADE,))],
        [answer(calls=(call("f", count=2),))],
        [answer(calls=(MADE,)), result("7"), answer("7")],
    ]
    write_rows(
        tmp_path / "rows.jsonl", [{"messages": messages_of([user("?"), *each]), "tools": [TOOL]} for each in endings]
    )
    command(
        "evaluate",
        tiny_folder(),
        "--data",
        "rows.jsonl",
        "--metric",
        "call_match",
        "--prompt",
        "Go.",
        "--out",
        "e.json",
    )
    (file,) = tmp_path.glob("e.*jsonl")
    lines = read_lines(file)
    assert [(line["call_match"], line["exact_match"], line["question"]) for line in lines] == [
        (score, score, "?\nGo.") for score in (1, 0, 0)
    ]
    assert lines[0]["labels"] == len(WRITTEN) + 1 and lines[2]["labels"] == lines[0]["labels"] + 2

    (journal := Journal(tmp_path / "a.jsonl", "job")).add(lines[0], "prompt")
    journal.close(finished=False)
    journal = Journal(tmp_path / "a.jsonl", "job")
    assert list(journal.answers["prompt"].calls) == tool_calls([MADE])
    journal.close(finished=True)


def test_a_pair_is_asked_its_prompt_and_scored_by_its_first_chosen_answer(prompts):
    chosen = messages_of([answer(calls=(MADE,)), result("7"), answer("7")])
    pair = {"prompt": "?", "chosen": chosen, "rejected": "8", "tools": [TOOL]}
    model = api.load_model(tiny_folder())
    assert model.generate(pair, details=True)["call_match"] == 1
    model.generate("?", tools=[TOOL])
    assert prompts[0] == prompts[1]
    unwanted = [*messages_of([user("?")]), {"role": "assistant", "content": "8", "weight": 0}]
    assert "references" not in model.generate(unwanted, details=True)
