"""Rows with a chosen and a rejected answer, and the runs that refuse them."""

import csv
import json
from dataclasses import replace

import pyarrow.parquet
import pytest

from megatron_patch import UserError, api
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.record import Box
from megatron_patch.data.shards import format as shard_format
from megatron_patch.data.sources.reading import Columns
from megatron_patch.preference.records import conversations
from megatron_patch.training.engine import Engine
from tests.data.datasets.building import write_tar
from tests.data.shards.sharding import (
    picture,
    read_records,
    read_samples,
    records_of,
    rejection_of,
    shard_files,
    spell,
    write_json,
    write_rows,
)
from tests.support import train


def said(*texts):
    """A user's turn, an assistant's, and so on."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def sides(record):
    """The scored turns are starred."""

    def starred(turn):
        is_scored = turn.role == "assistant" and not turn.context
        return replace(turn, role="*" * is_scored + turn.role[0], parts=(*turn.parts, *(c.name for c in turn.calls)))

    return [spell(replace(side, turns=tuple(map(starred, side.turns)))) for side in conversations(record)]


PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
SAME_PAIR = {
    "trl standard": PAIR | {"images": ["a.png"]},
    "trl": {"prompt": said("Q"), "chosen": [answer("A")], "rejected": [answer("B")], "image": "a.png"},
    "trl, implicit": {"chosen": said("Q", "A"), "rejected": said("Q", "B"), "image": "a.png"},
    "ultrafeedback": {"prompt": "Q", "chosen": said("Q", "A"), "rejected": said("Q", "B"), "image": "a.png"}
    | {"messages": said("Q", "A")},
    "ultrafeedback, rated anew": {"prompt": "Q", "chosen": said("Q", "A"), "rejected": said("Q", "B"), "image": "a.png"}
    | {"messages": said("Q", "C"), "score_chosen": 8.0, "score_rejected": 3.0},
    "hh-rlhf, split": {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " A", "rejected": " B", "image": "a.png"},
    "rlhf-v": {"image": "a.png", "text": json.dumps({"question": "Q", "chosen": "A", "rejected": "B"})},
    "hh-rlhf": {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B", "image": "a.png"},
    "rlaif-v": {"image": {"bytes": None, "path": "a.png"}, "question": "Q", "chosen": "A", "rejected": "B"},
    "llama-factory": {
        "conversations": [{"from": "human", "value": "<image>Q"}],
        "chosen": {"value": "A", "from": "gpt"},
        "rejected": {"value": "B", "from": "gpt"},
        "images": ["a.png"],
    },
    "alpaca": {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B", "images": ["a.png"]},
    "ms-swift": {"messages": said("Q", "A"), "rejected_response": "B", "images": ["a.png"], "margin": 0},
    "ms-swift, listed": {"messages": said("Q", "A"), "rejected_response": [answer("B")], "images": ["a.png"]},
    "ms-swift, padded": {"messages": said("Q", "A"), "rejected_response": "B", "images": ["a.png"]}
    | {"rejected_images": [{"bytes": None, "path": None}]},
    "ms-swift 2": {"query": "Q", "response": "A", "rejected_response": "B", "images": ["a.png"]},
    "ms-swift, whole": {"messages": said("Q", "A"), "rejected_messages": said("Q", "B")}
    | {"images": ["a.png"], "rejected_images": ["a.png"]},
    "openai": {
        "input": {"messages": said([{"type": "image_url", "image_url": {"url": "a.png"}}, {"text": "Q"}]), "tools": []},
        "preferred_output": [answer("A")],
        "non_preferred_output": [answer("B")],
    },
}


def assert_is_the_pair(record):
    assert sides(record) == ["u: [10]Q | *a: A", "u: [10]Q | *a: B"]
    assert (len(record.turns), len(record.images), record.payload.margin) == (1, 1, None)


@pytest.mark.parametrize("row", SAME_PAIR.values(), ids=SAME_PAIR)
def test_every_dialect_gives_the_same_pair(folder, row):
    assert_is_the_pair(*records_of(folder, row))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "rows.parquet")
    assert_is_the_pair(*read_records(shard_files(folder, folder / "rows.parquet")[0]))


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_table_may_mix_them_as_text(folder, write):
    rows = [row for name, row in SAME_PAIR.items() if name != "hh-rlhf"]  # it would have an empty prompt
    with (folder / "rows.csv").open("w") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else write(v) for k, v in row.items()} for row in rows)
    out, report = shard_files(folder, folder / "rows.csv")
    assert f"Pairs: {len(rows)}." in report.summary()
    for record in read_records(out):
        assert_is_the_pair(record)


CALL = {"role": "tool_call", "content": '{"name": "f"}'}
RESULT = {"role": "tool", "content": "<image>"}


@pytest.mark.parametrize(
    ("row", "shared", "chosen", "rejected"),
    [
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, 1, "u: The sky is | *a:  blue.", "black."),
        (PAIR | {"history": [["H", "R"]], "system": "S"}, 4, "s: S | u: H | a: R | u: Q | *a: A", "*a: B"),
        (PAIR | {"chosen": '{"from": "Rome", "value": 1}', "rejected": "[]"}, 1, '"value": 1}', "u: Q | *a: []"),
        (PAIR | {"chosen": {"n": 1.5}, "rejected": 0}, 1, 'u: Q | *a: {"n": 1.5}', "u: Q | *a: 0"),
        (
            {"chosen": said("H", "R", "Q", "A", "U", "C"), "rejected": said("H", "R", "Q", "B")},
            3,
            "u: H | a: R | u: Q | *a: A | u: U | *a: C",
            "u: H | a: R | u: Q | *a: B",
        ),
        (
            {"messages": said("H", "R", "<image>Q", "A"), "images": ["a.png"], "rejected_images": ["b.png"]},
            2,
            "u: H | a: R | u: [10]Q | *a: A",
            "u: H | a: R | u: [20]Q | *a: A",
        ),
        (PAIR | {"image": "a.png", "rejected_image": "b.png"}, 0, "u: [10]Q | *a: A", "u: [20]Q | *a: B"),
        (
            {"messages": said("Q", "A"), "image": "a.png", "rejected_image": "b.png"},
            0,
            "[10]Q | *a: A",
            "[20]Q | *a: A",
        ),
        (
            {"prompt": said("H", "R"), "chosen": said("Q", "A"), "rejected": said("Q", "B")},
            3,
            "u: H | a: R | u: Q | *a: A",
            "u: H | a: R | u: Q | *a: B",
        ),
        (
            {"messages": said("H", "R", "Q", "A"), "images": ["a.png", "b.png"], "rejected_images": ["b.png", "a.png"]},
            0,
            "u: [10][20]H | a: R | u: Q | *a: A",
            "u: [20][10]H | a: R | u: Q | *a: A",
        ),
        (
            {"messages": said("Q", "A"), "videos": [["a.png"]], "rejected_videos": [["b.png"]], "fps": 2},
            0,
            "u: [video 10]Q | *a: A",
            "u: [video 20]Q | *a: A",
        ),
        (
            {"messages": said("H", "R", "Q", "A"), "rejected_messages": said("H", "S", "Q", "B")},
            1,
            "u: H | a: R | u: Q | *a: A",
            "u: H | a: S | u: Q | *a: B",
        ),
        (
            {"messages": [*said("<image>Q"), CALL, RESULT, answer("A")], "rejected_response": "B"}
            | {"images": ["a.png", "b.png"]},
            1,
            "u: [10]Q | *a: f | t: [20] | *a: A",
            "u: [10]Q | *a: B",
        ),
    ],
)
def test_what_is_shared_and_what_is_scored(folder, row, shared, chosen, rejected):
    (record,) = records_of(folder, row)
    first, second = sides(record)
    assert len(record.turns) == shared and first.endswith(chosen) and second.endswith(rejected)


def test_each_side_has_its_tools_and_boxes_and_a_shared_image_is_stored_once(folder):
    row = {"messages": said("<image><image>Q", "<bbox>"), "objects": {"bbox": [[0, 0, 1, 1]], "bbox_type": "norm1"}}
    row |= {"images": ["a.png", "b.png"], "rejected_images": ["c.png", "b.png"], "margin": "0.5"}
    row |= {"tools": [{"name": "f"}], "rejected_tools": '[{"name": "g"}]'}
    out, report = shard_files(folder, write_rows(folder / "rows.jsonl", [row]))
    (record,), (sample,) = read_records(out), read_samples(out)
    chosen, rejected = conversations(record)
    assert len(sample) == 4 and chosen.images[1] == rejected.images[1] and not record.payload.shares_media
    assert [side.turns[-1].parts for side in (chosen, rejected)] == [(Box(0, (0, 0, w, 6)),) for w in (10, 30)]
    assert [json.loads(side.tools[0])["function"]["name"] for side in (chosen, rejected)] == ["f", "g"]
    assert record.payload.margin == 0.5 and "Pairs with a margin: 1." in report.summary()


SWIFT = {"messages": said("Q", "A")}


@pytest.mark.parametrize(
    ("row", "cause", "named"),
    [
        (PAIR | {"rejected": "A"}, "equal answers", "the same"),
        ({"chosen": said("Q", "A"), "rejected": said("Q", "A")}, "equal answers", "the same"),
        (SWIFT | {"images": ["a.png"], "rejected_images": ["./a.png"]}, "equal answers", "the same"),
        (PAIR | {"rejected": ""}, "no answer", "rejected"),
        (PAIR | {"chosen": None, "answer": "C"}, "no answer", "chosen"),
        (PAIR | {"rejected": " "}, "no answer", "rejected side"),
        ({"chosen": said("Q", "A"), "rejected": said("Q", "A", "R", "B")}, "no answer", "chosen side"),
        ({"chosen": "Yes", "rejected": "No"}, "no question", "user turn"),
        ({"ask": "Q", "chosen": "It is A", "rejected": "It is B"}, "no question", "--question '{ask}'"),
        ({"chosen": [answer("A")], "rejected": [answer("B")]}, "no question", "`prompt`"),
        (SWIFT | {"chosen": "A", "rejected": "B"}, "ambiguous row", "ends with an answer"),
        (PAIR | {"chosen": said("Q", "A")}, "ambiguous row", "only one answer"),
        (SWIFT | {"rejected_messages": said("Q", "B"), "rejected_response": "C"}, "ambiguous row", "one form"),
        (SWIFT | {"rejected_messages": said("Q", "B"), "images": ["a.png"]}, "bad pair", "`rejected_images`"),
        (SWIFT | {"rejected_messages": said("Q", "B"), "tools": [{"name": "f"}]}, "bad pair", "`rejected_tools`"),
        (PAIR | {"chosen": [answer("A", loss_scale=2)]}, "loss flags or weights", "pair"),
        (PAIR | {"margin": float("inf")}, "bad number", "`margin`"),
        (PAIR | {"chosen": {"from": "narrator", "value": "A"}}, "unknown role", "narrator"),
        ({"chosen": said("Q", "A"), "rejected": said("Q", "B"), "history": [["H", "R"]]}, "ambiguous row", "`history`"),
        ({"prompt": said("R"), "chosen": said("Q", "A"), "rejected": said("Q", "B")}, "ambiguous row", "has another"),
        (PAIR | {"chosen": {"content": "A", "score": 1}}, "ambiguous row", "`content`"),
        (PAIR | {"chosen": {"messages": said("Q", "A")}}, "ambiguous row", "`messages`"),
        (PAIR | {"image": "a.png", "rejected_image_path": "b.png"}, "bad pair", "`rejected_image_path`"),
        (PAIR | {"rejected_system": "S"}, "bad pair", "`rejected_system`"),
        (PAIR | {"choices": ["x"]}, "question in several fields", "`choices`"),
        (PAIR | {"reasoning_content": "Hm."}, "separate reasoning", "`reasoning_content`"),
        ({"prompt": "Q", "completion": "A", "label": True}, "preference data", "KTO"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "preference data", "KTO"),
        (SWIFT | {"kto_tag": True}, "preference data", "KTO"),
        (SWIFT | {"teacher_prompt": "Q, and a hint"}, "distillation", "`teacher_prompt`"),
        ({"prompt": "Q", "teacher_logprobs": [-1.0]}, "distillation", "`teacher_logprobs`"),
        ({"prompt": said("Q"), "reward_model": {"ground_truth": "A"}}, "unknown dialect", "GRPO"),
        ({"messages": said("Q")}, "no answer", "GRPO"),
        ({"prompt": "Q", "completions": ["A"], "labels": [True]}, "unknown dialect", "reward model"),
    ],
)
def test_what_is_no_sound_pair_is_rejected(folder, row, cause, named):
    rejection = rejection_of(folder, row)
    assert rejection["cause"] == cause and named in rejection["reason"]


def test_options_name_its_question_image_and_system_prompt(folder):
    row = {"ask": "Q", "photo": "a.png", "chosen": "A", "rejected": "B", "margin": 1, "tools": [{"name": "f"}]}
    (record,) = records_of(folder, row, columns=Columns("{ask}?", None, ("photo",), "S"))
    assert sides(record)[1] == "s: S | u: [10]Q? | *a: B" and record.payload.margin == 1 and record.tools


def test_a_meta_file_lists_pairs(folder):
    write_rows(folder / "mmpr.jsonl", [{"image": ["a.png"], "question": "Q", "chosen": "A", "rejected": "B"}])
    meta = write_json(folder / "meta.json", {"x": {"root": ".", "annotation": "mmpr.jsonl", "max_dynamic_patch": 2}})
    (record,) = read_records(shard_files(folder, meta)[0])
    assert_is_the_pair(record)
    assert conversations(record)[1].settings.max_tiles == 2


def test_llama_factorys_listing_names_the_columns(folder):
    rows = write_rows(folder / "rows.json", [{"Ask": "Q", "good": "A", "chosen": "B", "pics": ["a.png"]}])
    columns = {"prompt": "Ask", "chosen": "good", "rejected": "chosen", "images": "pics"}
    listing = {"x": {"file_name": "rows.json", "ranking": True, "columns": columns}, "y": {"hf_hub_url": "a/b"}}
    write_json(folder / "dataset_info.json", listing)
    for given in (rows, folder):
        assert_is_the_pair(*read_records(shard_files(folder, given)[0]))


def test_tars_are_read_in_place(tmp_path):
    swift = SWIFT | {"images": ["0.png"], "rejected_images": ["1.png"]}
    samples = {
        "a": {"json": PAIR, "png": picture(10)},
        "b": {"json": swift, "0.png": picture(10), "1.png": picture(20)},
    }
    dataset = require_dataset(str(write_tar(tmp_path / "a.tar", samples)), "train")
    assert_is_the_pair(dataset.record(0)[1])
    _, rejected = conversations(dataset.record(1)[1])
    assert dataset.members(1)[rejected.images[0].member] == picture(20) and list(dataset.kinds()) == ["pair"]


@pytest.mark.parametrize("images", [["a.png", "b.png", "c.png"], [None] * 3])
def test_the_pairs_of_a_prompt_are_held_out_together(folder, images):
    rows = [PAIR | {"prompt": f"Q{n % 3}", "rejected": f"B{n}", "image": images[n % 3]} for n in range(12)]
    out, _ = shard_files(folder, write_rows(folder / "rows.jsonl", rows), val_fraction=0.3)
    trained, held_out = ({record.turns for record in read_records(out, split)} for split in ("train", "val"))
    assert (len(trained), len(held_out)) == (2, 1)


def test_a_release_that_reads_up_to_format_3_refuses_them(folder, monkeypatch):
    out, _ = shard_files(folder, write_rows(folder / "rows.jsonl", [PAIR]))
    monkeypatch.setattr(shard_format, "FORMAT_VERSION", 3)
    with pytest.raises(UserError, match=r"has shard format 4.*Upgrade"):
        require_dataset(str(out), "train")


@pytest.fixture
def data(folder, monkeypatch):
    monkeypatch.setattr(Engine, "__init__", lambda *_, **__: pytest.fail("the model was built"))
    for name, rows in {"pairs": [PAIR], "chats": [SWIFT], "mixed": [SWIFT] * 41 + [PAIR, SWIFT]}.items():
        write_rows(folder / f"{name}.jsonl", rows)
    return folder


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("{0}/mixed.jsonl", "", r"pairs, such as mixed.jsonl row 42.*Set train.task=preference"),
        ("[{0}/chats.jsonl,{0}/pairs.jsonl]", "", "Set train.task=preference"),
        ("{0}/chats.jsonl", "data.val_path={0}/pairs.jsonl", "Set train.task=preference"),
        ("{0}/chats.jsonl", "train.task=preference", r"only pairs.*chats.jsonl row 1.*Set train.task=chat"),
    ],
)
def test_a_run_refuses_the_other_kind_before_it_builds_a_model(data, noisy_models, path, settings, message):
    with pytest.raises(UserError, match=message):
        train(noisy_models("qwen2_vl"), path.format(data), data / "run", "train.steps=1 " + settings.format(data))


def test_so_do_evaluate_and_open_loader(data, noisy_models):
    with pytest.raises(UserError, match=r"pairs.jsonl row 1.*Set train.task=preference"):
        api.open_loader(shard_files(data, data / "pairs.jsonl")[0], noisy_models("qwen2_vl"))
    with pytest.raises(UserError, match=r"mixed.jsonl row 42.*Set train.task=preference"):
        api.evaluate(noisy_models("qwen2_vl"), data=str(data / "mixed.jsonl"))
