import gzip
import io
import json
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_patch.data.sources import batches, json_files
from megatron_patch.data.sources.json_files import JsonStream
from megatron_patch.errors import UserError
from tests.data.shards.sharding import (
    GOOD_ROW,
    add_pictures,
    picture,
    read_records,
    read_rejections,
    read_samples,
    shard_files,
    spell,
    write_rows,
)

ROWS = [{"question": "Où\u2028?", "answer": "Là"}, {"question": "Q2", "answer": "2.50"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LIST = json.dumps(ROWS, indent=2, ensure_ascii=False)


def write(path, content):
    content = json.dumps(content) if isinstance(content, dict) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", LIST),
        ("a.json", "\ufeff\r\n" + LIST.replace("\n", "\r\n")),
        ("a.jsonl", LINES.rstrip()),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n \r\n")),
        ("a.jsonl", LINES.replace("{", "\ufeff{")),
        ("a.jsonl", LINES.replace('"2.50"', "2.50")),
        ("a.json", LINES),
        ("a.jsonl", LIST),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.json", {"version": 1, "tags": ["x"], "data": ROWS}),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_every_layout_gives_the_same_samples(tmp_path, name, content):
    out, _ = shard_files(tmp_path, write(tmp_path / name, content))
    found = [(record.row, spell(record), record.answers) for record in read_records(out)]
    assert found == [(1, "user: Où\u2028?", ("Là",)), (2, "user: Q2", ("2.50",))]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=90),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(JSON_VALUES, max_size=12), st.integers(1, 200), st.sampled_from([None, 1]))
def test_the_stream_agrees_with_json_wherever_reads_end(values, block, indent):
    with mock.patch.object(json_files, "_BLOCK", block):
        stream = JsonStream(Path("a.json"), io.StringIO(json.dumps(values, indent=indent)))
        assert [stream.value()[0] for _ in stream.elements()] == values


def test_a_list_is_not_read_ahead():
    text = io.StringIO(json.dumps([GOOD_ROW] * 50_000))
    stream = JsonStream(Path("a.json"), text)
    next(stream.elements())
    assert stream.value()[0] == GOOD_ROW
    assert text.tell() < len(text.getvalue()) / 20


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "invalid JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "not UTF-8"),
        (b'{"text": "x", "text": "y"}', "ambiguous row"),
        (b'{"text": ' + b"9" * 5000 + b"}", "invalid JSON"),
        (b'{"text": "x", "meta": ' + b"[" * 64 + b"]" * 64 + b"}", "row nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_costs_only_its_row(tmp_path, line, cause):
    path = write(tmp_path / "a.jsonl", LINES.encode() + b"\n" + line + b"\n" + LINES.encode())
    out, report = shard_files(tmp_path, path, max_rejected=1)
    assert (report.read, report.written) == (5, 4)
    assert [(r["row"], r["line"], r["cause"]) for r in read_rejections(out)] == [(3, 4, cause)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "", "a.json is empty"),
        ("a.json", "[ ]", "a.json is empty"),
        ("a.jsonl", "\n\n", "a.jsonl is empty"),
        ("a.txt", "\n", "a.txt is empty"),
        ("a.json", LIST[:-2], "line 9.*may be cut off"),
        ("a.json", LIST.replace('"Q2",', '"Q2"'), "line 8.*Expecting ','"),
        ("a.json", LIST.encode("utf-16"), "Save the file as UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "Cannot read"),
        ("a.json", {"data": ROWS, "test": ROWS}, "under data and test"),
        ("a.json", {"system": "S", "data": ROWS}, "`system` once for all its rows"),
        ("a.json", {"mllm": {"file_name": "a.json"}}, "no rows in a known dialect.*mllm"),
        ("a.txt", LINES, "looks like JSON"),
        ("a.json", "// Rows\n" + LIST, "line 1.*no title, comment"),
        ("a.json", LIST.replace('"2.50"', '"2.50",'), "line 9.*trailing comma"),
        ("a.xlsx", "PK", "Save it as CSV"),
        ("a.csv", "image,caption", "a.csv is empty"),
        ("a.tsv", "\n", "a.tsv is empty"),
        ("a.arrow", "", "as Arrow"),
        ("a.arrow", "ARROW1 and no more", "as Arrow"),
        ("a.parquet", "PAR1", "as Parquet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_message(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        shard_files(tmp_path, write(tmp_path / name, content))
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [name]


def test_a_title_costs_only_its_line_whatever_the_case_of_the_suffix(tmp_path):
    out, report = shard_files(tmp_path, write(tmp_path / "a.JSONL", "My rows\n" + LINES), max_rejected=1)
    assert report.written == 2
    assert "no title" in read_rejections(out)[0]["reason"]


def test_lines_in_another_encoding_are_all_rejected(tmp_path):
    with pytest.raises(UserError, match=r"(?s)No row is usable.*Save the file as UTF-8"):
        shard_files(tmp_path, write(tmp_path / "a.jsonl", LINES.encode("utf-16")))


def test_a_missing_or_repeated_input(tmp_path):
    path = write(tmp_path / "train.json", LIST)
    with pytest.raises(UserError, match=r"trian\.json does not exist\. Did you mean train\.json"):
        shard_files(tmp_path, tmp_path / "trian.json")
    with pytest.raises(UserError, match="given twice"):
        shard_files(tmp_path, path, path)


def test_the_fields_around_a_list_of_rows_are_not_a_row(tmp_path):
    out, _ = shard_files(tmp_path, write(tmp_path / "a.json", {"content": "My dataset", "data": ROWS}))
    assert [record.answers for record in read_records(out)] == [("Là",), ("2.50",)]
    with pytest.raises(UserError, match="`question` once for all its rows"):
        shard_files(tmp_path, write(tmp_path / "a.json", {"question": "Q", "data": [{"text": "A"}]}))


def test_a_text_file_is_one_literal_document(tmp_path):
    out, _ = shard_files(tmp_path, write(tmp_path / "a.txt", "\ufeff  The <video> tag.\r\n\r\nEnd.\r\n"))
    assert [(r.kind, spell(r)) for r in read_records(out)] == [("document", "assistant:   The <video> tag.\n\nEnd.\n")]


def test_parquet_with_embedded_images(tmp_path, monkeypatch):
    turns = [{"user": "Q", "assistant": "A"}]
    images = [[{"bytes": picture(10), "path": "gone.png"}], [], [{"bytes": picture(20), "path": None}]]
    images += [[{"bytes": b"junk", "path": None}], [{"bytes": bytes(12_000), "path": None}]]
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"images": images, "texts": [turns] * 5}), path, row_group_size=3)
    monkeypatch.setattr(batches, "MAX_ROW_SIZE", 10_000)
    out, report = shard_files(tmp_path, path, max_rejected=1)
    assert [spell(r) for r in read_records(out)] == [f"user: {image}Q | assistant: A" for image in ("[10]", "", "[20]")]
    assert read_samples(out)[0]["image0.png"] == picture(10)
    assert report.causes == {"media that is not an image in a supported format": 1, "row too large": 1}


@pytest.mark.parametrize(
    ("column", "feature", "expected"),
    [
        (pyarrow.array([1]), {"_type": "ClassLabel", "names": ["no", "yes"]}, ("yes",)),
        (
            pyarrow.array([[1, 0]]),
            {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["n", "y"]}},
            ("y", "n"),
        ),
        (pyarrow.array([1]), {"_type": "Value", "dtype": "int64"}, ("1",)),
        (pyarrow.array([0.1], pyarrow.float32()), {}, ("0.1",)),
    ],
)
def test_parquet_answers_mean_what_their_author_wrote(tmp_path, column, feature, expected):
    columns = {"question": ["Q"], "answer": column, "made": pyarrow.array([1], pyarrow.timestamp("ns"))}
    described = {"huggingface": json.dumps({"info": {"features": {"answer": feature}}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=described), tmp_path / "a.parquet")
    (record,) = read_records(shard_files(tmp_path, tmp_path / "a.parquet")[0])
    assert record.answers == expected


def test_coco_captions_in_the_official_layout(tmp_path):
    add_pictures(tmp_path / "train2017")
    (tmp_path / "annotations").mkdir()
    coco = {
        "annotations": [{"id": i, "image_id": image, "caption": f"C{i}"} for i, image in enumerate((2, 9, 1.0, 2))],
        "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}],
    }
    path = write(tmp_path / "annotations/captions_train2017.json", coco)
    out, _ = shard_files(tmp_path, path, max_rejected=1)
    assert [spell(r) for r in read_records(out)] == ["assistant: [20]C0", "assistant: [10]C2", "assistant: [20]C3"]
    assert [(r["id"], r["cause"]) for r in read_rejections(out)] == [("1", "missing media")]
    coco["images"][1]["id"] = 1
    with pytest.raises(UserError, match="two entries of `images` have the id 1"):
        shard_files(tmp_path, write(path, coco))


def test_vqav2_is_joined_by_question_id(tmp_path):
    (tmp_path / "val2014").mkdir()
    (tmp_path / "val2014/COCO_val2014_000000000042.jpg").write_bytes(picture(10))
    asked = [{"question_id": i, "image_id": 42, "question": f"Q{i}"} for i in (1, 2, 3)]
    answered = [{"question_id": i, "answers": [{"answer": f"A{i}"}]} for i in (4, 2, 1)]
    questions = tmp_path / "v2_OpenEnded_mscoco_val2014_questions.json"
    write(questions, {"data_subtype": "val2014", "questions": asked})
    with pytest.raises(UserError, match="Give its annotations file"):
        shard_files(tmp_path, questions)
    answers = tmp_path / "v2_mscoco_val2014_annotations.json"
    write(answers, {"data_subtype": "val2014", "annotations": answered})
    for inputs in ([questions], [answers], [answers, questions]):
        out, _ = shard_files(tmp_path, *inputs, max_rejected=1)
        found = [(spell(record), record.answers) for record in read_records(out, "val")]
        assert found == [("user: [10]Q1", ("A1",)), ("user: [10]Q2", ("A2",))]
        assert [(r["id"], r["cause"]) for r in read_rejections(out)] == [("3", "no answer"), ("4", "no question")]


def test_an_internvl_meta_file_gives_each_file_its_root(tmp_path):
    meta = {}
    for name, width in (("one", 10), ("two", 20)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.png").write_bytes(picture(width))
        write_rows(tmp_path / f"{name}.jsonl", [{"image": "x.png", **GOOD_ROW}])
        meta[name] = {"root": name, "annotation": f"{name}.jsonl", "data_augment": False, "repeat_time": 1}
    out, _ = shard_files(tmp_path, write(tmp_path / "meta.json", meta))
    assert [(r.source, r.images[0].width) for r in read_records(out)] == [("one.jsonl", 10), ("two.jsonl", 20)]
