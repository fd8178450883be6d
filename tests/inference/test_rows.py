"""Rows, references and scores. The answers are dictated here; test_answers.py has real ones."""

import base64
import json
import os
import re
from types import SimpleNamespace

import pytest
import torch

from megatron_patch.errors import UserError
from megatron_patch.inference.chat_model import ChatModel
from megatron_patch.inference.outputs import json_lines
from megatron_patch.inference.vqa import vqa_accuracy
from tests.data.samples import exchange, picture, shard, tiny_folder
from tests.inference.peers import read_lines
from tests.inspection.pages import write_rows


@pytest.fixture
def dictate(command, monkeypatch, tmp_path):
    """Gives what was printed, the lines, and the prompts as text."""
    picture(560, 280).save(tmp_path / "a.png")
    picture(56, 56, seed=1).save(tmp_path / "b.png")

    def run(data, answers, *arguments, model=None):
        waiting, prompts = iter(answers), []

        def dictating(chat):
            tokenizer = chat.inputs.tokenizer

            def generate(input_ids, attention_mask, **_):
                for ids, mask in zip(input_ids, attention_mask, strict=True):
                    prompts.append(
                        re.sub(r"<\|vision_start.*?vision_end\|>", "<image>", tokenizer.decode(ids[mask > 0]))
                    )
                texts = [next(waiting) for _ in input_ids]
                if KeyboardInterrupt in texts:
                    raise KeyboardInterrupt
                written = tokenizer([f"{text}<|im_end|>" for text in texts], padding=True, return_tensors="pt")
                return torch.cat([input_ids, written["input_ids"]], 1)

            stops = SimpleNamespace(eos_token_id=chat.encoder.stop_ids)
            return SimpleNamespace(generate=generate, generation_config=stops)

        monkeypatch.setattr(ChatModel, "model", property(dictating))
        path = write_rows(tmp_path / "rows.jsonl", data) if isinstance(data, list) else data
        printed = command("generate", model or tiny_folder(), "--data", path, "--overwrite", *arguments)
        lines = read_lines(out) if (out := tmp_path / "answers.jsonl").exists() else None
        return re.sub(" +", " ", str(printed)), lines, prompts

    return run


def test_matches_and_vqa_accuracy(dictate):
    rows = [
        exchange("Q", "Two dogs"),
        exchange("Q", "Two dogs"),
        exchange("Q", "A"),
        {"question": "Q", "answers": ["red"] * 2 + ["pink"] * 8},
        {"question": "Q", "answers": {"red": 1, "pink": 9, "blue": 0}},
        {"question": "Unanswered"},
    ]
    printed, lines, _ = dictate(rows, [" Two dogs\n", "the 2 Dogs.", "(A)", "Red", "blue", "x"])
    assert [line.get("exact_match") for line in lines] == [1, 0, 0, 0, 0, None]
    assert [line.get("normalized_match") for line in lines] == [1, 1, 1, 1, 0, None]
    assert "Exact match 20.00 over 5\nNormalized match 80.00 over 5\nVQA accuracy 30.00 over 2" in printed


@pytest.mark.parametrize(("agreeing", "accuracy"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_the_challenges_accuracy(agreeing, accuracy):
    assert vqa_accuracy("Dont, two!", ["don't 2"] * agreeing + ["no"] * (10 - agreeing)) == pytest.approx(accuracy)


def test_real_vqa_files(dictate, fixtures):
    annotations = json.loads((fixtures / "data/vqav2/annotations.json").read_bytes())["annotations"]
    answers = [each["answers"][-1]["answer"] for each in annotations]
    _, lines, prompts = dictate(fixtures / "data/vqav2/questions.json", answers, "--prompt", "One word.")
    for line, annotation, answer in zip(lines, annotations, answers, strict=True):
        agreeing = [each["answer"] for each in annotation["answers"]].count(answer)
        assert line["vqa_accuracy"] == pytest.approx(min(0.3 * agreeing, 1))
    assert all(prompt.endswith("?\nOne word.<|im_end|>\n<|im_start|>assistant\n") for prompt in prompts)


@pytest.mark.parametrize(
    ("family", "half", "other"),
    [
        ("qwen2_vl", "<|box_start|>(0,0),(250,500)<|box_end|>", "<|box_start|>(500,500),(1000,1000)<|box_end|>"),
        ("qwen2_5_vl", '{"bbox_2d": [0, 0, 70, 70]}', '{"bbox_2d": [140, 70, 280, 140]}'),  # at half the size
        ("qwen3_vl", '{"bbox_2d": [0, 0, 250, 500]}', '{"bbox_2d": [500, 500, 1000, 1000]}'),
        ("internvl_chat", "<box>[[0, 0, 250, 500]]</box>", "<box>[[500, 500, 1000, 1000]]</box>"),
    ],
)
def test_boxes_are_scored_in_the_sources_pixels(dictate, noisy_models, family, half, other):
    def row(*boxes):
        return exchange("<image>Find", "<bbox>" * len(boxes), images=["a.png"], objects={"bbox": boxes})

    first, second = [0, 0, 280, 140], [280, 140, 560, 280]
    rows = [row(first), row(first, second), row(second), row(first)]
    keys = ["data.max_pixels=39200"] * family.startswith("qwen")
    model = noisy_models(family, num_hidden_layers=2, initializer_range=0.3)
    printed, lines, _ = dictate(rows, [half, other + half, other + half, "None"], *keys, model=model)
    assert [shape["box"] for shape in lines[1]["shapes"]] == [second, [0, 0, 140, 140]]
    assert [line["box_iou"] for line in lines] == [0.5, 0.75, 0.5, 0]
    assert "Box IoU 43.75 over 4\nBoxes above IoU 0.5 25.00 over 4" in printed


def test_captions_of_one_image_are_its_references_in_either_layout(dictate, tmp_path):
    captions = {"a.png": ["a red cat sits on the mat", "a cat"], "b.png": ["two dogs run in a park", "some dogs"]}
    apart = [{"image": name, "caption": texts[number]} for number in (0, 1) for name, texts in captions.items()]
    together = [{"image": name, "captions": texts} for name, texts in captions.items()]
    answers = ["a red cat sits on a mat", "some dogs run in a park"]
    printed, lines, prompts = dictate(together, answers)
    assert [line["references"] for line in lines] == list(captions.values()) and prompts == ["<image>"] * 2
    again, _, prompts = dictate(apart, answers * 2, "--prompt", "Describe.")
    assert prompts[0] == "<|im_start|>user\n<image>Describe.<|im_end|>\n<|im_start|>assistant\n"
    assert f"BLEU-1 {100 * 12 / 13:.2f} over 2" in printed  # no reference has a second "a"
    assert printed.partition("CIDEr")[2] == again.partition("CIDEr")[2]

    shards = shard(tmp_path, together)
    printed, lines, prompts = dictate(shards, ["a cat", "no"], "--split", "train", "--limit", 2, "--metric", "choice")
    assert [line["references"] for line in lines] == list(captions.values()) and len(prompts) == 2
    assert "Exact match 50.00 over 2" in printed and "Choice accuracy applies to none of the rows" in printed


def test_reasoning_is_kept_apart_and_not_scored(dictate):
    rows = [exchange("Q", "<think>\nHm\n</think>\n\n4")]
    _, (line,), _ = dictate(rows, ["<think>\nMaybe 5\n</think>\n\n4"])
    assert (line["reasoning"], line["answer"], line["references"], line["exact_match"]) == ("Maybe 5", "4", ["4"], 1)


def test_a_printed_answer_keeps_its_text_but_cannot_steer_the_terminal(dictate, command):
    text = "5\xa0km\u3000👨\u200d🔧\n\t<b>"
    dictate([exchange("Q", "A")], ["", f"{text}\x1b[2J"])
    assert command("generate", tiny_folder(), "--prompt", "Q") == f"{text}\\x1b[2J\n"


def test_a_bad_row_keeps_its_line(dictate, tmp_path):
    regions = {"image": "a.png", "regions": [{"box": [0, 0, 9, 9], "phrase": "x"}]}
    rows = [exchange("Q", "A", image="gone.png", id="x"), exchange("Q", "A"), regions, exchange("Q", "B")]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    path.write_text("\ufeff" + path.read_text().replace("\n", "\r\n\r\n") + "{broken\n")
    printed, lines, _ = dictate(path, ["A", "\x1b[2J"])
    assert [line.get("answer") for line in lines] == [None, "A", None, "\x1b[2J", None]
    assert [line["row"] for line in lines] == [1, 2, 3, 4, 5] and lines[2]["error"] == "wrong_kind"
    assert "Answered 2 of 5 rows.\n missing_media (1): rows.jsonl row 1 (id x): gone.png" in printed
    assert dictate(rows[:1], [])[0].startswith("error: Answered 0 of 1 rows.\n missing_media")
    assert "(id \\x1b[2J)" in dictate([rows[0] | {"id": "\x1b[2J"}], [])[0]


def test_a_folder_is_answered_on_its_held_out_rows_which_keep_their_columns(dictate, tmp_path):
    (folder := tmp_path / "set").mkdir()
    embedded = "data:image/png;base64," + base64.b64encode((tmp_path / "b.png").read_bytes()).decode()
    write_rows(folder / "train.jsonl", [{"image": "../a.png", "sku": 1}])
    write_rows(folder / "test.jsonl", [{"image": "../a.png", "sku": 2.5}, {"image": embedded, "answer_to": None}])
    _, lines, prompts = dictate(folder, ["x", "y"], "--prompt", "What?")
    assert [line["columns"] for line in lines] == [
        {"image": "../a.png", "sku": 2.5},
        {"image": None, "answer_to": None},
    ]
    assert all("<image>What?" in prompt for prompt in prompts) and len(prompts) == 2

    (tmp_path / "answers.jsonl").rename(folder / "earlier.jsonl")  # which is no data
    arguments = ("--split", "train", "--question", "Is it no. {sku}?", "data.answer={sku}")
    printed, (line,), _ = dictate(folder, ["1"], *arguments)
    assert line["question"] == "<image>Is it no. 1?" and "Exact match 100.00" in printed


def test_a_datasets_split_and_a_meta_files_parts(dictate, tmp_path):
    shards = shard(tmp_path / "data", [exchange(f"Q{number}", "A") for number in range(4)], val_fraction=0.25)
    assert [line["question"] for line in dictate(shards, "A")[1]] == ["Q1"]
    assert [line["question"] for line in dictate(shards, "AB", "--split", "train", "--limit", 2)[1]] == ["Q0", "Q2"]
    meta = {name: {"annotation": "data/rows.json", "repeat_time": 2} for name in ("one", "two")}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    printed = dictate(tmp_path / "meta.json", "AAAAABBB")[0]
    assert "one\nExact match 100.00 over 4" in printed and "two\nExact match 25.00 over 4" in printed
    lines = dictate(tmp_path / "meta.json", "AAAA", "--limit", 2)[1]
    assert [(line["dataset"], line["row"]) for line in lines] == [("one", 1), ("one", 2), ("two", 1), ("two", 2)]


def test_an_interrupted_run_keeps_its_lines_and_the_earlier_file(dictate, tmp_path):
    dictate([exchange("Q", "A")], ["first"])
    _, lines, _ = dictate([exchange("Q", "A")] * 2, ["second", KeyboardInterrupt], "--batch-size", 1)
    assert [line["answer"] for line in lines + read_lines(tmp_path / "answers.partial.jsonl")] == ["first", "second"]


def test_two_runs_that_chose_one_name_both_keep_their_lines(tmp_path):
    path = tmp_path / "answers.jsonl"
    with pytest.raises(UserError, match=r"all in .*answers\.partial\.jsonl"), json_lines(path) as slower:
        slower({"run": 1})
        with json_lines(path) as faster:
            faster({"run": 2})
    assert read_lines(tmp_path / "answers.partial.jsonl") + read_lines(path) == [{"run": 1}, {"run": 2}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--prompt"),
        ("--prompt Q --image gone.png", "gone.png is not in"),
        ("--prompt Q --image answers.jsonl", "Cannot ask this"),
        ("--prompt <image>", "1 <image> marker"),
        ("--prompt Q --top-k 5", "--temperature"),
        ("--prompt Q optimizer.lr=1", "is for training"),
        ("--prompt Q --base other", "no adapter_config.json"),
        ("--prompt Q --out answers.jsonl", "already exists"),
        ("--data answers.jsonl --overwrite", "would replace answers.jsonl itself"),
        ("--prompt Q --image answers.jsonl --out answers.jsonl --overwrite", "would replace answers.jsonl itself"),
        ("--prompt Q --out pipe --overwrite", "a pipe or a device"),
        pytest.param(f"--prompt Q --out {'x' * 300}", "Cannot write", id="long name"),
        ("--data gone.json", "gone.json"),
    ],
)
def test_refusals(command, tmp_path, arguments, message):
    write_rows(tmp_path / "answers.jsonl", [exchange("Q", "A")])
    os.mkfifo(tmp_path / "pipe")
    printed = command("generate", tiny_folder(), *arguments.split())
    assert printed.startswith("error: ") and message in printed
