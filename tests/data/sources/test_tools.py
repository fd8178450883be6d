"""Tool calls and the weights of turns."""

import csv
import json

import pyarrow
import pyarrow.json
import pyarrow.parquet
import pytest

from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.record import Box, Call, Slot, Turn, Weight
from megatron_patch.data.shards.format import read_marker
from tests.data.datasets.building import write_tar
from tests.data.shards.sharding import (
    read_records,
    read_rejections,
    records_of,
    rejection_of,
    shard_files,
    write_json,
    write_rows,
)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(value):
    return {"type": "text", "text": value}


def image(name):
    return {"type": "image", "image": name}


def calling(*calls, content=None, **fields):
    listed = [{"id": f"c{n}", "type": "function", "function": call} for n, call in enumerate(calls)]
    return said("assistant", content, tool_calls=listed, **fields)


SCHEMA = {"type": "object", "properties": {"y": {"type": "integer"}, "a": {"type": "string", "default": None}}}
ZOOM = {"name": "zoom", "description": "Näher.", "parameters": SCHEMA}
FIRST, SECOND = {"name": "zoom", "arguments": {"y": 1, "a": "é"}}, {"name": "zoom", "arguments": {"a": None}}
QUESTION, ANSWER = said("user", "<image>Q"), said("assistant", "A")
PICTURES = ["a.png", "b.png", "c.png"]
AGENTS = {
    "openai, with its results out of order": {
        "tools": [{"type": "function", "function": ZOOM}],
        "images": ["a.png", "c.png", "b.png"],
        "messages": [
            QUESTION,
            calling(*({**call, "arguments": json.dumps(call["arguments"])} for call in (FIRST, SECOND)), content="Hm."),
            said("tool", "<image>", tool_call_id="c1"),
            said("tool", '{"image": "<image>"}', tool_call_id="c0"),
            ANSWER,
        ],
    },
    "trl": {
        "tools": json.dumps([{"type": "function", "function": ZOOM}]),
        "images": PICTURES,
        "prompt": [QUESTION],
        "completion": [
            calling(FIRST, SECOND, content="Hm."),
            said("tool", {"image": "<image>"}, name="zoom"),
            said("tool", [{"type": "image"}], name="zoom"),
            ANSWER,
        ],
    },
    "old openai": {
        "functions": [ZOOM],
        "images": PICTURES,
        "messages": [
            QUESTION,
            said("assistant", "Hm.", function_call=FIRST),
            said("assistant", None, function_call=SECOND),
            said("function", '{"image": "<image>"}', name="zoom"),
            said("function", "<image>", name="zoom"),
            ANSWER,
        ],
    },
    "ms-swift": {
        "tools": json.dumps([{"type": "function", "function": ZOOM}]),
        "images": PICTURES,
        "messages": [
            QUESTION,
            said("assistant", "Hm."),
            said("tool_call", json.dumps(FIRST)),
            said("tool_call", json.dumps(SECOND)),
            said("tool_response", '{"image": "<image>"}'),
            said("tool", "<image>"),
            ANSWER,
        ],
    },
    "llama-factory": {
        "tools": json.dumps([ZOOM]),
        "images": PICTURES,
        "conversations": [
            {"from": "human", "value": "<image>Q"},
            {"from": "gpt", "value": "Hm."},
            {"from": "function_call", "value": json.dumps([FIRST, SECOND])},
            {"from": "observation", "value": '{"image": "<image>"}'},
            {"from": "observation", "value": "<image>"},
            {"from": "gpt", "value": "A"},
        ],
    },
    "anthropic": {
        "tools": [{"name": "zoom", "description": "Näher.", "input_schema": SCHEMA}],
        "messages": [
            said("user", [image("a.png"), text("Q")]),
            said(
                "assistant",
                [
                    text("Hm."),
                    {"type": "tool_use", "id": "x", "name": "zoom", "input": FIRST["arguments"]},
                    {"type": "tool_use", "id": "y", "name": "zoom", "input": SECOND["arguments"]},
                ],
            ),
            said(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "y", "content": [image("c.png")]},
                    {
                        "type": "tool_result",
                        "tool_use_id": "x",
                        "content": [text('{"image": "<image>"}'), image("b.png")],
                    },
                ],
            ),
            ANSWER,
        ],
    },
}
SLOT = Slot("image")
TURNS = (
    Turn("user", (SLOT, "Q")),
    Turn("assistant", ("Hm.",), calls=(Call("zoom", '{"y": 1, "a": "é"}'), Call("zoom", '{"a": null}'))),
    Turn("tool", ('{"image": "', SLOT, '"}')),
    Turn("tool", (SLOT,)),
    Turn("assistant", ("A",)),
)


def assert_is_the_agent(record):
    assert record.turns == TURNS and [each.width for each in record.images] == [10, 20, 30]
    assert record.tools == (json.dumps({"type": "function", "function": ZOOM}, ensure_ascii=False),)


@pytest.mark.parametrize("row", AGENTS.values(), ids=AGENTS)
def test_every_dialect_gives_the_same_calls(folder, row):
    out, report = shard_files(folder, write_rows(folder / "rows.jsonl", [row]))
    assert_is_the_agent(*read_records(out))
    assert read_marker(out)["format_version"] == 4 and not report.remarks.unused_fields
    assert "Rows that define tools: 1.\nTool calls: 2.\nTool results: 2." in report.summary()


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_cells_of_text_give_the_same_calls(folder, write):
    with (folder / "rows.csv").open("w") as file:
        writer = csv.DictWriter(file, list({name: None for row in AGENTS.values() for name in row}))
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else write(v) for k, v in r.items()} for r in AGENTS.values())
    records = read_records(shard_files(folder, folder / "rows.csv")[0])
    assert len(records) == len(AGENTS)
    for record in records:
        assert_is_the_agent(record)


def test_a_tar_is_read_in_place(folder):
    files = {"json": AGENTS["anthropic"], **{name: (folder / name).read_bytes() for name in PICTURES}}
    assert_is_the_agent(require_dataset(str(write_tar(folder / "a.tar", {"x": files})), "train").record(0)[1])


def using(properties, arguments):
    function = {"name": "f", "parameters": {"type": "object", "properties": properties}}
    messages = [said("user", "Q"), calling({"name": "f", "arguments": arguments})]
    return {"tools": [{"type": "function", "function": function}], "messages": messages}


def by_datasets(rows, path, **options):
    import datasets

    datasets.Dataset.from_list(rows, **options).to_parquet(path)


def by_pyarrow(rows, path):
    table = pyarrow.Table.from_pylist(rows)
    with (pyarrow.ipc.new_file if path.suffix == ".arrow" else pyarrow.parquet.ParquetWriter)(
        path, table.schema
    ) as out:
        out.write_table(table)


PADDED = [
    using({"x": {"type": "integer", "minimum": 0}, "at": {"type": "array"}}, {"x": 3, "at": [{"k": 1}, {"v": [2]}]}),
    using({"x": {"type": "number", "minimum": 0.5}, "s": {"type": "string", "enum": ["é"]}}, {"x": 2.0, "s": "é"}),
    using({"x": {"type": "number", "minimum": 1.0}}, {"x": 0.5, "at": [{"k": 1.5}]}),
    using({}, {}),
]


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (by_pyarrow, "rows.parquet"),
        (by_pyarrow, "rows.arrow"),
        pytest.param(by_datasets, "rows.parquet", marks=pytest.mark.slow),
    ],
)
def test_a_tables_padding_and_widened_integers_never_reach_a_record(folder, write, name):
    write([*PADDED, using({"never": {"default": None}}, {"never": None})], folder / name)
    *records, _ = read_records(shard_files(folder, folder / name)[0])
    for row, record in zip(PADDED, records, strict=True):
        assert record.tools == (json.dumps(row["tools"][0], ensure_ascii=False),)
        arguments = row["messages"][1]["tool_calls"][0]["function"]["arguments"]
        assert record.turns[1].calls == (Call("f", json.dumps(arguments, ensure_ascii=False)),)


def test_nor_does_the_padding_of_a_json_file_that_was_written_from_a_table(folder):
    rows = [PADDED[0], using({"x": {"type": "number", "minimum": 0.5}, "s": {"type": "string"}}, {"x": 2.0, "s": "é"})]
    padded = records_of(folder, *pyarrow.Table.from_pylist(rows).to_pylist())
    assert [(each.tools, each.turns) for each in padded] == [(r.tools, r.turns) for r in records_of(folder, *rows)]


def test_llama_factorys_listing_names_every_column_of_a_dataset_with_tools(folder):
    row = {"ask": "Q", "reply": "A", "rules": "S", "apis": [ZOOM | {"cache_control": {"type": "ephemeral"}}]}
    columns = {"prompt": "ask", "response": "reply", "system": "rules", "tools": "apis"}
    write_json(folder / "dataset_info.json", {"x": {"file_name": "rows.jsonl", "columns": columns}})
    (record,) = records_of(folder, row)
    assert [turn.parts for turn in record.turns] == [("S",), ("Q",), ("A",)]
    assert json.loads(*record.tools)["function"] == ZOOM


@pytest.mark.slow
def test_a_json_column_keeps_its_nulls_and_its_order(folder):
    rows = [using({"b": {"default": None}}, {"b": None, "a": 1.0}), using({"a": {}}, {"a": "x", "c": 1, "b": 2})]
    by_datasets(rows, folder / "rows.parquet", on_mixed_types="use_json")
    stored = [(each.tools, each.turns) for each in read_records(shard_files(folder, folder / "rows.parquet")[0])]
    assert stored == [(each.tools, each.turns) for each in records_of(folder, *rows)]


def test_a_date_that_arrow_took_for_a_timestamp_is_not_trained_in_another_spelling(folder):
    rows = write_rows(
        folder / "rows.jsonl", [using({"x": {"type": "string"}}, each) for each in ({"x": "2024-01-02"}, {})]
    )
    pyarrow.parquet.write_table(pyarrow.json.read_json(rows), folder / "rows.parquet")
    (rejection,) = read_rejections(shard_files(folder, folder / "rows.parquet", max_rejected=1)[0])
    assert rejection["row"] == 1 and "JSON text" in rejection["reason"]


def talk(*messages, **fields):
    return {"messages": [said("user", "Q"), *messages], **fields}


CALL = said("tool_call", '{"name": "f"}')
CALLS = (Call("f", "{}"),)


def answer(*parts, **fields):
    return Turn("assistant", parts, **fields)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([ANSWER | {"weight": 0}, said("user", "R", weight=0), ANSWER | {"weight": 1}], [answer("A", context=True)]),
        ([ANSWER | {"loss": False, "loss_scale": 2}, said("user", "R"), ANSWER], [answer("A", context=True)]),
        ([ANSWER | {"loss": True, "loss_scale": "0.5"}], [answer("A", weight=0.5)]),
        ([ANSWER | {"weight": None}], [answer("A")]),
        ([ANSWER | {"weight": 0}, ANSWER], [answer("A", context=True), answer("A")]),
        ([ANSWER, ANSWER], [answer("A"), answer("A")]),
        ([ANSWER | {"loss": False}, ANSWER], [answer("A", Weight(1), "A", weight=0)]),
        ([ANSWER, ANSWER, ANSWER | {"loss_scale": 2}], [answer("AA", Weight(2), "A")]),
        ([CALL | {"loss_scale": 3}, CALL | {"loss": False}], [answer(calls=CALLS * 2, weight=3)]),
        ([ANSWER | {"loss": False}, CALL, CALL | {"loss": False}], [answer("A", Weight(1), calls=CALLS * 2, weight=0)]),
        ([said("assistant", "", loss=False), CALL], [answer(calls=CALLS)]),
        ([CALL, ANSWER], [answer(calls=CALLS), answer("A")]),
        ([CALL, said("tool", [])], [answer(calls=CALLS), Turn("tool", ("[]",))]),
        ([CALL, said("tool", {"text": "x"})], [answer(calls=CALLS), Turn("tool", ('{"text": "x"}',))]),
        ([said("assistant", [{"type": "tool_use", "name": "f", "input": {}, "caller": "x"}])], [answer(calls=CALLS)]),
        ([CALL, said("tool", "")], [answer(calls=CALLS), Turn("tool", ())]),
        ([said("function_call", '<think>x</think>\n{"name": "f"}')], [answer("<think>x</think>", calls=CALLS)]),
        (
            [
                said(
                    "assistant", [{"type": "thinking", "thinking": "x"}, {"type": "tool_use", "name": "f", "input": {}}]
                ),
                said("user", [{"type": "tool_result"}, text("R")]),
            ],
            [answer(reasoning="x", calls=CALLS), Turn("tool", ()), Turn("user", ("R",))],
        ),
    ],
)
def test_messages_become_these_turns(folder, messages, expected):
    (record,) = records_of(folder, talk(*messages))
    assert list(record.turns[1 : 1 + len(expected)]) == expected
    assert record.format_version == (4 if record.uses_tools or expected[0].is_weighted else 2 + expected[0].context)


@pytest.mark.parametrize(("calls", "results", "expected"), [("fg", "gf", "fg"), ("fgf", "fgf", "fgf")])
def test_results_without_ids_go_by_their_names_where_those_tell(folder, calls, results, expected):
    made = said("tool_call", json.dumps([{"name": name} for name in calls]))
    (record,) = records_of(folder, talk(made, *(said("tool", name, name=name) for name in results)))
    assert "".join(turn.parts[0] for turn in record.turns[2:]) == expected


def test_a_box_follows_its_image_when_results_are_reordered(folder):
    results = [said("tool", "<image>", tool_call_id=each) for each in ("c1", "c0")]
    objects = {"bbox": [[0, 0, 25, 5]], "image_id": [0]}
    row = talk(calling(FIRST, FIRST), *results, said("assistant", "<bbox>"), images=["c.png", "a.png"], objects=objects)
    (record,) = records_of(folder, row)
    assert record.turns[-1].parts == (Box(1, (0, 0, 25, 5)),) and record.images[1].width == 30


@pytest.mark.parametrize(
    ("row", "cause", "named"),
    [
        (talk(said("tool_call", '{"name": "f", "arguments": {')), "unreadable cell", "`tool_call`"),
        (talk(calling({"name": "f", "arguments": "{'x': 1}"})), "invalid JSON", "`arguments` of f"),
        (talk(calling({"name": "f", "arguments": '{"x": NaN}'})), "invalid JSON", "NaN"),
        (talk(calling({"name": "f", "arguments": "[1]"})), "bad tool call", "Give an object"),
        (talk(calling({"name": "f", "x": 1})), "bad tool call", "`x`"),
        (talk(calling({"arguments": {"x": 1}})), "bad tool call", "name"),
        (talk(said("tool_call", "")), "bad tool call", "turn 2"),
        (talk(said("assistant", [{"type": "tool_use", "name": "f"}, text("A")])), "bad tool call", "calls last"),
        (talk(said("tool", "x"), ANSWER), "bad tool result", "its call"),
        (talk(CALL, said("tool", "<tool_response>x</tool_response>")), "bad tool result", "Remove them"),
        (talk(CALL, said("tool", None)), "missing text", "turn 3"),
        (talk(ANSWER, tools="Use zoom."), "invalid JSON", "`tools`"),
        (talk(ANSWER, tools=[{"description": "x"}]), "bad tools", "no name"),
        (talk(ANSWER, tools=[{"type": "computer_20250124", "name": "computer"}]), "bad tools", "computer_20250124"),
        (talk(said("user", "R", tool_calls=[FIRST]), ANSWER), "tool use", "assistant's turn"),
        ({"question": "Q", "answer": "A", "tools": [ZOOM]}, "tool use", "`messages`"),
        (talk(ANSWER, tools=[ZOOM], system="<tools>zoom</tools>"), "bad tools", "Keep one"),
        (
            talk(
                calling({"name": "f", "arguments": {"at": "<bbox>"}}), image="a.png", objects={"bbox": [[0, 0, 5, 5]]}
            ),
            "bad grounding objects",
            "a call's arguments",
        ),
        ({"messages": [CALL]}, "no question", "user turn"),
        ({"messages": [ANSWER | {"loss_scale": 2}]}, "no question", "user turn"),
        (talk(ANSWER | {"weight": 0}), "no answer", "weight 0"),
        (talk(ANSWER | {"loss": False}, CALL | {"loss": False}), "no answer", "weight 0"),
        (talk(CALL, said("tool", "x", loss=True)), "loss flags or weights", "role tool"),
        (talk(ANSWER | {"loss": 0.37}), "loss flags or weights", "true or false"),
        (talk(ANSWER | {"weight": 2, "loss_scale": 3}), "loss flags or weights", "differ"),
        *(
            (talk(ANSWER | {"loss_scale": weight}), "loss flags or weights", "Give a number from 0")
            for weight in (-1, float("nan"), float("inf"), "nan", 1e39, "last_round", [1])
        ),
    ],
)
def test_what_has_no_clear_meaning_is_rejected(folder, row, cause, named):
    rejection = rejection_of(folder, row)
    assert rejection["cause"] == cause and named in rejection["reason"]
