"""`evaluate` on real ranks, against transformers, `generate` and a run's own record."""

import gc
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn.functional import cross_entropy

import megatron_patch
from megatron_patch.cli.main import main
from megatron_patch.evaluation.request import read_request
from megatron_patch.inference.chat_model import ChatModel
from megatron_patch.inference.decoding import Asking
from megatron_patch.models.common.decoder import Decoder
from tests.data.samples import exchange, picture
from tests.inference.peers import message, processed, read_lines
from tests.inspection.pages import write_rows
from tests.models.tuning.peers import load
from tests.regions import building
from tests.support import read_metrics, train

SIZES = [(56, 56), (112, 56), None, (84, 140), (56, 84), None, (168, 56)]
ANSWERS = ["ab", "abab", "b", "abababab", "a", "ba", "aab"]
SHORT = ("--metric", "anls", "--max-new-tokens", 4, "--batch-size", 2)


def files_here():
    return sorted(map(str, Path().iterdir()))


@pytest.fixture(scope="module")
def folder(noisy_models, tmp_path_factory):
    """A LoRA run on named columns. Its rows have several answers, and its `seq_length` shrinks some and skips one."""
    folder = tmp_path_factory.mktemp("evaluated")
    rows = []
    for number, (size, answer) in enumerate(zip(SIZES, ANSWERS, strict=True)):
        if size:
            picture(*size, seed=number).save(folder / f"{number}.png")
        rows.append(exchange("<image>" * bool(size) + f"No. {number}?", answer, images=[f"{number}.png"] * bool(size)))
    write_rows(
        folder / "rows.jsonl", [*rows[:2], {"question": "Open?"}, exchange("Q", "A", image="gone.png"), *rows[2:]]
    )

    picture(280, 280).save(folder / "large.png")
    named = [{"ask": f"No. {n}", "said": ["ab", "abab", "b"], "file": "large.png"} for n in range(6)]
    write_rows(folder / "learn.jsonl", named[:2])
    write_rows(folder / "check.jsonl", [*named, named[0] | {"ask": "x" * 200}])
    keys = f"data.val_path={folder / 'check.jsonl'} data.question={{ask}}? data.answer={{said:any}} data.image=[file]"
    keys += (
        " data.max_skipped=0.5 train.steps=4 train.global_batch_size=2 run.save_every=2 lora.rank=4 optimizer.lr=3e-2"
    )
    train(noisy_models("qwen2_5_vl"), folder / "learn.jsonl", folder / "run", keys)
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    """For each usable row, its summed loss, its labels and the correct ones, by transformers and its processor."""
    model, found = load(export := folder / "run/hf"), []
    for number, (size, answer) in enumerate(zip(SIZES, ANSWERS, strict=True)):
        media = {"images": [picture(*size, seed=number)]} if size else {}
        question = message("user", *["image"] * bool(size), f"No. {number}?")
        start = processed(export, [question], **media)[1]["input_ids"].shape[1]
        inputs = processed(export, [question, message("assistant", answer)], prompt=False, **media)[1]
        with torch.no_grad():  # the newline after the end of the turn has no label
            logits, labels = model(**inputs).logits[0, start - 1 : -2], inputs["input_ids"][0, start:-1]
        right = int((logits.argmax(1) == labels).sum())
        found.append((cross_entropy(logits, labels, reduction="sum").item(), len(labels), right))
    return found


@pytest.mark.parametrize("layout", ["--nproc 1", "--nproc 2", "parallel.tensor=2 parallel.pipeline=2"])
def test_the_loss_is_transformers_and_the_answers_are_generates(folder, reference, command, monkeypatch, layout):
    model, data = folder / "run/hf", folder / "rows.jsonl"
    command("generate", model, "--data", data, *SHORT)
    generate = ChatModel.generate

    def without_megatrons_model(*arguments):
        assert not any(type(each) is Decoder for each in gc.get_objects())  # the launcher's objects are frozen
        return generate(*arguments)

    monkeypatch.setattr(ChatModel, "generate", without_megatrons_model)
    printed = command("evaluate", model, "--data", data, *SHORT, *layout.split())
    assert "skips 1 sample(s) of rows.jsonl as no_labels" in printed and "row 4: gone.png" in printed

    result, lines = json.loads(Path("evaluation.json").read_text()), read_lines(Path("evaluation.predictions.jsonl"))
    loss, labels, correct = map(sum, zip(*reference, strict=True))
    assert result["eval_loss"] == pytest.approx(loss / labels, abs=1e-5)
    assert 0 < result["eval_token_accuracy"] == correct / labels < 1
    assert result["skipped"] == result["datasets"]["rows.jsonl"]["skipped"] == {"no_labels": 1, "missing_media": 1}
    own = [line[name] for line in lines if line["labels"] for name in ("loss", "labels", "correct")]
    assert own == pytest.approx([value for row in reference for value in row], rel=1e-5)
    for line, answer in zip(lines, read_lines(Path("answers.jsonl")), strict=True):
        assert line | answer == line
        assert (line["model"], line["step"]) == (str(model), 4)
    assert result["scores"] == {"anls": pytest.approx(sum(line.get("anls", 0) for line in lines) / len(reference))}
    assert files_here() == ["answers.jsonl", "evaluation.json", "evaluation.predictions.jsonl"]


def test_a_runs_checkpoints_have_the_losses_that_it_recorded(folder, command):
    recorded = {line["step"]: line for line in read_metrics(folder / "run", "eval_loss")}
    printed = command("evaluate", folder / "run", "--all-checkpoints", "--out", "all.json")
    models = json.loads(Path("all.json").read_text())["models"]
    assert [model["step"] for model in models] == [2, 4] and "95% interval" in printed
    for model in models:
        assert model["eval_loss"] == pytest.approx(recorded[model["step"]]["eval_loss"], abs=1e-6)
        assert model["skipped"] == {"too_long": 1} and len(read_lines(Path(model["predictions"]))) == 7
    page = Path("all.html").read_text()
    assert "data:image/jpeg" in page and "No. 3?" in page
    assert "data.question={ask}?" in printed and "trained on" not in printed and "input tokens" not in printed

    Path("all.predictions-3.jsonl").write_text("mine")
    command("evaluate", folder / "run", "--limit", 1, "--out", "all.json", "--overwrite")
    assert files_here() == ["all.json", "all.predictions-3.jsonl", "all.predictions.jsonl"]


def test_on_a_runs_own_file_its_base_has_the_loss_of_step_0(folder, noisy_models, command):
    models = [folder / "run/adapter", noisy_models("qwen2_5_vl")]
    result = megatron_patch.evaluate(models, folder / "check.jsonl")
    first, *_, last = (line["eval_loss"] for line in read_metrics(folder / "run", "eval_loss"))
    assert [each["eval_loss"] for each in result["models"]] == pytest.approx([last, first], abs=1e-6)
    assert "As in the run whose data these are: data.seq_length=128" in str(result)
    assert [len(lines) for lines in result.predictions] == [7, 7] and files_here() == []


def test_a_log_shows_the_progress_of_each_pass(folder, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("megatron_patch.runtime.progress._LOG_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["evaluate", str(folder / "run/hf"), "--data", str(folder / "rows.jsonl"), *map(str, SHORT)])
    lines = capfd.readouterr().err.splitlines()
    assert {"Reading", "Loss", "Answering"} <= {line.split()[0].rstrip(":") for line in lines if line}
    assert any(line.startswith("Loss (") and line != "Loss (0%)" for line in lines)


def rerun(folder, name, **data):
    """A copy of the run, as if it had had these keys."""
    recipe = shutil.copytree(folder / "run", Path(name)) / "config.yaml"
    keys = yaml.safe_load(recipe.read_text())
    recipe.write_text(yaml.safe_dump(keys | {"data": keys["data"] | data}))
    return name


def notes(*models, **keys):
    keys = {f"data.{name}": str(value) for name, value in keys.items()}
    return "\n".join(read_request(list(map(str, models)), keys, Asking(), None, None, None, False).notes)


def test_unequal_inputs_are_named_and_another_family_takes_the_keys_that_it_has(folder, noisy_models, command):
    models = [rerun(folder, "small", max_pixels=3136, video_max_frames=8), noisy_models("internvl_chat")]
    result = megatron_patch.evaluate(models, keys={"data.seq_length": 512}, limit=1)
    assert [each["keys"].get("data.max_pixels") for each in result["models"]] == [3136, None]
    assert "whose data these are: data.video_max_frames=8\n" in str(result)
    assert "To show them the same, set data.max_pixels." in str(result)


def test_runs_that_read_their_rows_differently_are_refused(folder, command):
    run, kind, other = (
        folder / "run",
        rerun(folder, "kind", system="Be kind."),
        rerun(folder, "other", question="{ask}"),
    )
    assert "'data.system=Be kind.'. All models get the same rows, so give --system" in command("evaluate", run, kind)
    assert "give --system" in command("evaluate", run, kind, "--data", run / "shards-val")
    assert "give data.question" in command("evaluate", run, other, "--data", folder / "check.jsonl")
    assert "data.system" not in notes(kind, run, system="Hi") and "data.system=Be kind." in notes(kind)
    assert "data.question" not in notes(run, other, path=folder / "check.jsonl", question="{ask}!")


def test_rows_that_a_run_trained_on_are_named(folder, command):
    run, wide = folder / "run", rerun(folder, "wide", path=str(folder / "[lc]*.jsonl"), val_path=None)
    Path("link.jsonl").symlink_to(folder / "learn.jsonl")
    for path in ("link.jsonl", folder / "lea*.jsonl", f"{run / 'shards'}#split=train"):
        assert "run trained on rows of" in notes(run, path=path)
    for keys in ({}, {"path": folder / "check.jsonl"}, {"path": run / "shards-val"}):
        assert f"wide trained on rows of {folder / 'check.jsonl'}" in (found := notes(run, wide, **keys))
        assert "run trained" not in found

    rows = write_rows(Path("rows.jsonl").absolute(), [exchange(f"No. {number}?", "ab") for number in range(8)])
    for name, fraction in (("one", 0.5), ("same", 0.5), ("fewer", 0.1)):
        rerun(folder, name, path=str(rows), val_path=None, val_fraction=fraction, question=None, answer=None, image=[])
        shutil.rmtree(f"{name}/shards")
        command("shard", rows, "--out", f"{name}/shards", "--val-fraction", fraction, "--system", name, "--workers", 0)
    assert [note.split()[0] for note in notes("one", "same", "fewer").splitlines()] == [str(Path("fewer").resolve())]


def test_wording_counts_in_the_loss_and_datasets_are_kept_apart(folder):
    plain, worded = exchange("Q", "ab"), exchange("Q\nBriefly.", "ab", system="Be kind.")
    asked = {"prompt": "Briefly.", "system": "Be kind."}
    files = [write_rows(folder / "one.jsonl", [plain]), write_rows(folder / "two.jsonl", [plain, {"text": "Once"}])]
    result = megatron_patch.evaluate(folder / "run/hf", files, limit=1, **asked)
    wanted = megatron_patch.evaluate(folder / "run/hf", write_rows(folder / "worded.jsonl", [worded]))["eval_loss"]
    assert [each["eval_loss"] for each in result["datasets"].values()] == pytest.approx([wanted] * 2, abs=1e-6)


def test_a_killed_comparison_goes_on_and_its_results_are_no_data(folder, noisy_models, command, monkeypatch):
    write_rows(Path("val.jsonl"), [exchange(f"No. {number}?", "ab") for number in range(4)])
    words = ("evaluate", noisy_models("qwen2_5_vl"), folder / "run/hf", "--data", ".", *SHORT)
    generate, log = ChatModel.generate, Path(".asked")

    def dying(model, prompts, decoding):
        with log.open("a") as file:
            file.write("x")
        if log.read_text() == "xxxx":
            os.kill(os.getpid(), signal.SIGKILL)
        return generate(model, prompts, decoding)

    monkeypatch.setattr(ChatModel, "generate", dying)
    assert "SIGKILL" in command(*words)
    assert "Wrote evaluation.json" in command(*words, "--nproc", 2) and log.read_text() == "xxxxx"
    first, second = (read_lines(Path(f"evaluation.predictions-{number}.jsonl")) for number in (1, 2))
    assert all(one["answer"] != other["answer"] for one, other in zip(first, second, strict=True))
    assert not list(Path().glob("*partial*"))

    for name in ("json", "predictions-1.jsonl"):
        shutil.copy(f"evaluation.{name}", f"val.{name}")
    assert "Answered 4 of 4" in command("generate", folder / "run/hf", "--data", ".", "--max-new-tokens", 1)


def test_another_task_has_a_loss_but_no_answers(command, tmp_path):
    keys = f"{building.parts('gpt2', 'sca')} train.steps=1 regions.label_smoothing=0.3"
    keys += f" data.path={building.rows()} data.val_fraction=0.4"
    building.train(tmp_path / "run", keys)
    result = megatron_patch.evaluate("run")
    assert result["eval_loss"] == pytest.approx(read_metrics(tmp_path / "run", "eval_loss")[-1]["eval_loss"], abs=1e-6)
    assert "scores a chat model's answers" in command("evaluate", "run", *SHORT)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("parallel.tensor=1", "Name a model"),
        ("MODEL", "Name the rows with --data"),
        ("MODEL open.jsonl", "write --data open.jsonl"),
        ("MODEL --data open.jsonl", "Name the answers' column with --answer"),
        ("MODEL --data open.jsonl --all-checkpoints", "needs the folder of a run"),
        ("MODEL --data open.jsonl optimizer.lr=1", "is for training"),
        ("MODEL --data open.jsonl --max-new-tokens 3", "Add --metric"),
        ("MODEL --data open.jsonl --metric anl", "Did you mean anls?"),
        ("MODEL --data open.jsonl --out open.jsonl --overwrite", "would replace open.jsonl itself"),
        ("MODEL MODEL --data open.jsonl --out mine.json", "mine.html already exists"),
    ],
)
def test_refusals(noisy_models, command, words, complaint):
    write_rows(Path("open.jsonl"), [{"question": "Q"}])
    Path("mine.html").write_text("mine")
    assert complaint in command("evaluate", *words.replace("MODEL", str(noisy_models("qwen2_5_vl"))).split())
    assert files_here() == ["mine.html", "open.jsonl"]
