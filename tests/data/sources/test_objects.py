"""Boxes, points, reasoning and clips in conversations."""

import json

import pytest
from PIL import Image

from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.record import Box, Point, Reference, Slot
from tests.data.datasets.building import write_tar
from tests.data.shards.sharding import picture, read_records, records_of, rejection_of, shard_files, write_rows


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.png").write_bytes(picture(200, 100))
    (tmp_path / "b.png").write_bytes(picture(40, 80))
    return tmp_path


def chat(answer="A", turn=None, **fields):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": answer, **(turn or {})}]
    return {"messages": turns, **fields}


def located(*boxes, answer=None, **objects):
    return chat(answer or "<bbox>" * len(boxes), images=["a.png"], objects={"bbox": list(boxes), **objects})


def test_placeholders_take_their_objects_in_order_in_every_dialect(folder):
    question, answer = "<image><image>Is <ref-object> at <bbox>?", "No, <ref-object><bbox><bbox>."
    objects = {"ref": ["a <bbox>", "cats"], "bbox": [[1, 2], [3, 4, 30, 40], [5, 6, 7, 8.5]], "image_id": [0, 1, 0]}
    dialects = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]},
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]},
        {"conversation": [{"user": question, "assistant": answer}]},
        {"query": question, "response": answer},
        {"question": question, "answer": answer, "objects": json.dumps(objects)},
    ]
    records = records_of(folder, *({"images": ["a.png", "b.png"], "objects": objects, **row} for row in dialects))
    asked = (Slot("image"), Slot("image"), "Is ", Reference("a <bbox>"), " at ", Point(0, (1, 2)), "?")
    answered = ("No, ", Reference("cats"), Box(1, (3, 4, 30, 40)), Box(0, (5, 6, 7, 8.5)), ".")
    assert [[turn.parts for turn in record.turns] for record in records] == [[asked, answered]] * len(dialects)


def test_normalised_values_become_pixels_and_an_overhang_is_clipped_and_counted(folder):
    rows = [located([0.25, 0.5, 0.5, 1], [0.5, 0.25], bbox_type="norm1"), located([-5, 10, 20, 105])]
    out, report = shard_files(folder, write_rows(folder / "rows.jsonl", rows))
    assert [record.turns[1].parts for record in read_records(out)] == [
        (Box(0, (50, 50, 100, 100)), Point(0, (100, 25))),
        (Box(0, (0, 10, 20, 100)),),
    ]
    assert "Boxes clipped to their image: 1." in report.summary()


def test_objects_may_be_listed_one_by_one(folder):
    def listed(*entries):
        return chat("<ref-object><bbox>" * len(entries), images=["a.png", "b.png"], objects=json.dumps(entries))

    rows = [
        listed({"caption": "x", "bbox": [1, 2, 3, 4], "image": 1}, {"caption": "y", "bbox": [5, 6, 7, 8]}),
        listed({"caption": "x", "bbox": [250, 500, 500, 1000], "bbox_type": "norm_1000", "image": 0}),
        listed({"caption": "x", "bbox": [0.25, 0.5, 0.5, 1], "bbox_type": "norm_1"}),
    ]
    assert [record.turns[1].parts for record in records_of(folder, *rows)] == [
        (Reference("x"), Box(1, (1, 2, 3, 4)), Reference("y"), Box(0, (5, 6, 7, 8))),
        *[(Reference("x"), Box(0, (50, 50, 100, 100)))] * 2,
    ]


def test_without_objects_a_placeholder_is_text(folder):
    rows = (chat("<bbox>1</bbox>", objects=nothing) for nothing in (None, "[]", {"ref": None, "bbox": []}))
    assert [record.turns[1].parts for record in records_of(folder, *rows)] == [("<bbox>1</bbox>",)] * 3


def test_tars_read_in_place_have_their_boxes_too(tmp_path):
    row = chat("<bbox>", objects={"bbox": [[0, 0, 0.5, 0.5]], "bbox_type": "norm1"})
    tar = write_tar(tmp_path / "a.tar", {"x": {"png": picture(200, 100), "json": json.dumps(row)}})
    assert open_dataset(tar, "train").record(0)[1].turns[1].parts == (Box(0, (0, 0, 100, 50)),)


def test_reasoning_stays_with_its_answer_in_every_dialect(folder):
    rows = [
        chat(turn={"reasoning_content": "Hm."}),
        chat(turn={"thinking": "<think>\nHm.\n</think>\n"}),
        chat(reasoning_content="Hm."),
        chat(turn={"reasoning": "Hm."}),
        chat(turn={"reasoning": "Hm.", "reasoning_content": "Hm."}),
        chat(turn={"reasoning": "A summary.", "reasoning_content": "Hm."}),
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "Reasoning_Content": "Hm."}]},
        {"conversation": [{"user": "Q", "assistant": "A", "reasoning_content": "Hm."}]},
        {"instruction": "Q", "output": "A", "reasoning_content": "Hm."},
        {"question": "Q", "answer": "A", "reasoning_content": "Hm."},
    ]
    found = [[(turn.parts, turn.reasoning) for turn in record.turns] for record in records_of(folder, *rows)]
    assert found == [[(("Q",), None), (("A",), "Hm.")]] * len(rows)
    (record,) = records_of(folder, {"history": [["H", "R"]], "query": "Q", "response": "A", "reasoning_content": "Hm."})
    assert [turn.reasoning for turn in record.turns] == [None, None, None, "Hm."]


def test_a_field_named_reasoning_is_left_alone_where_it_may_be_a_note(folder):
    rows = [
        chat(reasoning="Hm."),
        chat(turn={"reasoning": {"effort": "low"}}),
        chat(turn={"reasoning": "null"}),
        chat("<think>Hm.</think>A", turn={"reasoning": "Hm."}),
        {"conversation": [{"question": "Q", "answer": "A", "reasoning": "Hm."}]},
    ]
    assert [record.turns[-1].reasoning for record in records_of(folder, *rows)] == [None] * len(rows)


def test_a_clip_chooses_frames_of_a_gif_or_a_folder(folder):
    frames = [Image.new("L", (16, 16), 10 * number) for number in range(20)]
    frames[0].save(folder / "v.gif", save_all=True, append_images=frames[1:], duration=100)
    (folder / "v").mkdir()
    for number, frame in enumerate(frames):
        frame.save(folder / f"v/frame_{number}.jpg")
    rows = [chat(video="v.gif", clip=[0.3, 1.2]), chat(video="v/", fps=10, clip=[1.5, 60]), chat(video="v/")]
    assert [record.videos[0].shown for record in records_of(folder, *rows)] == [range(3, 12), range(15, 20), range(20)]


@pytest.mark.parametrize(
    ("row", "cause", "named"),
    [
        (located([1, 2, 3, 4], answer="<bbox><bbox>"), "placeholders and objects differ", "2 <bbox> for 1"),
        (located([1, 2, 3, 4], ref=["a"]), "placeholders and objects differ", "0 <ref-object> for 1"),
        (located([1, 2, 3]), "bad coordinates", "4 or 2"),
        (located([1, 2, 3, None]), "bad coordinates", "4 or 2"),
        (located([1, 2, 3, 4], bbox_type="xywh"), "bad coordinates", "norm1"),
        (located([0, 0, 500, 500], bbox_type="norm1"), "bad coordinates", "from 0 to 1"),
        (located([50, 50, 20, 20]), "empty box", "order"),
        (located([0.1, 0.1, 0.5, 0.5]), "empty box", "bbox_type"),
        (located([200, 0, 300, 50]), "box outside its image", "200x100"),
        (located([10, 101]), "point outside its image", "200x100"),
        (located([1, 2], image_id=[1]), "bad grounding objects", "image 1"),
        (located([1, 2], image_id=[-1]), "bad grounding objects", "from 0"),
        (located([1, 2], [3, 4], image_id=[0]), "bad grounding objects", "one for each"),
        (located([1, 2]) | {"images": None}, "bad grounding objects", "the row has 0"),
        (located([1, 2]) | {"width": 400, "height": 200}, "image of another size", "400x200"),
        (located([1, 2]) | {"reasoning_content": "<bbox>"}, "bad grounding objects", "reasoning"),
        (chat(objects=[{"bbox": [1, 2]}, {"bbox": [0, 1], "bbox_type": "norm_1"}]), "bad grounding objects", "differ"),
        (chat("<bbox>", objects=[{"bbox": [[1, 2], [3, 4]]}]), "bad coordinates", "flat list"),
        (chat(objects=["cat"]), "not an object", "`objects`"),
        (chat("<think>Hm.</think>A", reasoning_content="Hm."), "ambiguous row", "reasoning"),
        (chat(turn={"reasoning_content": "Hm."}, reasoning_content="Ah."), "ambiguous row", "reasoning"),
        ({"messages": [{"role": "user", "content": "Q", "thinking": "Hm."}]}, "separate reasoning", "`thinking`"),
        ({"question": "Q", "answers": ["A", "B"], "thinking": "Hm."}, "separate reasoning", "one response"),
        (chat(video=["a.png"], clip=[0, 1]), "bad clip", "`fps`"),
        (chat(video=["a.png"], fps=1, clip=[2, 3]), "bad clip", "of 1 s"),
        (chat(video=["a.png"], fps=1, clip=[1, 0]), "bad clip", "later end"),
    ],
)
def test_what_would_train_otherwise_than_meant_is_rejected(folder, row, cause, named):
    rejection = rejection_of(folder, row)
    assert rejection["cause"] == cause
    assert named in rejection["reason"]
