"""The export comes after the other ranks have left, or from a command of its own."""

import json
import shutil
import socket
import time
from contextlib import suppress

import psutil
import pytest

from megatron_patch import api
from megatron_patch.errors import UserError
from megatron_patch.registry import CALLBACKS
from megatron_patch.training import run as running
from megatron_patch.training.callbacks import Callback
from tests.support import assert_same_tensors, read_metrics, read_tensors, run_settings, train

pytestmark = pytest.mark.timeout(120)


class EndsEarly(Callback):
    def on_step(self, run, metrics):
        run.stop("enough")

    def on_end(self, run):
        (run.dir / "heard").write_text(json.dumps(run.export and run.export.name))


@pytest.fixture
def model(noisy_models):
    return noisy_models("qwen2_vl", num_hidden_layers=1)


def test_the_export_command_writes_what_train_would(model, chat_shards, tmp_path, command, monkeypatch):
    monkeypatch.setattr("megatron_patch.training.callbacks.CALLBACKS", {**CALLBACKS, "early": EndsEarly})
    run, keys = tmp_path / "run", run_settings(model, chat_shards, "run", "train.steps=9 lora.rank=2")
    assert command("export", "--status", *keys) == "unfinished\n"
    assert "no run whose training has ended" in command("export", *keys) and not run.exists()
    command("train", "--no-export", *keys)
    assert command("export", "--status", *keys) == "due\n" and not (run / "hf").exists()
    assert "has run.export=last" in command("export", run, "run.export=best")

    api.train_command([str(shutil.copytree(run, tmp_path / "copy"))])
    assert len(read_metrics(tmp_path / "copy")) == 1, "the callback's end was forgotten"
    assert "Finished at step 1" in command("export", *keys)
    assert command("export", "--status", run) == "exported\n" and (run / "heard").read_text() == '"hf"'
    for name in ("hf", "adapter"):
        assert_same_tensors(read_tensors(run / name), read_tensors(tmp_path / "copy" / name))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_the_other_ranks_have_left_before_the_export_ends(model, chat_shards, tmp_path, monkeypatch):
    def finish_when_alone(*arguments, **options):
        me = psutil.Process()
        others = [each for each in me.parent().children() if each != me and each.pid not in before]
        deadline = time.monotonic() + 20
        while any(map(is_alive, others)):
            assert time.monotonic() < deadline, "rank 1 is still there"
            time.sleep(0.02)
        return finish(*arguments, **options)

    finish, before = running.finish, {each.pid for each in psutil.Process().children()}
    monkeypatch.setattr(running, "finish", finish_when_alone)
    train(model, chat_shards, tmp_path, "train.steps=1", nproc=2)
    assert (tmp_path / "hf/model.safetensors").exists()


@pytest.mark.slow
def test_a_missing_wandb_key_is_found_before_the_weights_load(model, chat_shards, tmp_path, monkeypatch):
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_IDENTITY_TOKEN_FILE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(running, "Trainer", None)
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{nobody.getsockname()[1]}")
        with pytest.raises(UserError, match=r"logging in to Weights & Biases failed.*WANDB_MODE=offline"):
            train(model, chat_shards, tmp_path / "run", "run.wandb_project=tests")
