import shlex
import textwrap
from pathlib import Path

import pytest

import megatron_patch
from megatron_patch import api
from megatron_patch.checkpoint.manifest import Manifest, saved_checkpoints
from megatron_patch.checkpoint.runs import exported_step
from megatron_patch.training import trainer
from tests.support import assert_same_tensors, read_tensors, run_python, run_settings, write_shards

pytestmark = pytest.mark.timeout(120)


class Listener(megatron_patch.Callback):
    def __init__(self, stop_at=None):
        self.heard, self.stop_at = [], stop_at

    def on_start(self, run):
        self.heard.append(("start", run.step, run.total_steps))

    def on_step(self, run, metrics):
        self.heard.append(("step", metrics["step"]))

    def on_evaluation(self, run, metrics):
        self.heard.append(("evaluation", metrics["step"]))
        if run.step == self.stop_at:
            run.stop("enough")

    def on_save(self, run, checkpoint):
        Manifest.read(checkpoint).check(checkpoint)
        self.heard.append(("save", checkpoint.name))

    def on_end(self, run):
        self.heard.append(("end", run.export and (run.export / "model.safetensors").exists()))


@pytest.fixture
def keys(noisy_models, tmp_path):
    words = run_settings(noisy_models("qwen2_vl"), write_shards(tmp_path, val_fraction=0.2), tmp_path / "run")
    return dict(word.split("=") for word in words) | {"train.steps": 5, "run.save_every": 0, "run.eval_every": 2}


def test_a_callback_hears_a_run_on_two_ranks_in_the_callers_process_and_ends_it(keys):
    listener = Listener(stop_at=2)
    result = megatron_patch.train(keys=keys | {"model.freeze": ["tower"]}, nproc=2, callbacks=[listener])
    steps = [("start", 0, 5), ("evaluation", 0), ("step", 1), ("step", 2), ("evaluation", 2)]
    assert listener.heard == [*steps, ("save", "step_0000002"), ("end", True)]
    assert result.export == result.dir / "hf" and [line["step"] for line in result.metrics] == [0, 1, 2, 2]

    assert megatron_patch.train(result.dir).metrics == result.metrics
    longer = megatron_patch.train(result.dir, {"train.steps": 6, "run.time_limit_minutes": 1e-9})
    assert longer.export is None and max(saved_checkpoints(result.dir)) == 3


def test_a_callbacks_error_is_raised_to_the_caller(keys):
    listener = Listener()
    listener.on_step = lambda run, metrics: 1 / 0
    with pytest.raises(ZeroDivisionError):
        megatron_patch.train(keys=keys, callbacks=[listener])
    assert listener.heard[-1] == ("end", None)


@pytest.mark.slow
def test_a_script_that_has_used_torchs_threads_can_train(keys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    script = f"""
        import megatron_patch, torch
        torch.ones(2000, 2000).exp().matmul(torch.ones(2000, 200))
        print(megatron_patch.train(keys={keys!r}).export)
    """
    result = run_python("-c", textwrap.dedent(script), timeout=100)
    assert result.stdout.splitlines()[-1].endswith("hf"), result.stderr


def test_patience_counts_across_resumes_and_exports_the_best(keys, chat_shards):
    keys |= {"run.patience": 2, "optimizer.lr": 0, "train.steps": 9}  # so no evaluation beats the first
    for change, message in [({"run.eval_every": 0}, "no evaluation is"), ({"data.path": chat_shards}, "no validation")]:
        with pytest.raises(megatron_patch.UserError, match=f"run.patience=2 has no effect.*{message}"):
            megatron_patch.train(keys=keys | change)
    first = megatron_patch.train(keys=keys, callbacks=[Listener(stop_at=2)])
    result = megatron_patch.train(first.dir, {"train.steps": 10})
    assert [line["step"] for line in result.metrics if "eval_loss" in line] == [0, 2, 4]
    assert exported_step(result.dir) == 0
    assert megatron_patch.train(result.dir, {"train.steps": 11}).metrics == result.metrics
    assert megatron_patch.train(result.dir, {"run.patience": 3}).metrics[-1]["step"] == 6


def test_patience_that_is_added_later_or_rolled_back_keeps_the_best_in_sight(keys, tmp_path, monkeypatch, capfd):
    def evaluate(self):
        step = self.state.step
        return {"step": step, "eval_loss": 1.0 + abs(step - 1), "eval_samples": 1, "eval_skipped": 0}

    def branch(origin, step, name, more):
        given = {"run.from": saved_checkpoints(origin.dir)[step], "run.dir": tmp_path / name, "train.steps": 9}
        return megatron_patch.train(keys=given | more), capfd.readouterr().out

    monkeypatch.setattr(trainer.Trainer, "evaluate", evaluate)
    first = megatron_patch.train(keys=keys | {"train.steps": 2, "run.eval_every": 1, "train.global_batch_size": 2})
    second, printed = branch(first, 2, "second", {"run.patience": 2, "train.skip_steps": [3]})
    assert second.metrics[-1]["step"] == 4, "steps 2 and 4 count, each once"
    assert "run.export: last -> best" in printed and "of step 2, the best of this branch" in printed
    third, printed = branch(second, 4, "third", {})
    assert third.metrics[-1]["step"] == 4
    checkpoint, converted = shlex.split(printed.partition("run: megatron-patch convert ")[2].splitlines()[0])
    api.convert(checkpoint, Path(converted))
    other, printed = branch(second, 4, "other", {"data.val_path": keys["data.path"] + "#1", "run.patience": 1})
    assert other.metrics[-1]["step"] == 5 and "convert" not in printed

    megatron_patch.train(first.dir, {"train.steps": 9, "run.patience": 1})
    assert exported_step(first.dir) == 1 and "run.export: last -> best" in capfd.readouterr().out
    assert_same_tensors(read_tensors(Path(converted)), read_tensors(first.dir / "hf"))
    assert megatron_patch.train(first.dir).export
