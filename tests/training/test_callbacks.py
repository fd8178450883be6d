import textwrap

import pytest

import megatron_patch
from megatron_patch.checkpoint.manifest import Manifest, saved_checkpoints
from megatron_patch.checkpoint.runs import exported_step
from tests.support import run_python, run_settings, write_shards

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
