"""From a bad step to its samples, and past it. One run goes through three layouts, with weights that stay the same."""

import json
import math
import random
import re
import shlex
import shutil
from collections import defaultdict

import pytest
import torch
import transformers

from megatron_patch import api
from megatron_patch.checkpoint.manifest import Manifest, checkpoint_path
from megatron_patch.data.origins import SampleOrigin
from megatron_patch.inspection import replay
from megatron_patch.training import step_samples
from megatron_patch.training.spikes import SpikeWatch
from megatron_patch.training.step_samples import StepSample, StepSamples
from megatron_patch.training.trainer import Trainer
from tests.data.datasets.building import write_tar
from tests.data.samples import encoded, picture
from tests.inspection.pages import Page, write_rows
from tests.support import read_metrics, run_python, run_settings
from tests.training.test_scores import one_at_a_time

pytestmark = pytest.mark.timeout(120)

STEPS = 7
ONE_RANK = "parallel.tensor=1 parallel.pipeline=1 parallel.context=1"


def write_data(folder):
    """Each sample's text has its id throughout. One is too long, one takes several rows, and two do not decode."""
    answers = {f"Q{number}X": "ab" * (1 + number % 7) for number in range(14)} | {"Q99X": "long" * 60}
    rows = [{"id": name, "question": name, "answer": answer} for name, answer in answers.items()]
    write_rows(folder / "chat.jsonl", rows)
    write_rows(folder / "text.jsonl", [{"id": "Q50X", "text": "Q50X " * 60}])
    jpeg = encoded(picture(56, 56), "JPEG")
    tar = {f"Q{n}X": {"jpg": jpeg[:-200] if n < 62 else jpeg, "txt": f"Q{n}X"} for n in range(60, 65)}
    write_tar(folder / "pictures/a.tar", tar)
    return f"[{folder / 'chat.jsonl'},{folder / 'text.jsonl'},{folder / 'pictures'}]"


@pytest.fixture(scope="module")
def model(noisy_models):
    return noisy_models("qwen2_vl", num_hidden_layers=2)


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    """The run, and by step the ids that the tokens in its micro-batches spell."""
    folder, tokenizer = tmp_path_factory.mktemp("traced"), transformers.AutoTokenizer.from_pretrained(model)
    step = Trainer.step

    def spying(self):
        for each in self._feed._upcoming().result()[0].batches:
            with (folder / "seen").open("a") as file:
                print(
                    self.state.step + 1, *re.findall(r"Q\d+X", tokenizer.decode(each.description.run.tokens)), file=file
                )
        return step(self)

    keys = (
        "optimizer.lr=0 train.global_batch_size=2 data.packing=true data.max_skipped=0.5 run.save_every=1 run.keep=all"
    )
    first = f"{keys} data.bit_depth=12 train.steps=2 parallel.tensor=2 parallel.pipeline=2"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", spying)
        api.train_command(run_settings(model, write_data(folder), run := folder / "run", first), 4)
        api.train_command([str(run), "train.steps=4", *ONE_RANK.split()[:2], "parallel.context=2"], 4)
        api.train_command([str(run), f"train.steps={STEPS}", *ONE_RANK.split()], 1)
    seen = defaultdict(set)
    for number, *ids in map(str.split, (folder / "seen").read_text().splitlines()):
        seen[int(number)].update(ids)
    return run, seen


@pytest.fixture
def listed(command):
    return lambda run, step: list(map(json.loads, command("inspect", run, "--step", step, "--list").splitlines()))


def ids(samples):
    return [sample["id"].removeprefix("a.tar/") for sample in samples]


def test_each_step_lists_what_it_trained_on_with_the_losses_of_transformers(model, traced, listed):
    (run, seen), lines = traced, read_metrics(traced[0])
    expected = one_at_a_time(model, run / "shards", "train")
    for line in lines:
        samples = listed(run, line["step"])
        assert set(ids(samples)) == seen[line["step"]]
        worst = max(samples, key=lambda sample: sample["loss"])
        named = {key: worst[key] for key in ("id", "source", "row", "dataset")}
        assert line["worst_sample"] == named | {"loss": pytest.approx(worst["loss"], rel=1e-5)}
        if chat := [sample for sample in samples if sample["dataset"] == "chat.jsonl"]:
            losses, labels, _ = zip(*(expected[sample["row"]] for sample in chat), strict=True)
            assert [each["loss"] for each in chat] == pytest.approx(
                torch.tensor(losses) / torch.tensor(labels), rel=2e-5
            )
            assert line["datasets"]["chat.jsonl"]["loss"] == pytest.approx(sum(losses) / sum(labels), rel=1e-5)
            assert all((each["source"], each["id"]) == ("chat.jsonl", f"Q{each['row'] - 1}X") for each in chat)
    assert lines[-1]["epoch"] >= 1 and {"too_long/text", "bad_media/image"} == {
        reason for line in lines for reason in line["skipped_reasons"]
    }
    assert sum("Q50X" in each for each in seen.values()) > 1, "the document must span steps"


def test_the_page_has_the_steps_own_part_of_a_document_and_needs_no_annotations(traced, command, listed, tmp_path):
    run, seen = traced
    step = next(step for step in seen if "Q50X" in seen[step])
    (annotations := run.parent / "chat.jsonl").rename(tmp_path / "away")
    try:
        summary = command("inspect", run, "--step", step)
    finally:
        (tmp_path / "away").rename(annotations)
    line, page = read_metrics(run)[step - 1], Page(tmp_path / "inspect.html")
    assert f"{line['labelled_tokens']} of {line['tokens']} tokens" in summary
    by_loss = sorted(listed(run, step), key=lambda sample: -sample["loss"])
    assert re.findall(r"(Q\d+X)\)", page.text) == ids(by_loss)
    assert "has no step 8: it has those from 1 to 7" in command("inspect", run, "--step", 8)
    assert "remove data.seq_length=9" in command("inspect", run, "--step", 1, "data.seq_length=9")


def test_the_advised_rollback_skips_the_step_and_changes_nothing_else(traced, command, listed, tmp_path):
    run = shutil.copytree(traced[0], tmp_path / "a run")
    refusal = command("train", run, "train.skip_steps=[6]")
    rollback = shlex.split(refusal.partition("run: megatron-patch ")[2])
    (annotations := traced[0].parent / "chat.jsonl").rename(tmp_path / "away")
    try:
        assert "Would branch off at step 5" in command(*rollback, "--dry-run")
        command(*rollback, "optimizer.lr=1e-3")
    finally:
        (tmp_path / "away").rename(annotations)
    branch = tmp_path / "a run-2"
    assert all((branch / name).samefile(run / name) for name in (f"shards{n}/train-000000.tar" for n in ("", "-2")))
    skipped, last = read_metrics(branch)
    assert (skipped["step"], skipped["loss"], skipped["skipped_step"]) == (6, None, True)
    assert last["loss"] == read_metrics(run)[-1]["loss"], "the weights are still the same"
    before, after = Manifest.read(checkpoint_path(run, 5)), Manifest.read(checkpoint_path(branch, 6))
    tensors = [{name: crc for name, crc in each.files.items() if name.endswith(".distcp")} for each in (before, after)]
    assert tensors[0] and tensors[0] == tensors[1] and before.training["updates"] == after.training["updates"]
    assert all(ids(listed(branch, step)) == ids(listed(run, step)) for step in range(1, STEPS + 1))
    assert all(sample["skipped_step"] for sample in listed(branch, 6))

    dry = command("train", branch, "train.steps=9", "train.skip_steps=[9]", "--dry-run")
    assert "train.skip_steps: [6] -> [6,9]" in dry
    assert "the run ends at step 9" in command("train", branch, "train.steps=9", "train.skip_steps=[6,10]")
    other = command("train", f"run.from={checkpoint_path(run, 5)}", "run.dir=c", "train.seed=1", "train.skip_steps=6")
    assert "would have other samples" in other

    for step in (1, *range(3, STEPS + 1)):
        shutil.rmtree(checkpoint_path(run, step))
    assert "no checkpoint before step 2" in command("train", run, "train.skip_steps=[2]")
    command("train", run, "train.steps=3", "train.skip_steps=[3]")
    assert listed(run, 3)[0]["skipped_step"] and "has no step 4" in command("inspect", run, "--step", 4, "--list")
    assert "rolled back over that step" in command("inspect", branch, "--step", 3, "--list")


def test_a_run_without_a_record_is_planned_again(traced, command, listed, tmp_path, monkeypatch):
    run = shutil.copytree(traced[0], tmp_path / "run", ignore=shutil.ignore_patterns("step_samples", "step_*[1245]"))
    for step in (3, 6):  # from the start, and from a checkpoint
        assert listed(run, step) == [sample | {"loss": None} for sample in listed(traced[0], step)]
    monkeypatch.setattr(replay, "MOST_SAMPLES", 1)
    assert "at step 3, lies" in command("inspect", run, "--step", 6, "--list")


def test_a_late_step_is_listed_without_torch_from_a_record_that_a_kill_has_torn(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"id": "0" * 32}))

    def record(step, name):
        sample = StepSample(SampleOrigin(step, 0, name, "a.json", step, None), loss=math.nan)
        step_samples.append(tmp_path, StepSamples(step, "", [sample]))

    for step in range(99_998, 100_001):
        record(step, "first")
    (file,) = (tmp_path / "step_samples").iterdir()
    file.write_bytes(file.read_bytes()[:-30])
    record(100_001, "first")
    step_samples.cut_back(tmp_path, 99_999)
    record(100_000, "\x1b[2J")
    assert [bool(step_samples.read(tmp_path, step)) for step in (99_999, 100_001)] == [True, False]
    result = run_python("-X", "importtime", "-m", "megatron_patch", "inspect", tmp_path, "--step", 100_000, "--list")
    assert json.loads(result.stdout) == {"id": "\x1b[2J", "source": "a.json", "row": 100_000, "loss": None}
    assert "\x1b" not in result.stdout and not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def lines_of(losses, norms=None):
    worst = {"id": "a\nb", "source": "a.json", "row": 3, "loss": 9.0}
    return [
        {"step": step, "loss": loss, "grad_norm": norm, "labelled_tokens": 1, "worst_sample": worst}
        for step, (loss, norm) in enumerate(zip(losses, norms or [1.0] * len(losses), strict=True), 1)
    ]


def spikes(lines, earlier=0):
    watch = SpikeWatch("run", lines[:earlier])
    return [line["step"] for line in lines[earlier:] if watch.warning(line)]


def test_spikes_stand_out_from_noise_from_a_steep_fall_and_from_each_other():
    rng = random.Random(0)
    losses = [(1 + 6 * 0.8**step) * rng.lognormvariate(0, 0.08) for step in range(2000)]
    norms = [rng.lognormvariate(0, 0.25) for _ in losses]
    assert spikes(lines_of(losses, norms)) == []
    losses[19], losses[499], losses[500], losses[799], norms[899], norms[999] = 4, 50, 2.2, None, 5, None
    assert spikes(lines_of(losses, norms)) == [20, 500, 501, 800, 900, 1000]
    assert spikes(lines_of(losses, norms), earlier=899) == [900, 1000]
    assert spikes(lines_of([0.001, 0.002, 0.02, 0.001, 12.4])) == [5]


def test_a_spike_in_the_first_step_after_a_resume_is_reported_harmlessly(model, tmp_path, capfd, monkeypatch):
    rows = [{"id": f"\x1b[2J\n{number}", "question": "Q", "answer": "A"} for number in range(4)]
    keys = "train.global_batch_size=1 data.packing=false data.shuffle=false train.steps=1"
    arguments = run_settings(model, write_rows(tmp_path / "a.jsonl", rows), run := tmp_path / "run", keys)
    api.train_command(arguments, 1)
    monkeypatch.setattr("megatron_patch.tasks.chat.task.ChatTask.loss", lambda _, losses, share: 10 * losses)
    api.train_command([*arguments, "train.steps=2"], 1)
    for text in (capfd.readouterr().err, (run / "train.log").read_text()):
        assert "a spike at step 2: loss" in text and "\x1b" not in text
        assert f"a.jsonl row 2 (id \\x1b[2J 1). See: megatron-patch inspect {run} --step 2" in text
