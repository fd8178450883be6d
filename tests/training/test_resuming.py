import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time

import pytest
import torch

from megatron_patch import UserError, api
from megatron_patch.checkpoint.manifest import FORMAT_VERSION, Manifest, saved_checkpoints
from megatron_patch.training.trainer import Trainer
from tests.support import assert_same_tensors, edit_json, read_metrics, read_tensors, run_settings, train, write_shards
from toolkits.kill_and_resume import kill_and_resume

RUN = "train.steps=6 train.global_batch_size=4 run.save_every=1 run.keep=9 data.packing=true optimizer.eps=1e-5"
TP2, PP2 = "parallel.tensor=2 parallel.sequence=true", "parallel.pipeline=2"
ONE_RANK = "parallel.tensor=1 parallel.pipeline=1"


@pytest.fixture(scope="module")
def model(noisy_models):
    return noisy_models("qwen2_5_vl", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def unbroken(model, chat_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(model, chat_shards, folder, RUN)
    return folder


def rewind(run, step):
    """As if it had died just before saving the next step, in the middle of a line of metrics."""
    for later, folder in saved_checkpoints(run).items():
        if later > step:
            shutil.rmtree(folder)
    shutil.rmtree(run / "hf")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('0\n{"step": 7, "lo')
    return run


def rewound_copy(unbroken, tmp_path, step):
    return rewind(shutil.copytree(unbroken, tmp_path / "run"), step)


def assert_same_course(run, unbroken, tolerance=1e-5):
    ours, theirs = read_metrics(run), read_metrics(unbroken)
    for key in ("step", "tokens", "samples", "lr"):
        assert [line[key] for line in ours] == [line[key] for line in theirs]
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], rel=tolerance, abs=0)
    torch.testing.assert_close(read_tensors(run / "hf"), read_tensors(unbroken / "hf"), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((TP2, 2), (PP2, 2)),
        (("", 2), ("", 1)),
        (("", 1), ("parallel.overlap=true", 2)),
        ((f"{PP2} parallel.virtual_pipeline=2", 4), ("parallel.tensor=2 parallel.vision=data parallel.context=2", 4)),
        pytest.param(("parallel.tensor=2 parallel.vision=data", 4), ("parallel.tensor=4", 4), marks=pytest.mark.slow),
    ],
)
def test_any_layout_resumes_any_other(model, chat_shards, unbroken, tmp_path, before, after):
    keys = f"{RUN} run.save_every=3"
    train(model, chat_shards, tmp_path, f"{keys} {before[0]}", before[1])
    train(model, chat_shards, rewind(tmp_path, 3), f"{keys} {ONE_RANK} {after[0]}", after[1])
    assert_same_course(tmp_path, unbroken)


def test_resume_save_at_once_and_resume_again_without_the_model(chat_shards, unbroken, tmp_path):
    run = rewound_copy(unbroken, tmp_path, 2)
    assert len(train(tmp_path / "gone", chat_shards, run, f"{RUN} data.workers=2 run.time_limit_minutes=1e-9")) == 3
    assert not (run / "hf").exists()
    train(tmp_path / "gone", chat_shards, run, f"{RUN} run.background_save=false")
    assert_same_course(run, unbroken, tolerance=0)


def test_bf16_resumes_bit_for_bit(model, chat_shards, tmp_path):
    settings = f"{RUN} train.precision=bf16 model.freeze=[tower]"
    train(model, chat_shards, tmp_path / "whole", settings, 2)
    run = rewound_copy(tmp_path / "whole", tmp_path, 3)
    train(model, chat_shards, run, settings, 2)
    assert_same_course(run, tmp_path / "whole", tolerance=0)
    frozen = "visual.blocks.0.attn.qkv.weight"  # fp32 in the source, and never rounded
    assert torch.equal(read_tensors(run / "hf")[frozen], read_tensors(model)[frozen])


def test_a_rolled_back_run_exports_again_and_keeps_the_earlier_export(model, chat_shards, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(saved_checkpoints(run)[6])
    train(model, chat_shards, run, f"{RUN} optimizer.lr=0.1")
    assert_same_tensors(read_tensors(run / "hf.previous"), read_tensors(unbroken / "hf"))
    assert not torch.equal(*(read_tensors(folder / "hf")["model.norm.weight"] for folder in (run, unbroken)))
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="holds a finished model"):
        train(model, chat_shards, run, RUN)


def test_a_failing_evaluation_loses_no_step_and_is_made_up_for(model, tmp_path, monkeypatch):
    data, run = write_shards(tmp_path, val_fraction=0.2), tmp_path / "run"
    settings = "train.steps=3 run.save_every=2 run.background_save=false run.eval_first=false"
    with monkeypatch.context() as patch, pytest.raises(UserError, match="ZeroDivisionError"):
        patch.setattr(Trainer, "evaluate", lambda _: 1 / 0)
        train(model, data, run, settings)
    assert list(saved_checkpoints(run)) == [2]
    train(model, data, run, settings)
    assert [line["step"] for line in read_metrics(run, "eval_loss")] == [2, 3]


def test_changes_that_cannot_be_honoured_are_refused(model, noisy_models, chat_shards, unbroken, tmp_path):
    run = rewound_copy(unbroken, tmp_path, 3)
    before = (run / "config.yaml").read_bytes()
    for other_model, data, settings, reason in [
        (model, write_shards(tmp_path, seed=1), "", "dataset"),
        (model, chat_shards, "train.global_batch_size=8", "train.global_batch_size=4"),
        (model, chat_shards, "model.freeze=[tower]", r"model.freeze=\[\]"),
        (model, chat_shards, "data.seq_length=256", "data.seq_length=128"),
        (saved_checkpoints(run)[1], chat_shards, "", "To roll back"),
        (noisy_models("qwen2_5_vl"), chat_shards, "", "another model"),
    ]:
        with pytest.raises(UserError, match=reason):
            train(other_model, data, run, f"{RUN} {settings}")
    assert (run / "config.yaml").read_bytes() == before


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", flip_a_bit),
        (".metadata", os.unlink),
        ("checkpoint.json", lambda file: edit_json(file, format_version=FORMAT_VERSION ^ 4)),
        ("checkpoint.json", lambda file: os.truncate(file, 100)),
        ("checkpoint.json", lambda file: file.write_text(file.read_text().replace('"updates": 4', '"updates": 5'))),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(model, chat_shards, unbroken, tmp_path, capfd, name, damage):
    run = rewound_copy(unbroken, tmp_path, 4)
    damage(saved_checkpoints(run)[4] / name)
    train(model, chat_shards, run, RUN)
    output = capfd.readouterr()
    assert f"step_0000004 is damaged: {name}" in output.err and "Resuming at step 3" in output.out
    assert_same_course(run, unbroken, tolerance=0)


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(model, chat_shards, unbroken, tmp_path):
    run = rewound_copy(unbroken, tmp_path, 1)
    flip_a_bit(saved_checkpoints(run)[1] / "__0_0.distcp")
    with pytest.raises(UserError, match="No earlier one is whole"):
        train(model, chat_shards, run, RUN)


def test_a_checkpoint_from_a_later_release_is_not_taken_for_damage(model, chat_shards, unbroken, tmp_path, monkeypatch):
    run = rewound_copy(unbroken, tmp_path, 2)
    with monkeypatch.context() as patch:
        manifest = Manifest.read(saved_checkpoints(run)[2])
        patch.setattr("megatron_patch.checkpoint.manifest.FORMAT_VERSION", FORMAT_VERSION + 1)
        manifest.carried = {"newer": ("float32", (1,))}
        manifest.write(saved_checkpoints(run)[2])
    with pytest.raises(UserError, match="Upgrade megatron-patch"):
        train(model, chat_shards, run, RUN)


def test_a_failed_write_leaves_the_last_checkpoint_usable(model, chat_shards, unbroken, tmp_path):
    run, limits = rewound_copy(unbroken, tmp_path, 3), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))  # writes fail part-way, as on a full disk
    try:
        with pytest.raises(
            UserError, match=r"Could not save .*step_0000004: File too large.*resumes from \S+step_0000003"
        ):
            train(model, chat_shards, run, RUN, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(saved_checkpoints(run)) == [1, 2, 3]
    train(model, chat_shards, run, RUN)
    assert_same_course(run, unbroken, tolerance=0)


def test_the_newest_and_the_best_are_kept(model, tmp_path):
    data, run = write_shards(tmp_path, val_fraction=0.2), tmp_path / "run"
    settings = "train.global_batch_size=2 run.save_every=1 run.keep=2"
    train(model, data, run, f"{settings} train.steps=2")
    train(model, data, run, f"{settings} train.steps=6 optimizer.lr=0.2 optimizer.schedule=constant")  # ruins the model
    losses = {line["step"]: line["eval_loss"] for line in read_metrics(run, "eval_loss")}
    best = min(losses, key=losses.get)
    assert 1 < best < 5 and list(saved_checkpoints(run)) == [best, 5, 6]


def test_saving_by_the_clock(model, chat_shards, tmp_path):
    train(model, chat_shards, tmp_path, "train.steps=3 run.save_every=0 run.save_minutes=1e-9")
    assert list(saved_checkpoints(tmp_path)) == [1, 2, 3]


def train_as_own_group(*arguments):
    os.setsid()
    sys.exit(api.train_command(run_settings(*arguments)))


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGTERM), (os.kill, signal.SIGUSR1)])
def test_a_signal_saves_and_exits_and_a_second_run_is_refused_until_then(model, chat_shards, tmp_path, send, number):
    settings = f"train.steps=100000 run.save_every=0 data.workers=2 {PP2}"
    process = multiprocessing.get_context("fork").Process(
        target=train_as_own_group, args=(model, chat_shards, tmp_path, settings)
    )
    process.start()
    try:
        metrics = tmp_path / "metrics.jsonl"
        while process.is_alive() and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        with pytest.raises(UserError, match="Another run is using"):
            train(model, chat_shards, tmp_path, "train.steps=1")
        send(process.pid, number)
        process.join(60)
    finally:
        process.kill()
    assert process.exitcode == (143 if number == signal.SIGTERM else 0)
    ((step, folder),) = saved_checkpoints(tmp_path).items()
    Manifest.read(folder).check(folder)
    assert step == read_metrics(tmp_path)[-1]["step"]
    assert len(train(model, chat_shards, tmp_path, f"train.steps={step + 1}")) == step + 1


def test_a_run_killed_again_and_again_ends_bit_identical(tmp_path):
    result = kill_and_resume(tmp_path, kills=2, settings=("train.global_batch_size=2",))
    assert result["kills"] == 2 and result["same_weights"] and result["same_metrics"]


def test_a_folder_with_a_users_files_is_not_taken_over(model, chat_shards, tmp_path):
    shutil.copytree(model, tmp_path / "hf")
    with pytest.raises(UserError, match="already holds hf"):
        train(model, chat_shards, tmp_path, "train.steps=1")
    assert_same_tensors(read_tensors(tmp_path / "hf"), read_tensors(model))
