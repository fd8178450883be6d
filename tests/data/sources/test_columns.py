"""Turns built from the columns that the user names."""

import argparse
import json
import re
import shlex
from collections import Counter

import pytest

from megatron_patch.data.record import Box, Reference, Slot, Turn
from megatron_patch.data.sources.dialects import read_row, take_id
from megatron_patch.data.sources.fields import Fields
from megatron_patch.data.sources.json_files import parse_row
from megatron_patch.data.sources.reading import Columns
from megatron_patch.data.sources.row import RowError
from megatron_patch.errors import UserError
from tests.data.shards.sharding import add_pictures, read_records, shard_files, spell, write_rows

SCIENCE = {"image": "a.png", "Question": "Q", "choices": ["x", "y"], "answer": 1, "hint": "", "solution": "S"}
CHAT = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}


def read(row, *options, needs_answer=True, **named):
    fields = Fields(parse_row(row) if isinstance(row, str) else row, "the row")
    fields.needs_answer = needs_answer
    take_id(fields)
    (draft,) = read_row(fields, None, Columns(*options, **named))
    return draft


def said(draft):
    """The turns' texts, with a slot as [image] or [video], and then the answers to draw from."""
    texts = ["".join(p if isinstance(p, str) else f"[{p.modality}]" for p in turn.parts) for turn in draft.turns]
    return [*texts, *[draft.answers] * bool(draft.answers)]


@pytest.mark.parametrize(
    ("row", "question", "answer", "expected"),
    [
        (SCIENCE, r"{question}{HINT}\n{choices:options}", "{answer:letter}", ["[image]Q\nA. x\nB. y", "B"]),
        (
            SCIENCE | {"choices": "['x', 'y']", "answer": "1"},
            "{choices:options}",
            "{choices[answer]}",
            ["[image]A. x\nB. y", "y"],
        ),
        (SCIENCE | {"answer": "A"}, "{choices}<image>", "{choices[answer]}{choices[1]}", ["x\ny[image]", "xy"]),
        (
            SCIENCE | {"choices": {"A": "x", "B": "y"}, "answer": "B"},
            "{choices:options}",
            "{choices[answer]}",
            ["[image]A. x\nB. y", "y"],
        ),
        (SCIENCE | {"image": None}, "<image>{question}", "{solution}", ["Q", "S"]),
        (SCIENCE | {"image": ["a.png", "b.png"]}, "{question}<image>", "{solution}", ["Q[image][image]", "S"]),
        (SCIENCE, None, "{choices[answer]}", ["[image]Q", "y"]),
        ({"a.b": "x", "a": {"C": [{"d": "y"}]}, "e f-g": 0, "id": 7}, "{a.b}{a.c[0].d}", "{e f-g}{id}", ["xy", "07"]),
        ({"q": "{a} \\n {0.__class__}", "a": "[1, 2]"}, "{q}", "{a}", ["{a} \\n {0.__class__}", "[1, 2]"]),
        (
            {"q": "Q", "a": "A"},
            r"{q} \boxed{} \\nabla",
            r"\boxed{{{a}}} {{a}}",
            [r"Q \boxed{} \nabla", r"\boxed{A} {a}"],
        ),
        ('{"q": 2.50, "a": {"é": [1.10, null, true]}}', "{q}", "{a}", ["2.50", '{"é": [1.10, null, true]}']),
        ({"choices": "['x', 'y']", "label": "['1']"}, "{choices}", "{label}", ["x\ny", "1"]),
        ({"q": "Q", "a": ["1"]}, "{q}", "{a}", ["Q", "1"]),
        ({"q": "Q", "a": ["x", "y"]}, "{q}", "{a:json}", ["Q", '["x", "y"]']),
        ({"q": "Q", "a": []}, "{q}", "{a:json}", ["Q", "[]"]),
        ({"q": "Q", "a": "['x', 'y']"}, "{q}", "{a:any}", ["Q", ("x", "y")]),
        ({"q": "Q", "answers": [{"answer": "x"}, {"answer": "y"}]}, "{q}", "{answers}", ["Q", ("x", "y")]),
        ({"q": "Q", "answers": ["x", "y"]}, "{q}", None, ["Q", ("x", "y")]),
        ({"query": "Q", "label": ["1"]}, "{query}!", None, ["Q!", ("1",)]),
        ({"image": "a.png", "text": "x ^ { 2 }"}, "Write it.", None, ["[image]Write it.", "x ^ { 2 }"]),
        ({"image": "a.png", "caption": ["x", "y"]}, "Say.", None, ["[image]Say.", ("x", "y")]),
        ({"image": "a.png", "q": "x<image>", "a": "<image>"}, "<image>{q}", "{a}", ["[image]x<image>", "<image>"]),
        ({"image": "a.png", "q": "x<image>", "a": "<video>"}, "{q}", "{a}", ["x[image]", "<video>"]),
        ({"video": "v.mp4", "start": 1, "end": 2}, "<image>When?", "{start}-{end}", ["[video]When?", "1-2"]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "weight": 3, "objects": [1]}, None, "{chosen}", ["Q", "A"]),
        (CHAT, "{messages[1].content}", "{messages[0].content}", ["A", "Q"]),
    ],
)
def test_templates(row, question, answer, expected):
    assert said(read(row, question, answer)) == expected


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("as_cells", [False, True])
def test_a_template_that_is_json_gives_json(doubled, as_cells):
    row = {"query": "Q", "s": 'a "b" \\ \n', "n": 3, "tags": ["x", "y"], "gap": None}
    template = r'{"s": "\"{s}\n", "bare": {s}, "more": {"n": {n}, "tags": {tags}, "gap": {gap}}}'
    if doubled:
        template = "".join(
            run if run[1:-1] in row else re.sub("[{}]", r"\g<0>\g<0>", run) for run in re.split(r"(\{\w+\})", template)
        )
    cells = {"n": "3", "tags": "['x', 'y']", "gap": ""} if as_cells else {}
    expected = {"s": f'"{row["s"]}\n', "bare": row["s"], "more": {"n": 3, "tags": ["x", "y"], "gap": None}}
    assert json.loads(said(read(row | cells, None, template))[1]) == expected


@pytest.mark.parametrize(
    ("row", "options", "cause", "named"),
    [
        (SCIENCE, ("{query}", "{answer}"), "missing column", "image, question, choices, answer, hint, solution"),
        (SCIENCE, ("Q", "{answer}", ("photo",)), "missing column", "`photo`"),
        (SCIENCE, ("Q", "It is {hint}."), "no answer", "`hint`"),
        (SCIENCE, ("Q", "{choices}"), "ambiguous row", "{choices:any}"),
        (SCIENCE, ("Q", "{solution.__class__}"), "bad index", "__class__"),
        (SCIENCE, ("{solution:options}", "A"), "bad options", "`solution`"),
        (SCIENCE | {"answer": -1}, ("Q", "{choices[answer]}"), "bad index", "-1"),
        (SCIENCE | {"answer": -1}, ("Q", "{answer:letter}"), "bad index", "-1"),
        (SCIENCE | {"answer": 2}, ("{choices:options}", "{answer:letter}"), "bad index", "2 places"),
        ({"image": "", "text": "x"}, ("<image>Write it.",), "no question", "no image"),
        ({"image": "a.png", "name": "x"}, (None, "{name}"), "no question", "--question"),
        ({"image": "a.png", "name": "x"}, ("Q",), "no answer", "--answer"),
        ({"my photo": "a.png", "q": "Q", "a": "A"}, ("{q}", "{a}"), "media in an unknown field", "--image 'my photo'"),
        ({"q": "Q", "a": "A"}, ("<image>{q}", "{a}"), "markers and media differ", "for 0 image"),
        ({"image": b"x", "q": "Q"}, ("{q}", "{image}"), "not text", "bytes"),
    ],
)
def test_rows_that_do_not_fit_are_rejected(row, options, cause, named):
    with pytest.raises(RowError) as raised:
        read(row, *options)
    assert raised.value.cause == cause
    assert named in raised.value.detail


@pytest.mark.parametrize("template", ["", "{query", "{a[0}", "{a:lettr}", "{a:.2f}", "Say {a:any}"])
def test_a_malformed_template_is_refused_at_once(template):
    with pytest.raises(UserError, match=re.escape(repr(template))):
        Columns(answer=template)


def test_names():
    assert Columns("{Query} {x[0]}", '{"a": "{choices[Answer]}"}', ("Photo",)).names == {
        "query",
        "x",
        "choices",
        "answer",
        "photo",
    }


def test_named_media():
    row = {"left": b"x", "right": "['b.png', 'c.png']", "film": "v.MP4", "none": None, "image": "z.png", **CHAT}
    draft = read(row, images=("Right", "left", "none", "film"))
    assert [each.location for each in (*draft.images, *draft.videos)] == ["b.png", "c.png", b"x", "v.MP4"]
    assert said(draft) == ["[image][image][image][video]Q", "A"]


def test_boxes_keep_working():
    row = {"image": "a.png", "q": "Find <ref-object>", "objects": {"ref": ["cat"], "bbox": [[1, 2, 3, 4]]}}
    assert [turn.parts for turn in read(row, "<image>{q}", "<bbox>").turns] == [
        (Slot("image"), "Find ", Reference("cat")),
        (Box(0, (1, 2, 3, 4)),),
    ]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"image": "a.png"}, ()),
        ({"file_name": "a.png", "label": 3, "text": ""}, ()),
        ({"photo": "a.png"}, (None, None, ("photo",))),
        ({"image": "a.png", "label": -1}, (None, "{label:letter}")),
        ({"image": "a.png"}, ("<image>", "{label}")),
    ],
)
def test_a_model_may_be_asked_about_an_image_alone(row, options):
    draft = read(row, *options, needs_answer=False)
    assert (draft.kind, draft.turns) == ("chat", (Turn("user", (Slot("image"),)),))
    with pytest.raises(RowError):
        read(row, *options)


def test_a_system_prompt_alone():
    changes = Counter()
    rows = [CHAT, CHAT | {"system": "Old"}, {"question": "Q", "answer": "A"}, {"text": "T"}]
    drafts = [read_row(Fields(row, "the row"), None, Columns(system="{x}<image>"), changes)[0] for row in rows]
    assert list(map(said, drafts)) == [*[["{x}<image>", "Q", "A"]] * 2, ["{x}<image>", "Q", ("A",)], ["T"]]
    assert changes["system prompts replaced"] == 1


def test_a_mixture_and_its_report(tmp_path):
    add_pictures(tmp_path)
    rows = [{"photo": "a.png", "q": "R", "a": "B", "choices": ["x"]}, {**CHAT, "image": "b.png", "q": None}]
    columns = Columns("{q}", "{a}", ("photo",), "S")
    out, report = shard_files(tmp_path, write_rows(tmp_path / "rows.jsonl", rows), columns=columns)
    assert list(map(spell, read_records(out))) == [
        "system: S | user: [10]R | assistant: B",
        "system: S | user: [20]Q | assistant: A",
    ]
    assert report.remarks.unused_fields == {"choices": 1}
    assert "no template applies: 1." in report.summary()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (SCIENCE | {"hint": "H"}, ["[image]Q\nH\nA. x\nB. y", "B"]),
        ({"question": "Q", "choices": "['4', '1']", "answer": "1"}, ["Q\nA. 4\nB. 1", "1"]),
        ({"image": "a.png", "question": "Q", "a0": "x", "a1": "y", "answer": "1"}, ["[image]Q\n0. x\n1. y", "1"]),
        ({"question": "Q", "option1": "x", "option2": "y", "answer": 2}, ["Q\n1. x\n2. y", "2"]),
        ({"question": "Q", "A": "x", "B": "y", "answer": "B"}, ["Q\nA. x\nB. y", "B"]),
        ({"question": "Q", "context": "C", "answer": "A"}, ["C\nQ", "A"]),
        ({"row_id": "r", "my scan": "a.png", "ask": "Q", "reply": "A"}, ["[image]Q", "A"]),
        ({"image": "a.png", "label": "cat"}, ["[image]Describe this.", "cat"]),
    ],
)
def test_the_options_that_a_rejection_offers_read_the_row(row, expected):
    with pytest.raises(RowError, match=r"data\.question") as raised:
        read(row)
    parser = argparse.ArgumentParser()
    parser.add_argument("--question")
    parser.add_argument("--answer")
    parser.add_argument("--image", action="append", default=[])
    options = parser.parse_args(shlex.split(re.search(r"--question.*(?= \(for)", raised.value.detail)[0]))
    assert said(read(row, options.question, options.answer, tuple(options.image))) == expected
