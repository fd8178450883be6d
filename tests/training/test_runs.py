"""A run's folder through its life: second commands, branches, the best step, divergence, and other people's files."""

import fcntl
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from megatron_patch import UserError, api
from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.models.locate import locate
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.trainer import Trainer
from tests.support import (
    assert_same_tensors,
    edit_json,
    read_metrics,
    read_tensors,
    rewrite_tensors,
    run_settings,
    train,
    write_annotations,
    write_shards,
)
from tests.training.test_resuming import flip_a_bit

pytestmark = pytest.mark.timeout(180)

KEYS = "train.steps=4 train.global_batch_size=4 run.save_every=1 run.keep=all optimizer.weight_decay=0.1"


@pytest.fixture(scope="module")
def model(noisy_models):
    return noisy_models("qwen2_vl", num_hidden_layers=2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("data"), val_fraction=0.2)


@pytest.fixture(scope="module")
def finished(model, data, tmp_path_factory):
    train(model, data, folder := tmp_path_factory.mktemp("finished"), KEYS)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def again(*words, nproc=None):
    return api.train_command([str(word) for word in words], nproc)


def every_byte(folder):
    return {path.relative_to(folder): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def recipe_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def course(run, name="loss"):
    return {line["step"]: line[name] for line in read_metrics(run, name)}


def test_a_copied_run_goes_on_by_its_folder_with_its_own_keys(finished, run, capfd):
    before = every_byte(finished)
    plan = api.dry_run([str(run), "train.steps=5"])
    assert "Would resume at step 4" in plan
    again(run, "train.steps=5")
    again(run / "config.yaml", "train.steps=6", "optimizer.beta1=0.8")
    assert every_byte(finished) == before
    assert list(saved_checkpoints(run)) == [1, 2, 3, 4, 5, 6]
    assert recipe_of(run)["optimizer"] == recipe_of(finished)["optimizer"] | {"beta1": 0.8}
    for text in (plan, output := capfd.readouterr().out, log := (run / "train.log").read_text()):
        assert "From step 5, train.steps: 4 -> 5" in text and "4 samples per step, 5 steps in all" in text
    assert "From step 6, optimizer.beta1: 0.9 -> 0.8" in log and "Training loss: first" in output
    starts = json.loads((run / "run.json").read_text())["starts"]
    assert [(start["step"], list(start["changes"])) for start in starts[:2]] == [(0, []), (4, ["train.steps"])]


def test_the_stored_keys_are_resolved(finished):
    keys = recipe_of(finished)
    assert (keys["train"]["precision"], keys["train"]["task"]) == ("fp32", "chat")
    assert (keys["optimizer"]["warmup_steps"], keys["run"]["export"], keys["run"]["eval_first"]) == (0.03, "last", True)


def test_relative_data_are_found_from_elsewhere_and_a_stored_layout_gives_way(model, data, tmp_path, monkeypatch):
    monkeypatch.chdir(data.parent)
    train(model, data.name, tmp_path, "train.steps=3 parallel.pipeline=2 run.time_limit_minutes=1e-9")
    monkeypatch.chdir("/")
    again(tmp_path, "train.steps=1", nproc=1)  # ends it where it stands
    assert list(course(tmp_path)) == [1] and recipe_of(tmp_path)["parallel"]["pipeline"] == 1
    shutil.rmtree(tmp_path / "hf")
    assert again(tmp_path) == 0 and (tmp_path / "hf").exists()


CHANGES = [
    *("optimizer.lr=5e-5", "optimizer.weight_decay=0", "optimizer.schedule=wsd", "optimizer.warmup_steps=50"),
    *("train.steps=2", "train.epochs=0.5", "train.seed=3", "train.global_batch_size=2", "train.micro_batch_size=2"),
    *("data.seq_length=256", "data.packing=true", "data.shuffle=false", "data.max_pixels=3136", "data.val_fraction=.1"),
    *("run.keep=1", "run.export=best", "run.eval_every=1", "run.tensorboard=true", "train.recompute=full"),
    *("lora.rank=2", "model.freeze=[tower]", "model.new_tokens=[<a>]", "model.init=random", "train.task=search"),
]


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_second_command_continues_or_refuses_and_leaves_every_byte(model, data, finished, tmp_path, is_finished):
    rng, outcomes = random.Random(is_finished), set()
    for number in range(8):
        run = shutil.copytree(finished, tmp_path / str(number))
        if not is_finished:
            shutil.rmtree(run / "hf")
            shutil.rmtree(saved_checkpoints(run)[4])
        typed = [*rng.sample(CHANGES, rng.choice([1, 1, 2])), *["train.steps=5"] * (rng.random() < 0.5)]
        words = [*(run_settings(model, data, run) if number % 2 else [run]), *typed]
        before, last = every_byte(run), max(saved_checkpoints(run))
        try:
            again(*words)
        except UserError as error:
            assert every_byte(run) == before and "Traceback" not in str(error), typed
            with pytest.raises(UserError):
                api.dry_run(list(map(str, words)))
            outcomes.add("refused")
        else:
            assert read_metrics(run)[:last] == read_metrics(finished)[:last] and max(course(run)) > last, typed
            outcomes.add("continued")
    assert outcomes == {"refused", "continued"}


def test_a_finished_run_says_so_and_refuses_a_second_experiment(model, data, run, capfd):
    before = every_byte(run)
    train(model, data, run, KEYS)
    assert "nothing was trained" in capfd.readouterr().out
    with pytest.raises(UserError, match=r"no step would use optimizer.lr: 0.001 -> 5e-05"):
        train(model, data, run, f"{KEYS} optimizer.lr=5e-5")
    assert every_byte(run) == before
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("keep: all", "keep: 1"))
    with pytest.raises(UserError, match=r"run.keep: all -> 1"):
        again(run)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("run.eval_every=1", "run.eval_every=1 has no effect.*data.val_fraction"),
        ("run.export=best", "run.export=best has no effect"),
        ("optimizer.warmup_steps=4", "warmup_steps=4 is longer than the run, which has 3 step"),
        ("optimizer.pretrained_lr=1e-5", "no effect without an adapter"),
    ],
)
def test_keys_that_cannot_take_effect_are_refused(model, chat_shards, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        api.dry_run(run_settings(model, chat_shards, tmp_path, keys))


def test_by_default_each_epoch_ends_with_a_short_step_a_save_and_an_evaluation(model, data, tmp_path):
    again(f"model.path={model}", f"data.path={data}", f"run.dir={tmp_path}", "train.epochs=2", nproc=2)
    sizes = list(course(tmp_path, "samples").values())
    held_out = read_metrics(tmp_path, "eval_loss")[0]["eval_samples"]
    assert sizes == [8, 8, 8 - held_out] * 2
    assert list(saved_checkpoints(tmp_path)) == [3, 6] and list(course(tmp_path, "eval_loss")) == [0, 3, 6]


def test_a_branch_goes_on_as_its_origin_did(finished, tmp_path):
    before = every_byte(finished)
    again(f"run.from={saved_checkpoints(finished)[2]}", f"run.dir={tmp_path}")
    assert course(tmp_path) == {step: course(finished)[step] for step in (3, 4)}
    assert_same_tensors(read_tensors(tmp_path / "hf"), read_tensors(finished / "hf"))
    assert every_byte(finished) == before


def test_a_branch_with_other_rows_trains_on_the_rest_of_the_epoch(finished, tmp_path):
    keys = ("train.epochs=1", "train.global_batch_size=2", "data.seq_length=120")
    again(f"run.from={saved_checkpoints(finished)[2]}", f"run.dir={tmp_path}", *keys)
    tokens = course(tmp_path, "tokens")
    assert tokens[3] + tokens[4] == course(finished, "tokens")[3] and read_metrics(tmp_path)[-1]["epoch"] == 1


def test_the_best_step_needs_no_scheduled_save_and_is_what_the_folder_means(model, data, tmp_path, capfd):
    run, keys = tmp_path / "run", "train.steps=6 optimizer.lr=0.6 optimizer.warmup_steps=6 run.save_every=0"
    train(model, data, run, f"{keys} run.eval_every=1 run.export=best")
    losses = course(run, "eval_loss")
    best = min(losses, key=losses.get)
    assert 0 < best < 6 and list(saved_checkpoints(run)) == [best, 6]
    assert f"best {losses[best]:.4f} (step {best})" in capfd.readouterr().out
    api.convert(str(run), tmp_path / "converted")
    assert_same_tensors(read_tensors(tmp_path / "converted"), read_tensors(run / "hf"))

    shutil.rmtree(run / "hf")
    flip_a_bit(saved_checkpoints(run)[best] / "__0_0.distcp")
    with pytest.raises(UserError, match=r"damaged.*Nothing was exported"):
        again(run)
    assert not (run / "hf").exists()


def test_a_run_that_only_got_worse_exports_its_start_as_the_best(model, data, tmp_path):
    train(model, data, tmp_path, "train.steps=1 optimizer.lr=1 run.export=best")
    assert_same_tensors(read_tensors(tmp_path / "hf"), read_tensors(model))


@pytest.mark.parametrize("damage", [flip_a_bit, lambda file: os.truncate(file, 1000)])
def test_a_damaged_export_is_written_again(finished, run, damage):
    damage(run / "hf/model.safetensors")
    again(run)
    assert every_byte(run / "hf") == every_byte(finished / "hf")


@pytest.mark.parametrize("keys", ["optimizer.lr=1e30", "optimizer.lr=1e39", "optimizer.lr=1e5 run.save_every=1"])
def test_sound_checkpoints_outlive_a_divergence(finished, run, keys):
    with pytest.raises(UserError, match=r"(not finite|exploded).*resumes from \S+step_0000004"):
        again(run, "train.steps=30", "run.keep=1", "optimizer.schedule=constant", *keys.split())
    assert every_byte(run / "hf") == every_byte(finished / "hf")
    again(run, "train.steps=5", "optimizer.lr=1e-3")
    assert course(run)[5] < course(run)[1]


@pytest.mark.parametrize(
    "keys", ["optimizer.lr=1e30 train.steps=1", "optimizer.eps=1e-50 train.steps=3", "optimizer.lr=10 train.steps=2"]
)
def test_a_model_that_breaks_in_the_last_steps_is_not_exported(model, chat_shards, tmp_path, keys):
    with pytest.raises(UserError, match=r"(not finite|exploded).*neither saved nor exported"):
        train(model, chat_shards, tmp_path, keys, nproc=2)
    assert not saved_checkpoints(tmp_path) and not (tmp_path / "hf").exists()


def test_a_model_that_starts_broken_is_refused_by_name(model, chat_shards, tmp_path):
    broken = shutil.copytree(model, tmp_path / "model")
    rewrite_tensors(broken, lambda all_: all_ | {"model.norm.weight": all_["model.norm.weight"] * torch.nan})
    with pytest.raises(UserError, match=r"model\.norm\.weight is not finite"):
        train(broken, chat_shards, tmp_path / "run")


def test_pruning_leaves_links_the_users_files_and_what_is_being_read(run, tmp_path):
    saved = saved_checkpoints(run)
    saved[1].symlink_to(shutil.move(saved[1], tmp_path / "elsewhere"))
    (saved[2] / "notes.txt").write_text("the good one")
    (run / ".mine.partial-1").mkdir()
    reading = locate(str(saved[3]), weights=True)
    again(run, "train.steps=6", "run.keep=1")
    assert list(saved_checkpoints(run)) == [1, 2, 3, 6] and (run / ".mine.partial-1").exists()
    assert reading.folder.exists() and "Removed" in (run / "train.log").read_text()


@pytest.mark.parametrize("stamp", ['{"tool": "other"}', '{"id": "7"}', "[]", None])
def test_another_tools_folder_is_left_alone(model, tmp_path, stamp):
    run, rows = tmp_path / "run", write_annotations(tmp_path, images=False)
    with pytest.raises(UserError):
        train(model, tmp_path / "mistyped.jsonl", run)
    (run / "config.yaml").write_text("mine: true")
    if stamp:
        (run / "run.json").write_text(stamp)
    before = every_byte(run)
    with pytest.raises(UserError, match="which no megatron-patch run wrote"):
        train(model, rows, run)
    assert every_byte(run) == before


def test_storage_without_locks_still_refuses_a_second_run(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    with RunFolder(tmp_path).held(), pytest.raises(UserError, match="Another run"), RunFolder(tmp_path).held():
        pass
    with RunFolder(tmp_path).held():
        pass


def test_the_models_folder_is_read_once(model, chat_shards, tmp_path, monkeypatch):
    source, step = shutil.copytree(model, tmp_path / "model"), Trainer.step

    def step_and_meddle(trainer):
        if trainer.state.step == 0:
            edit_json(source / "config.json", rope_theta=7.0)
            source.rename(tmp_path / "gone")
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", step_and_meddle)
    train(source, chat_shards, tmp_path / "run", "train.steps=1")
    assert (tmp_path / "run/hf/config.json").read_bytes() == (model / "config.json").read_bytes()


def test_a_model_replaced_in_place_is_refused_and_one_that_is_gone_is_not(model, chat_shards, tmp_path, monkeypatch):
    source, run = shutil.copytree(model, tmp_path / "model"), tmp_path / "run"
    monkeypatch.chdir(tmp_path.parent)
    source = source.relative_to(tmp_path.parent)
    train(source, chat_shards, run, "train.steps=2 run.time_limit_minutes=1e-9")
    name = "model.layers.0.self_attn.q_proj.bias"
    rewrite_tensors(source, lambda tensors: tensors | {name: tensors[name] + 1})
    with pytest.raises(UserError, match=r"another model.*Leave model\.path out"):
        train(source, chat_shards, run, "train.steps=2")
    monkeypatch.chdir("/")  # from where the same words name nothing
    assert len(train(source, chat_shards, run, "train.steps=2")) == 2


def test_a_run_that_an_earlier_release_finished_trains_on_and_exports_anew(run):
    stamp = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps({key: stamp[key] for key in ("id", "exported_step")}))
    assert locate(str(run), weights=False).folder.name == "step_0000004"
    again(run, "train.steps=5")
    assert locate(str(run), weights=False).folder.name == "step_0000005" and (run / "hf.previous").exists()


def test_a_fault_in_the_validation_data_loses_no_step(model, tmp_path, monkeypatch):
    data, step = write_shards(tmp_path, val_fraction=0.2), Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda trainer: (data / "val-000000.tar").touch() or step(trainer))
    with pytest.raises(UserError, match="changed or replaced"):
        train(model, data, tmp_path / "run", "train.steps=4 run.save_every=0 run.eval_every=2", nproc=2)
    assert list(saved_checkpoints(tmp_path / "run")) == [2]
    with pytest.raises(UserError, match="best step so far, 0, has no checkpoint"):
        api.dry_run([str(tmp_path / "run"), "run.export=best"])


def test_the_skip_limit_holds_on_a_small_set_and_in_validation(model, tmp_path):
    rows = [{"question": f"Row {number}", "answer": "a" * (200 if number % 3 else 1)} for number in range(30)]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UserError, match=r"more than data.max_skipped=0.05.*too_long"):
        train(model, path, tmp_path / "a")
    short = [row | {"answer": "a"} for row in rows[:10]]
    data = write_two_splits(tmp_path, short, rows[:6])
    with pytest.raises(UserError, match=r"4 of 6 validation samples were skipped.*too_long"):
        train(model, data, tmp_path / "b", nproc=2)
    train(model, data, tmp_path / "b", "data.max_skipped=0.7")
    assert set(course(tmp_path / "b", "eval_skipped").values()) == {4}


def write_two_splits(folder, training, validation):
    for name, rows in {"train": training, "val": validation}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        write_dataset([folder / f"{name}.jsonl"], folder / name, split=name, workers=0, progress=False)
    splits = {name: {"path": name} for name in ("train", "val")}
    (folder / "both.yaml").write_text(
        yaml.safe_dump({"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits})
    )
    return folder / "both.yaml"


def exit_with_status(arguments):
    try:
        os._exit(api.train_command(arguments))
    except UserError as error:
        Path(arguments[2].split("=")[1], "error").write_text(str(error))
        os._exit(1)


@pytest.mark.parametrize(("harm", "status"), [(signal.SIGSTOP, 143), (signal.SIGKILL, 1)])
def test_a_stalled_or_dead_worker_loses_no_step(model, chat_shards, tmp_path, harm, status):
    arguments = run_settings(model, chat_shards, tmp_path, "train.steps=100000 run.save_every=0 data.workers=1")
    process = multiprocessing.get_context("fork").Process(target=exit_with_status, args=(arguments,))
    process.start()
    try:
        metrics = tmp_path / "metrics.jsonl"
        while process.is_alive() and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        ((worker,),) = (rank.children() for rank in psutil.Process(process.pid).children())
        worker.send_signal(harm)
        if harm == signal.SIGSTOP:
            time.sleep(1)
            process.terminate()
        process.join(60)
    finally:
        process.kill()
    assert process.exitcode == status
    assert list(saved_checkpoints(tmp_path)) == [max(course(tmp_path))]
    assert harm == signal.SIGSTOP or "died" in (tmp_path / "error").read_text()
