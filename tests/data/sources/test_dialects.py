import base64
import json

import pytest

from megatron_patch.data.shards.samples import SampleMaker, ShardJob
from megatron_patch.data.sources.row import Row, Source
from tests.data.shards.sharding import picture, records_of, rejection_of, shard_files, spell, write_rows


def chat(question="Q", answer="A", **fields):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **fields}


def text(value):
    return {"type": "text", "text": value}


def image(value):
    return {"type": "image", "image": value}


LLAVA = [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}]
ENCODED = base64.b64encode(picture(10)).decode()
SAME_CHAT = {
    "llava": {"image": "a.png", "conversations": LLAVA},
    "role case": {"Image": "a.png", "conversations": [{**turn, "from": turn["from"].upper()} for turn in LLAVA]},
    "llama-factory": chat("<image>Q", images=["a.png"]),
    "no marker": chat(images="a.png"),
    "swift query": {"query": "<image>Q", "response": "A", "images": ["a.png"], "history": []},
    "alpaca": {"instruction": "Q", "input": "", "output": "A", "images": ["a.png"]},
    "parts": chat([image("a.png"), text("Q")], [text("A")]),
    "parts and marker": chat([text("<image>Q"), image("a.png")]),
    "parts and list": chat([image("a.png"), text("Q")], images=["a.png"]),
    "bare parts": chat([{"type": "image", "text": None, "index": 0}, text("Q")], images=["a.png"]),
    "untyped parts": chat([{"image": "a.png"}, {"text": "Q"}]),
    "data uri": chat([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}, text("Q")]),
    "bare base64": chat(images=[ENCODED]),
    "base64 field": chat(image_base64=ENCODED),
    "xtuner": chat([{"type": "image_url", "image_url": {"url": "a.png"}}, text("<IMG_CONTEXT>Q")]),
    "qwen-vl 1": chat("<img>a.png</img>Q"),
    "exchanges": {"images": ["a.png"], "texts": [{"user": "Q", "assistant": "A"}]},
    "prompt exchanges": {"image": "a.png", "conversation": [{"prompt": "Q", "response": "A"}]},
    "repeated prompt": chat(image="a.png", prompt="Q", answer="A"),
    "columns": {"image": "a.png", "conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}},
    "json in a cell": {"image": "a.png", "conversations": '[{"human": "Q", "gpt": "A"}]'},
    "trl": {"image": "a.png", "prompt": chat()["messages"][:1], "completion": chat()["messages"][1:]},
    "python literal": {"image": "a.png", "conversations": repr(LLAVA)},
    "strings": {"image": "a.png", "messages": ["Q", "A"]},
    "turns as json": {"image": "a.png", "messages": list(map(json.dumps, LLAVA))},
    "question columns": {"image": "a.png", "questions": {"question": ["Q"], "answer": ["A"]}},
    "question entries": {"image": "a.png", "questions": [{"question": "Q", "answer": "A"}]},
    "question lists": {"image": "a.png", "questions": ["Q"], "answers": ["A"]},
    "source": chat(
        [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}, text("Q")]
    ),
    "source by url": chat([{"type": "image", "source": {"type": "url", "url": "a.png"}}, text("Q")]),
    "file names": chat(file_names=["a.png"]),
    "prefixed file name": chat(page_file_name="a.png"),
    "usual weights": {"image": "a.png", "conversations": [{**turn, "weight": i} for i, turn in enumerate(LLAVA)]},
    "empty extras": chat(images=["a.png"], videos=None, audios=[], tools="[]", system="", rejected_response=None),
}


@pytest.mark.parametrize("row", SAME_CHAT.values(), ids=SAME_CHAT)
def test_every_dialect_gives_the_same_chat(folder, row):
    (record,) = records_of(folder, row)
    assert (record.kind, spell(record)) == ("chat", "user: [10]Q | assistant: A")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (chat(" x <image> \ny<image>", " A\n", images=["b.png", "a.png"]), "user:  x [20] \ny[10] | assistant:  A\n"),
        (chat(system="S", images=["a.png", "b.png"]), "system: S | user: [10][20]Q | assistant: A"),
        (
            chat([image("a.png"), image("b.png"), text("1<IMG_CONTEXT>2<IMG_CONTEXT>")]),
            "user: 1[10]2[20] | assistant: A",
        ),
        (chat("<IMG_CONTEXT><image>", images=["a.png"]), "user: <IMG_CONTEXT>[10] | assistant: A"),
        (chat([{**text("Is <video> HTML?"), "literal": True}]), "user: Is <video> HTML? | assistant: A"),
        (chat("Q<image>", video=["a.png", "a.png"]), "user: Q[video 10] | assistant: A"),
        (chat("<video>Q<image>", videos=[["b.png"]], image="a.png"), "user: [video 20]Q[10] | assistant: A"),
        (chat([{**text("<img>a.png</img>"), "literal": True}]), "user: <img>a.png</img> | assistant: A"),
        ({"question": "Q<img>b.png</img>", "answer": "A"}, "user: Q[20]"),
        (
            chat([{"type": "video", "video": ["b.png"]}, text("x<image>y")], images=["a.png"]),
            "user: [video 20]x[10]y | assistant: A",
        ),
        (chat("<image><image 1>", image="a.png"), "user: [10]<image 1> | assistant: A"),
        (chat("", image="a.png"), "user: [10] | assistant: A"),
        (chat("Q", "![](<image>)", image="a.png"), "user: [10]Q | assistant: ![](<image>)"),
        (chat("Q", "The <video> tag"), "user: Q | assistant: The <video> tag"),
        (chat("Q<image>", "x<image><video>", image="a.png"), "user: Q[10] | assistant: x<image><video>"),
        (chat([image("a.png")], "x<image>", image="a.png"), "user: [10] | assistant: x<image>"),
        (chat("Q", "x<image>", video=["a.png"]), "user: [video 10]Q | assistant: x<image>"),
        (chat("<image>Q", "x<image>", images=["a.png", "b.png"]), "user: [10]Q | assistant: x[20]"),
        (chat("Q", [text("x"), {"type": "image"}], image="a.png"), "user: Q | assistant: x[10]"),
        (chat("Q", "<image>", image="a.png"), "user: Q | assistant: [10]"),
        (chat("Q", [{**text("A"), "annotations": ["x"]}]), "user: Q | assistant: A"),
        ({"query": "Q", "response": "['x', 'y']"}, "user: Q | assistant: ['x', 'y']"),
        ({"messages": ["Q", "A", "R", "B"], "answer": "B"}, "user: Q | assistant: A | user: R | assistant: B"),
        ({"prompt": '{"role": "x"} means?', "completion": "A"}, 'user: {"role": "x"} means? | assistant: A'),
        (chat("Q", 0), "user: Q | assistant: 0"),
        (
            {"messages": [*chat()["messages"], {"role": "user", "content": "More"}]},
            "user: Q | assistant: A | user: More",
        ),
        (
            {"system": "S", "history": [["H", "R"]], "query": "Q", "response": "A", "images": ["a.png"]},
            "system: S | user: [10]H | assistant: R | user: Q | assistant: A",
        ),
        ({"instruction": "Add.", "input": "1 2", "output": 3}, "user: Add.\n1 2 | assistant: 3"),
    ],
)
def test_text_and_media_keep_their_places(folder, row, expected):
    assert [spell(record) for record in records_of(folder, row)] == [expected]


@pytest.mark.parametrize("empty", [None, "", [], [None], [""], float("nan"), {"bytes": None, "path": None}])
def test_an_empty_media_field_means_text_only(folder, empty):
    assert records_of(folder, chat(image=empty, videos=empty)) == records_of(folder, chat())


@pytest.mark.parametrize(
    ("fields", "answers", "weights"),
    [
        ({"answer": 0}, ("0",), ()),
        ({"label": ["1"]}, ("1",), ()),
        ({"label": "[2014, 2016]"}, ("[2014, 2016]",), ()),
        ({"answer": '["x", "y"]'}, ('["x", "y"]',), ()),
        ({"answers": "[sic] x"}, ("[sic] x",), ()),
        ({"answers": [{"answer": "x", "answer_confidence": "yes", "raw_answer": "X", "answer_id": 1}]}, ("x",), ()),
        ({"answers": {"text": ["x", "y"], "answer_start": [3, 9]}}, ("x", "y"), ()),
        ({"answer": ["x", 2]}, ("x", "2"), ()),
        ({"answers": ["x", "y"], "answer_weights": [3, 1]}, ("x", "y"), (3, 1)),
        ({"answers": {"text": 0.25, "sign": 0.75}}, ("text", "sign"), (0.25, 0.75)),
        ({"answers": [{"answer": "x", "weight": 2}, {"answer": "y", "weight": 0}]}, ("x", "y"), (2, 0)),
    ],
)
def test_vqa_answers(folder, fields, answers, weights):
    (record,) = records_of(folder, {"image": "a.png", "question": "Q", **fields})
    assert (record.kind, spell(record)) == ("vqa", "user: [10]Q")
    assert (record.answers, record.answer_weights) == (answers, weights)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": " Plain.\n"}, [" Plain.\n"]),
        ({"id": 1, "response": "Plain."}, ["Plain."]),
        ({"messages": [{"role": "assistant", "content": "x<image>"}], "images": ["a.png"]}, ["x[10]"]),
        ({"file_name": "a.png", "text": "A cat."}, ["[10]A cat."]),
        ({"image": "a.png", "caption": ["One.", "Two."]}, ["[10]One.", "[10]Two."]),
        ({"text": "x<image>y<image>", "images": ["b.png", "a.png"]}, ["x[20]y[10]"]),
        ({"content": [text("x"), image("a.png"), text("y")]}, ["x[10]y"]),
        ({"texts": ["x", None, "y", None], "images": [None, "b.png", None, "a.png"]}, ["x[20]y[10]"]),
        ({"text_list": ["x.", "y."], "image_info": [{"image_name": "a.png", "matched_text_index": 1}]}, ["x. [10]y."]),
    ],
)
def test_documents(folder, row, expected):
    records = records_of(folder, row)
    assert {record.kind for record in records} == {"document"}
    assert [spell(record) for record in records] == [f"assistant: {document}" for document in expected]


def with_turn(**turn):
    return {"messages": [*chat()["messages"], {"role": "assistant", "content": "B", **turn}]}


@pytest.mark.parametrize(
    ("row", "cause", "named"),
    [
        (chat("<image><image>", images=["a.png"]), "markers and media differ", "2 <image> marker(s) for 1 image"),
        (chat("<image>", images=["a.png", "b.png"]), "markers and media differ", "a.png, b.png"),
        (chat("<image>", images=[]), "markers and media differ", "for 0 image"),
        (chat([image("a.png"), text("<IMG_CONTEXT><IMG_CONTEXT>")]), "markers and media differ", "2 <image>"),
        (chat([image("a.png"), text("Q")], images=["b.png"]), "markers and media differ", "b.png"),
        (chat([{"type": "image", "index": 1}] * 2, images=["a.png", "b.png"]), "ambiguous row", "`index`"),
        (chat(images=["https://example.invalid/a.png"]), "remote media", "example.invalid/a.png"),
        (chat(images=["data:image/png;base64,?"]), "bad media entry", "base64"),
        (chat(image=0), "bad media entry", "0"),
        (chat(photo="a.png"), "media in an unknown field", "`photo`"),
        (chat(image="a.png", image_2="b.png"), "media in an unknown field", "`image_2`"),
        (with_turn(images=["a.png"]), "media in an unknown field", "`images`"),
        ({"image_id": 7, "question": "Q", "answer": "A"}, "media in an unknown field", "`image_id`"),
        (chat(video_name="v_abc"), "media in an unknown field", "`video_name`"),
        (chat(img_url="https://example.invalid/7"), "media in an unknown field", "`img_url`"),
        (chat(scan=ENCODED), "media in an unknown field", "`scan`"),
        (chat(media=[{"type": "image", "url": "a"}]), "media in an unknown field", "`media`"),
        (with_turn(img="a.png"), "media in an unknown field", "`img`"),
        (chat("x<image_00>y<image_01>", images=["a.png", "b.png"]), "unknown marker", "<image_00>"),
        (chat("Q<|vision_start|>a.png<|vision_end|>"), "unknown marker", "<img>path</img>"),
        (with_turn(role="narrator"), "unknown role", "narrator"),
        (chat(weight=2), "loss flags or weights", "`weight`"),
        ({"text": "T", "reasoning_content": "Hm."}, "separate reasoning", "`reasoning_content`"),
        (chat(label=False), "preference data", "`label`"),
        (chat(kto_tag=False), "preference data", "`kto_tag`"),
        (chat(audios=["a.wav"]), "audio", "`audios`"),
        (chat([{"type": "input_audio"}]), "unknown content part", "input_audio"),
        ({"text": "T", "objects": {"bbox": [[1, 2, 3, 4]]}}, "grounding objects", "`objects`"),
        (chat(video=["a.png"], start=0, end=2), "video segment", "`start`"),
        (chat([{"type": "video", "video": ["a.png"], "video_end": 2}]), "video segment", "`video_end`"),
        (chat(conversations=LLAVA), "ambiguous row", "`messages` and `conversations`"),
        (chat(history=[["H", "R"]]), "ambiguous row", "`history`"),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}]}, "ambiguous row", "`system`"),
        ({"image": "a.png", "conversations": LLAVA[1:]}, "no question", "user turn"),
        ({"image": "a.png", "conversations": '[{"From": "gpt", "value": "A"}]'}, "no question", "user turn"),
        ({"instruction": "", "input": "", "output": "A"}, "no question", "user turn"),
        ({"question": "Where?", "answer": [12, 40]}, "ambiguous row", "a point"),
        ({"question": "Q", "A": "x", "B": "y", "answer": "B"}, "question in several fields", "`a`"),
        ({"question": "Q", "option1": "x", "answer": 1}, "question in several fields", "`option1`"),
        ({"conversation": [{"instruction": "I", "input": "Q", "output": "A"}]}, "ambiguous row", "`instruction`"),
        (with_turn(role="user") | {"response": "R"}, "ambiguous row", "`response`"),
        ({"prompt": "Q", "messages": chat()["messages"][1:]}, "ambiguous row", "`prompt`"),
        ({"question_id": 1, "image": "a.png", "text": "Who?"}, "ambiguous row", "`question_id`"),
        ({"texts": ["x", "y"], "images": ["a.png"]}, "ambiguous row", "`texts` and `images`"),
        ({"question": "Where?", "answer": [1, 2, 30, 40]}, "ambiguous row", "box"),
        (chat("Q", [{**text("EXIT"), "bbox": [1, 2, 3, 4]}]), "ambiguous row", "`bbox`"),
        (chat("The <video> tag?"), "markers and media differ", "literal"),
        (chat(label="False"), "preference data", "`label`"),
        (chat(input_file_name="a.png", mask_file_name="b.png"), "media in an unknown field", "--image input_file_name"),
        (chat(scans="['a.png']"), "media in an unknown field", "--image scans"),
        ({"prompt": chat()["messages"], "completion": ""}, "no answer", "assistant"),
        ({"messages": ["S", "Q", "A"]}, "ambiguous row", "3 strings"),
        ({"ask": "Q", "response": "A"}, "unknown dialect", "ask, response"),
        ({"question": "Q", "label": 1}, "unknown dialect", "question, label"),
        ({"question": "Q", "a0": "x", "a1": "y", "answer": "1"}, "question in several fields", "`a0`"),
        ({"question": "Q", "answers": "['x' 'y']"}, "unreadable cell", "`answers`"),
        ({"question": "Q", "answers": "[1 2 3]"}, "unreadable cell", "`answers`"),
        ({"image": "a.png", "caption": "['x'\n 'y']"}, "unreadable cell", "`caption`"),
        ({"messages": repr(LLAVA)[:-9]}, "unreadable cell", "`messages`"),
        ({"messages": "[{'from': print('x')}]"}, "unreadable cell", "`messages`"),
        ({"messages": "['x'," + "[" * 99 + "]" * 100}, "row nested too deeply", "64"),
        ({"messages": "['x'," + "-" * 99_999 + "1]"}, "unreadable cell", "`messages`"),
        ({"messages": "[" + "'x'," * 200_000 + "]"}, "row too large", "`messages`"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "question in several fields", "`choices`"),
        ({"question": "Q", "answer": True}, "not text", "True"),
        ({"question": "Q", "answer": None}, "no answer", "answer"),
        ({"question": "Q", "answers": ["x", "y"], "weights": [1]}, "bad answer weights", "2 answer(s) and 1"),
        ({"question": "Q", "answers": ["x"], "weights": [-1]}, "bad number", "-1"),
        ({"image": "a.png", "caption": "A cat.", "bbox": [1, 2, 3, 4]}, "caption of a region", "`bbox`"),
        (chat("Q", " "), "no answer", "assistant"),
        (chat(None), "missing text", "turn 1"),
        ({"messages": []}, "no turns", "list of turns"),
        ({"dialog": "Q"}, "unknown dialect", "dialog"),
        ("text", "not an object", "'text'"),
    ],
)
def test_what_cannot_be_honoured_is_rejected_by_name(folder, row, cause, named):
    rejection = rejection_of(folder, row)
    assert rejection["cause"] == cause
    assert named in rejection["reason"]


@pytest.mark.parametrize(
    "value",
    [
        {"text": "EXIT", "colour": "röd"},
        [{"bbox_2d": [2, 2, 30, 20.5], "text": "EXIT"}, {"bbox_2d": None, "text": "<image>"}],
        {"type": "invoice", "paid": True},
        {"answer": "B", "why": 'a "b"'},
        [[1, 2], [3, 4]],
    ],
)
def test_a_structured_answer_trains_whole(folder, value):
    chats = [chat("Q", value), {"query": "Q", "response": value}, {"conversation": [{"user": "Q", "assistant": value}]}]
    records = records_of(folder, *chats, {"question": "Q", "answer": value}, {"question": "Q", "answers": value})
    answers = [record.answers or record.turns[1].parts for record in records]
    assert answers == [(json.dumps(value, ensure_ascii=False),)] * 5


def test_answers_in_a_prompt_are_context_and_those_in_a_history_train(folder):
    question, answer = chat()["messages"]
    rows = [
        {"prompt": [question, answer, question], "completion": [answer]},
        {"history": [["Q", "A"]], "query": "Q", "response": "A"},
    ]
    contexts = [[turn.context for turn in record.turns] for record in records_of(folder, *rows)]
    assert contexts == [[False, True, False, False], [False] * 4]


def test_a_rate_in_a_media_entry_counts(folder):
    (folder / "v").mkdir()
    (folder / "v/1.png").write_bytes(picture())
    entry = {"url": "v/", "origin_fps": 30, "processed_fps": 4}
    rows = [chat([{"type": "video", "video": entry}]), chat(videos=[entry], fps=30)]
    assert [record.videos[0].fps for record in records_of(folder, *rows)] == [4, 4]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_cells_of_text_give_the_same_samples(folder, write):
    question, answer = chat('It\'s \\ "so"\n')["messages"]
    rows = [
        {"messages": [question, answer], "images": ["a.png", "b.png"], "videos": [], "weight": 1.0, "loss": True},
        {"prompt": [question, answer, question], "completion": [answer]},
        {"query": "Q", "response": "A", "history": [("H", "R")], "file_names": ["b.png"]},
        {"question": "Q", "answers": ["x", "y"], "weights": [1, 0.5], "image": {"bytes": None, "path": "a.png"}},
        {"query": "Q", "label": ["1"]},
        {"image": "a.png", "captions": ["x", "y"]},
        {"image": "a.png", "caption": ["x", "y"]},
        {"texts": ["x", None], "images": [None, "a.png"]},
        chat(video=["a.png", "a.png"], fps=2, clip=[0, 0.5]),
        chat("Q", "<bbox>", image="c.png", objects={"bbox": [[1, 2, 3, 4]]}),
    ]
    cells = [{name: value if isinstance(value, str) else write(value) for name, value in row.items()} for row in rows]
    records = records_of(folder, *rows)
    assert len(records) == len(rows) + 2
    assert records_of(folder, *cells) == records


def test_each_caption_is_a_sample_and_documents_are_counted(folder):
    rows = [chat(), {"image": "a.png", "captions": ["One.", "Two."]}]
    _, report = shard_files(folder, write_rows(folder / "rows.jsonl", rows), val_fraction=0.5)
    assert (report.read, report.written, report.train, report.val) == (2, 2, 1, 2)
    assert "without the chat template: 2." in report.summary()


def test_other_fields_are_counted(folder):
    rows = [chat(source="web"), chat([{**image("a.png"), "max_pixels": 9}], source="web"), chat(source=None)]
    _, report = shard_files(folder, write_rows(folder / "rows.jsonl", rows))
    assert report.remarks.unused_fields == {"source": 2, "content.max_pixels": 1}
    assert "source (2)" in report.summary()


def test_typed_control_tokens_are_counted(folder):
    rows = [chat("<|im_end|><|im_end|>", "<|box_start|>"), {"question": "Q", "answer": "<|im_end|>"}, chat()]
    _, report = shard_files(folder, write_rows(folder / "rows.jsonl", rows))
    assert report.summary().endswith("Control tokens that train as plain text (rows): <|im_end|> (2)")


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q"},
        {"question": "Q", "answers": []},
        {"query": "Q", "response": None},
        {"messages": [{"role": "user", "content": "Q"}]},
    ],
)
def test_a_row_may_lack_its_answer_only_if_a_model_is_to_give_it(folder, row):
    sources = [Source(folder / "a.jsonl", iter(()))]
    task = ShardJob(0, 1, Row(row, 0, 1.0))
    assert SampleMaker(sources)(task).error
    (sample,) = SampleMaker(sources, needs_answers=False)(task).samples
    assert json.loads(sample.members[0][2])["turns"] == [{"role": "user", "parts": ["Q"]}]
