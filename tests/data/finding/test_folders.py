"""Datasets as they lie, in folders and on the hub, and the split that each row goes to."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from megatron_patch.config.data import DataConfig
from megatron_patch.data.listing import listed_in
from megatron_patch.data.run_shards import run_dataset
from megatron_patch.data.sources.reading import Columns
from megatron_patch.errors import UserError
from tests import hub as stand_in
from tests.data.shards.sharding import picture, read_records, read_rejections, shard_files, spell, write_rows


def lay_out(root, files):
    """A list is rows, of which a string is the text of one."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        rows = (
            [{"text": row} if isinstance(row, str) else row for row in content] if isinstance(content, list) else None
        )
        if rows is None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        elif path.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        elif path.suffix == ".arrow":
            table = pyarrow.Table.from_pylist(rows)
            with pyarrow.ipc.new_stream(path, table.schema) as writer:
                writer.write(table)
        else:
            write_rows(path, rows)
    return root


def texts(shards):
    """As `a b | c | d`, for train, val and test."""
    splits = (read_records(shards, split) for split in ("train", "val", "test"))
    return " | ".join(" ".join(spell(each).removeprefix("assistant: ") for each in split) for split in splits)


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def shard(files, *inputs, **options):
        lay_out(tmp_path / "d", files)
        out, shard.report = shard_files(tmp_path, *(inputs or ["d"]), **options)
        assert shard.report.read == shard.report.written + shard.report.rejected
        shard.out = out
        return texts(out)

    return shard


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        ("x/en/a.jsonl x/de/a.jsonl x/de/b.jsonl", "en/a.jsonl de/a.jsonl b.jsonl"),
        ("x/en x/de", "en/a.jsonl de/a.jsonl b.jsonl"),
        ("x/en/a.jsonl y/en/a.jsonl x/de/a.jsonl", "x/en/a.jsonl y/en/a.jsonl de/a.jsonl"),
        ("x/en/a.jsonl x/de/a.jsonl y", "x/en/a.jsonl de/a.jsonl en/a.jsonl"),
        ("a.jsonl x/en/a.jsonl", "a.jsonl en/a.jsonl"),
        ("meta.json", "en/a.jsonl de/a.jsonl b.jsonl b.jsonl"),
    ],
)
def test_files_of_one_name_get_as_much_of_their_path_as_tells_them_apart(inputs, names, tmp_path):
    files = ("x/en/a.jsonl", "x/de/a.jsonl", "x/de/b.jsonl", "y/en/a.jsonl", "a.jsonl")
    meta = {f"set{number}": {"annotation": files[index]} for number, index in enumerate((0, 1, 2, 2))}
    lay_out(tmp_path, {name: ["a"] for name in files} | {"meta.json": json.dumps(meta)})
    out, _ = shard_files(tmp_path, *(tmp_path / each for each in inputs.split()))
    assert [record.source for record in read_records(out, "train")] == names.split()


def saved(rows, split=None):
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_split": split}
    files = {"state.json": json.dumps(state), "dataset_info.json": "{}"}
    return files | {"data-00000-of-00001.arrow": rows, "cache-1f.arrow": ["cached"]}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


CARD = """---
configs:
- config_name: charts
  data_files:
  - {split: train, path: charts/a-*}
  - {split: validation, path: [charts/b.jsonl]}
  - {split: extra, path: charts/c.jsonl}
- config_name: maps
  data_dir: maps
---
"""
MARKED = {"r.jsonl": ["a", "x", {"text": "c", "split": "test"}, *({"text": t, "split": "val"} for t in "by")]}
CARDED = {"README.md": CARD, "charts/a-0.parquet": ["a"], "charts/b.jsonl": ["b"], "charts/c.jsonl": ["c"]}
CARDED |= {"maps/train.jsonl": ["m"], "maps/test.jsonl": ["t"], "load.py": "raise SystemExit"}


@pytest.mark.parametrize(
    ("files", "inputs", "expected"),
    [
        ({"train.json": ["a"], "VAL.json": ["b"]}, ["d/train.json", "d/VAL.json"], "a | b | "),
        ({"validation-00000-of-00001.parquet": ["b"]}, ["d/validation-00000-of-00001.parquet"], " | b | "),
        (
            {"latest.jsonl": ["a"], "qa_dev2.jsonl": ["b"], "x.eval.jsonl": ["c"], "trainval.json": ["d"]},
            [],
            "a d | b | c",
        ),
        ({"r.jsonl": ["a", {"text": "b", "Split": " Valid"}, {"text": "c", "split": "testA"}]}, [], "a | b | c"),
        ({"r.jsonl": [{"text": "a", "split": "restval"}]}, [], "a |  | "),
        ({"test.jsonl": [{"text": "b", "split": "val"}, {"text": "c", "split": "train"}]}, [], " | b | c"),
        ({"train/0.json": ["a"], "val/x/0.json": ["b"], "train/test.json": ["c"]}, [], "a | b | c"),
        ({"val/0.json": ["b"]}, ["d/val/0.json"], " | b | "),
        ({"val/0.json": ["b"]}, ["d/val"], " | b | "),
        ({"dev/0.json": ["a"], "test_runs/0.json": ["b"]}, ["d/dev/0.json", "d/test_runs"], "a b |  | "),
        (
            {"qa_train/x/0.json": ["a"], "qa_dev/x/0.json": ["b"]},
            ["d/qa_train/x/0.json", "d/qa_dev/x/0.json"],
            "a | b | ",
        ),
        ({"train/0.jsonl": ["a"], "test/0.jsonl": ["c"], "test/1.json": ["x"]}, ["d/**/*.jsonl"], "a |  | c"),
        ({"r.json": '{"test": [{"text": "c"}]}'}, ["d/r.json"], " |  | c"),
        ({"r.json": '{"dataset_split": "val", "data": [{"text": "b"}]}'}, ["d/r.json"], " | b | "),
        (
            {
                "m.json": '{"x": {"annotation": "x.jsonl"}, "y": {"annotation": "y_val.jsonl"}}',
                "x.jsonl": ["a"],
                "y_val.jsonl": ["b"],
            },
            [],
            "a | b | ",
        ),
        ({"train.jsonl": ["a", "b"], "train2.jsonl": ["x"], "val.jsonl": ["c", "d", "x"]}, ["d#2"], "a b | c d | "),
        ({"train.jsonl": ["a"], "val.jsonl": ["b"]}, ["d#split=validation"], " | b | "),
        ({"train.jsonl": ["a"], "val.jsonl": ["b"]}, ["d#split=val#as=train"], "b |  | "),
        ({"r#1.jsonl": ["a", "b"]}, ["d/r#1.jsonl#1"], "a |  | "),
        (
            {
                "a.txt": "a",
                "README.md": "x",
                ".hidden/x.json": ["x"],
                "run/run.json": "{}",
                "run/config.yaml": "",
                "run/x.json": ["x"],
            },
            [],
            "a |  | ",
        ),
        (saved(["b"], "validation"), [], " | b | "),
        (
            {"dataset_dict.json": "{}", **under("train", saved(["a"], "test")), **under("test", saved(["c"], "train"))},
            [],
            "a |  | c",
        ),
        (CARDED, ["d#config=charts"], "a | b | "),
        (CARDED, ["d/charts/*.jsonl"], "c | b | "),
        (CARDED, ["d/charts/b.jsonl"], " | b | "),
        ({"train.jsonl": ["a"], "test.jsonl": ["c"], "all.jsonl": ["a", "c"], "labels.json": "{}"}, [], "a |  | c"),
        (under("validation", saved(["b"], "train[80%:]")), [], " | b | "),
        (
            {f"{name}-00000-of-00001.parquet": [name] for name in ("train_a", "train_b")},
            ["d#split=train_b"],
            "train_b |  | ",
        ),
        ({"Training/p/0.json": ["a"], "Dev/p/train.json": ["b"]}, ["d/Training/p", "d/Dev/p"], "a | b | "),
        ({"val.json": '{"x": {"annotation": "train.jsonl"}}', "train.jsonl": ["b"]}, ["d/val.json"], " | b | "),
        (MARKED, ["d/r.jsonl#split=test"], " |  | c"),
        (MARKED, ["d/r.jsonl#split=train#as=train"], "a x |  | "),
        (MARKED, ["d/r.jsonl#split=held-out#1"], " | b | "),
        ({"train.csv": "question,answer\nQ,A\n", "test.csv": "question,answer\nQ,\n"}, [], "user: Q |  | "),
        (CARDED, ["d#config=charts#split=extra"], "c |  | "),
        (CARDED, ["d#config=maps"], "m |  | t"),
    ],
)
def test_each_row_goes_to_the_split_that_is_stated(sharded, files, inputs, expected):
    assert sharded(files, *inputs) == expected


def test_the_report_says_what_went_where_and_counts_the_overlap(sharded):
    asked = [{"question": question, "answer": "A", "image": image} for question, image in ("xp", "yp", "xq")]
    files = {"p": picture(10), "q": picture(20), "train.jsonl": [asked[0], {"text": "t", "split": "test"}]}
    sharded(files | {"val.jsonl": [row | {"id": 7} for row in asked]})
    lines = sharded.report.summary().splitlines()
    assert lines[2:] == [
        "  To train: 1 row(s) of train.jsonl, by name.",
        "  To test: 1 row(s) of train.jsonl, by the rows' `split`, 'test'.",
        "  To val: 3 row(s) of val.jsonl, by name.",
        "Overlap: 1 of 3 val rows also occur in training, and 2 show an image or video that does.",
        "Documents, which train whole and without the chat template: 1.",
    ]
    sharded({}, split="train")
    assert (sharded.report.train, sharded.report.val, sharded.report.test) == (5, 0, 0)


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({"train_val.json": ["a"]}, "d", "unclear split.*train_val.json#as=train"),
        ({"r.jsonl": ["a"], "r.parquet": ["a"]}, "d", "r.jsonl and r.parquet may hold the same rows"),
        ({"1.png": picture(), "1.json": '{"split": "test"}'}, "d", "1.json, is not read.*metadata.jsonl"),
        ({"load.py": "", "images.zip": ""}, "d", "script is never run"),
        ({"r.jsonl": ["a"]}, "d/*.json", "holds no JSON"),
        ({"r.jsonl": ["a"]}, "d#split=val", "no rows .rows of other splits"),
        ({"r.jsonl": ["a"]}, "d#rows=1", "Give #N"),
        (CARDED, "d", "configs .charts, maps"),
        ({"README.md": "---\nconfigs: [1]\n---\n", "r.jsonl": ["a"]}, "d", "`configs` of .* cannot be read"),
    ],
)
def test_what_is_ambiguous_is_refused(sharded, files, given, message):
    with pytest.raises(UserError, match=message):
        sharded(files, given)


def test_image_folders(sharded):
    images = {"train/test_tube/1.png": picture(10), "test/cat/2.png": picture(20)}
    assert sharded(images | {"train/test_tube/1.txt": "a\n", "test/cat/2.txt": "c"}) == "[10]a |  | [20]c"
    sharded({}, columns=Columns("What?", "{label}"))
    assert [each.answers or each.turns[-1].parts for each in read_records(sharded.out)] == [("test_tube",)]
    listed = "file_name,text\ntrain/test_tube/1.png,x\ntest/cat/2.png,z\n"
    assert sharded({"metadata.csv": listed}) == "[10]x |  | [20]z"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train/1 cat/2 test_tube/3", [["cat", "test_tube", "train"], []]),
        ("cat/train/1 cat/test/2", [["cat"], ["cat"]]),
        ("cat/9test3kQ cat/test_1", [["cat"], ["cat"]]),
    ],
)
def test_classes_are_told_from_splits(sharded, names, expected):
    sharded({f"{name}.png": picture(10 + len(name)) for name in names.split()}, columns=Columns("What?", "{label}"))
    assert [
        [each.turns[-1].parts[0] for each in read_records(sharded.out, split)] for split in ("train", "test")
    ] == expected


def test_the_rows_of_metadata_and_of_coco_go_where_their_images_do(sharded):
    card = "---\nconfigs:\n- data_files: [{split: train, path: x/*}, {split: test, path: y/*}]\n---\n"
    files = {"x/1.png": picture(10), "y/2.png": picture(20), "README.md": card}
    assert sharded(files | {"metadata.csv": "image_file_name,text\nx/1.png,a\ny/2.png,c\n"}) == "[10]a |  | [20]c"
    coco = {
        "images": [{"id": 1, "file_name": "x/1.png", "split": "val"}],
        "annotations": [{"image_id": 1, "caption": "b"}],
    }
    assert sharded({"coco.json": json.dumps(coco)}, "d/coco.json") == " | [10]b | "


@pytest.mark.parametrize("answer", ["a", "{a: >5}"])
def test_a_column_that_would_stay_unfilled_is_refused(sharded, answer):
    with pytest.raises(UserError, match="would not fill it in"):
        sharded({"r.jsonl": [{"a": "1"}]}, columns=Columns("Q", answer))
    assert sharded({}, columns=Columns(r"\nabla f?\n{ a }", "{a}")) == "user: \\nabla f?\n1 | assistant: 1 |  | "


def test_media_paths_may_start_from_the_folder_that_was_given(sharded):
    assert sharded({"i/1.png": picture(10), "notes/r.jsonl": [{"image": "i/1.png", "caption": "a"}]}) == "[10]a |  | "
    assert read_records(sharded.out)[0].source == "notes/r.jsonl"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.give = lambda files, branch="main": hub.push(
            "own/set", lay_out(tmp_path / f"pushed{len(hub.commits)}", files), branch, "**/*"
        )
        yield hub


def test_a_hub_dataset_by_config_split_revision_and_path(sharded, hub):
    hub.give(CARDED)
    hub.give({"default/train/0000.parquet": ["p"], "other/train/0000.parquet": ["x"]}, "refs/convert/parquet")
    assert sharded({}, "hf://datasets/own/set#config=charts#split=validation") == " | b | "
    downloaded = {request.split("/", 6)[-1] for request in hub.take_requests() if "/resolve/" in request}
    assert downloaded == {"README.md", "charts/b.jsonl"}
    assert sharded({}, "hf://datasets/own/set/charts/*.jsonl") == "c | b | "
    assert sharded({}, "hf://datasets/own/set@refs/convert/parquet#config=default") == "p |  | "
    for address, message in {
        "own/none": "no such dataset",
        "own/set@old": "no such branch",
        "set": "OWNER/NAME",
    }.items():
        with pytest.raises(UserError, match=message):
            sharded({}, f"hf://datasets/{address}")


def test_a_hub_dataset_names_no_file_outside_its_download(sharded, hub, tmp_path):
    own = lay_out(tmp_path, {"private.png": picture(30), "mine/1.png": picture(20), "private.jsonl": ["x"]})
    outside = ["private.png", str(own / "private.png"), f"file://{own}/private.png", "../" * 4 + "private.png"]
    rows = [{"image": name, "caption": "a"} for name in ("i/0.png", "1.png", "../private.png", *outside)]
    hub.give({"r.jsonl": rows, "i/0.png": picture(10)})
    assert sharded({}, "hf://datasets/own/set", max_rejected=1) == "[10]a |  | "
    assert all("may name no other file" in each["reason"] for each in read_rejections(sharded.out))
    assert sharded({}, "hf://datasets/own/set", max_rejected=1, media_roots=[own / "mine"]) == "[10]a [20]a |  | "
    hub.give({"meta.json": json.dumps({"x": {"annotation": str(own / "private.jsonl")}})}, "meta")
    with pytest.raises(UserError, match="outside the download"):
        sharded({}, "hf://datasets/own/set@meta")


def test_a_run_keeps_its_commit_and_resumes_without_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_patch.data.shards.write.available_cores", lambda: 0)
    hub.give({"r.jsonl": ["a"]})
    (listed,), stamps = listed_in(DataConfig("hf://datasets/own/set")), []
    run_dataset(listed, tmp_path / "shards", None, stamps.append, resuming=False)
    hub.give({"r.jsonl": ["changed"]})
    stand_in.as_new_process(monkeypatch, tmp_path / "another cache")
    hub.take_requests()
    run_dataset(listed, tmp_path / "shards", stamps[0], stamps.append, resuming=True)
    assert hub.take_requests() == []
    run_dataset(listed, tmp_path / "lost", stamps[0], stamps.append, resuming=True)
    assert texts(tmp_path / "lost") == "a |  | "
