import functools
import itertools
import json
import math

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_patch import UserError, open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training import engine
from megatron_patch.training.engine import Engine
from tests.support import (
    assert_same_tensors,
    gradients,
    read_metrics,
    read_tensors,
    train,
    write_annotations,
    write_shards,
)

IN_ORDER = "data.shuffle=false data.packing=false"


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("settings", "nproc"),
    [
        ("train.micro_batch_size=4", 1),
        ("parallel.tensor=2 parallel.sequence=true parallel.pipeline=2", 4),
        ("parallel.overlap=true parallel.tensor=2 parallel.vision=data", 4),
    ],
)
@pytest.mark.filterwarnings("error:.*already been dispatched")
def test_steps_equal_torch_adamw_on_the_transformers_model(
    noisy_models, chat_shards, tmp_path, monkeypatch, settings, nproc
):
    many_buckets = functools.partial(engine.DistributedDataParallelConfig, bucket_size=30_000)  # as in a real model
    monkeypatch.setattr(engine, "DistributedDataParallelConfig", many_buckets)
    source = noisy_models("qwen2_5_vl", tie_word_embeddings=True)
    keys = "train.steps=4 train.global_batch_size=4 optimizer.warmup_steps=2 optimizer.weight_decay=0.5"
    metrics = train(source, chat_shards, tmp_path, f"{IN_ORDER} {keys} optimizer.eps=1e-5 {settings}", nproc)

    model = load(source)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.5},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    batches = open_loader(chat_shards, source, batch_size=4, shuffle=False)
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    for line, batch, lr in zip(metrics, batches, [5e-4, 1e-3, 1e-3, 5e-4], strict=False):
        inputs = batch.to_transformers()
        loss = model(**inputs).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert norm > 1, "the test must clip"
        for group in adamw.param_groups:
            group["lr"] = lr
        adamw.step()
        adamw.zero_grad()
        assert (line["loss"], line["grad_norm"], line["lr"]) == pytest.approx((loss.item(), norm.item(), lr), rel=1e-5)
        assert line["tokens"] == inputs["attention_mask"].sum()
    torch.testing.assert_close(load(tmp_path / "hf").state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_an_annotation_file_trains_for_an_epoch_by_default_and_is_sharded_once(noisy_models, tmp_path):
    rows, run = write_annotations(tmp_path, rows=20), tmp_path / "run"
    metrics = train(noisy_models("qwen2_vl"), rows, run, "data.packing=false train.global_batch_size=4")
    assert [line["epoch"] for line in metrics] == [0.2, 0.4, 0.6, 0.8, 1.0]
    sharded_at = (run / "shards").stat().st_mtime_ns
    assert (
        len(train(noisy_models("qwen2_vl"), rows, run, "data.packing=false train.global_batch_size=4 train.epochs=1.4"))
        == 7
    )
    assert (run / "shards").stat().st_mtime_ns == sharded_at
    assert parse_config([str(run / "config.yaml")]).train.epochs == 1.4
    rows.write_text(rows.read_text().replace("Row", "Line"))
    with pytest.raises(UserError, match="cannot resume on other data"):
        train(noisy_models("qwen2_vl"), rows, run, "data.packing=false train.global_batch_size=4 train.epochs=2")


def test_packing_fills_rows_and_ends_with_the_epoch(noisy_models, chat_shards, tmp_path):
    metrics = train(noisy_models("qwen2_vl"), chat_shards, tmp_path, "data.packing=true train.global_batch_size=2")
    assert metrics[0]["samples"] > 2
    assert metrics[-2]["epoch"] < 1 == metrics[-1]["epoch"]


def test_one_step_moves_every_weight(noisy_models, chat_shards, tmp_path):
    source = noisy_models("qwen2_vl")
    train(source, chat_shards, tmp_path, "train.steps=1 optimizer.lr=1e-5")
    before, after = read_tensors(source), read_tensors(tmp_path / "hf")
    assert [name for name in before if torch.equal(before[name], after[name])] == []


def test_a_frozen_tower_keeps_its_values_on_text_alone(noisy_models, tmp_path):
    source, data = noisy_models("qwen2_5_vl"), write_shards(tmp_path, images=False)
    settings = "train.steps=2 model.freeze=[tower,projector] parallel.tensor=2 parallel.pipeline=2"
    train(source, data, tmp_path / "run", settings)
    before, after = read_tensors(source), read_tensors(tmp_path / "run/hf")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.startswith("visual.")}


def test_bf16_follows_fp32_and_keeps_updates_too_small_for_it(noisy_models, chat_shards, tmp_path):
    source, settings = noisy_models("qwen2_5_vl"), "train.steps=3 optimizer.lr=1e-5"
    exact = train(source, chat_shards, tmp_path / "fp32", settings)
    rounded = train(source, chat_shards, tmp_path / "bf16", f"{settings} train.precision=bf16 parallel.tensor=2", 4)
    assert [line["loss"] for line in rounded] == pytest.approx([line["loss"] for line in exact], rel=5e-3)
    assert rounded[0]["loss"] != exact[0]["loss"]
    moved = read_tensors(tmp_path / "bf16/hf")["model.norm.weight"] - read_tensors(source)["model.norm.weight"]
    assert 0 < moved.abs().max() < 1e-4  # bf16 has steps of 4e-3 there


def test_random_initialisation_needs_no_weights_and_is_the_same_in_any_layout(noisy_models, chat_shards, tmp_path):
    source = tmp_path / "model"
    source.mkdir()
    for file in noisy_models("qwen2_5_vl").iterdir():
        if file.suffix != ".safetensors":
            (source / file.name).write_bytes(file.read_bytes())
    with pytest.raises(UserError, match=r"no weights.*model\.init=random"):
        train(source, chat_shards, tmp_path / "refused", "train.steps=1")
    settings = "train.steps=1 optimizer.lr=0 model.init=random"
    (line,) = train(source, chat_shards, tmp_path / "one", settings)
    train(source, chat_shards, tmp_path / "two", f"{settings} parallel.tensor=2")
    assert_same_tensors(read_tensors(tmp_path / "two/hf"), read_tensors(tmp_path / "one/hf"))
    assert line["loss"] == pytest.approx(math.log(271), abs=0.2)


def poison(monkeypatch, calls, spoil):
    """Spoils the losses of some micro-batches on one rank."""
    forward, counter = ChatTask.forward, itertools.count(1)

    def spoilt(self, *arguments):
        losses = forward(self, *arguments)
        return spoil(losses) if next(counter) in calls and torch.distributed.get_rank() == 1 else losses

    monkeypatch.setattr(ChatTask, "forward", spoilt)


def infinite_gradient(losses):
    return losses + (losses - losses.detach()).sqrt()


@pytest.mark.parametrize("spoil", [lambda losses: losses + math.nan, infinite_gradient], ids=["loss", "gradient"])
def test_a_step_that_is_not_finite_changes_nothing(noisy_models, chat_shards, tmp_path, monkeypatch, spoil):
    source = noisy_models("qwen2_vl")
    settings = "train.global_batch_size=2 optimizer.schedule=constant"
    train(source, chat_shards, tmp_path / "one", f"{settings} train.steps=1", 2)
    poison(monkeypatch, {2}, spoil)
    metrics = train(source, chat_shards, tmp_path / "two", f"{settings} train.steps=2", 2)
    assert metrics[1]["grad_norm"] is None
    assert_same_tensors(read_tensors(tmp_path / "two/hf"), read_tensors(tmp_path / "one/hf"))
    monkeypatch.undo()
    assert math.isfinite(train(source, chat_shards, tmp_path / "two", f"{settings} train.steps=3", 2)[2]["grad_norm"])


def test_many_bad_steps_in_a_row_end_the_run(noisy_models, chat_shards, tmp_path, monkeypatch):
    poison(monkeypatch, range(2, 100), infinite_gradient)
    with pytest.raises(UserError, match="not finite in 5 steps in a row, up to step 6"):
        train(noisy_models("qwen2_vl"), chat_shards, tmp_path, "train.global_batch_size=2 train.steps=9", 2)


@pytest.mark.parametrize(
    ("settings", "nproc"),
    [
        ("train.micro_batch_size=2", 1),
        ("train.global_batch_size=4 parallel.overlap=true", 4),  # one rank gets no sample
        ("parallel.pipeline=2 parallel.virtual_pipeline=2 parallel.context=2", 4),
    ],
)
def test_evaluation_counts_each_sample_once(noisy_models, tmp_path, settings, nproc):
    source, data = noisy_models("qwen2_5_vl"), write_shards(tmp_path, val_fraction=0.125)
    train(source, data, tmp_path / "run", f"train.steps=2 run.eval_first=true run.eval_every=1 {settings}", nproc)
    lines = read_metrics(tmp_path / "run", "eval_loss")
    (batch,) = open_loader(data, source, split="val", batch_size=100, repeat=False)
    assert [(line["step"], line["eval_samples"]) for line in lines] == [(0, 3), (1, 3), (2, 3)]
    assert not any("loss" in line for line in lines)
    for line, folder in ((lines[0], source), (lines[2], tmp_path / "run/hf")):
        assert line["eval_loss"] == pytest.approx(load(folder)(**batch.to_transformers()).loss.item(), rel=1e-5)
        assert line["datasets"]["shards"]["eval_loss"] == line["eval_loss"]


def test_tensorboard_and_wandb_follow_a_run_across_a_restart(noisy_models, chat_shards, tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run, settings = tmp_path / "run", "run.tensorboard=true run.wandb_project=tests runtime.peak_tflops=0.1"
    for steps in (2, 3):
        metrics = train(noisy_models("qwen2_vl"), chat_shards, run, f"{settings} train.steps={steps}")
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [(e.step, e.value) for e in events] == [(line["step"], pytest.approx(line["loss"])) for line in metrics]
    sessions = [file.name for file in run.glob("wandb/offline-run-*/*.wandb")]
    assert sessions == [f"run-{json.loads((run / 'run.json').read_text())['id']}.wandb"] * 2
    assert all(0 < line["mfu"] < 1 and 0 < line["data_seconds"] < line["step_seconds"] for line in metrics)


@pytest.mark.parametrize(
    ("layout", "nproc"),
    [("parallel.overlap=true", 4), ("parallel.pipeline=2 parallel.virtual_pipeline=2 parallel.overlap=true", 4)],
)
def test_a_short_step_that_leaves_ranks_empty_has_the_gradient_of_one_process(noisy_models, tmp_path, layout, nproc):
    """Samples are joined by their tokens, so the ranks also run different numbers of micro-batches."""
    common = [f"model.path={noisy_models('qwen2_5_vl')}", "data.seq_length=128", "data.balance=false"]
    for rows in (1, 7):
        settings = [*common, f"data.path={write_shards(tmp_path / str(rows), rows=rows, seed=rows)}"]
        loss, expected = gradients([*settings, "train.micro_batch_size=1"])
        ours, actual = gradients([*settings, *layout.split()], nproc)
        assert ours == pytest.approx(loss, rel=1e-5)
        for name, gradient in expected.items():
            assert (actual[name] - gradient).abs().max() <= 1e-5 * gradient.abs().max() + 1e-8, name


def test_replicas_draw_other_dropout_masks_but_tensor_ranks_the_same(noisy_models, chat_shards, tmp_path, monkeypatch):
    draws, run = torch.zeros(4).share_memory_(), Engine.forward_backward

    def drawing(self, micro_batches):
        draws[torch.distributed.get_rank()] = torch.rand(())
        return run(self, micro_batches)

    monkeypatch.setattr(Engine, "forward_backward", drawing)
    train(noisy_models("qwen2_vl"), chat_shards, tmp_path, "train.steps=1 parallel.tensor=2", 4)
    assert draws[0] == draws[1] != draws[2] == draws[3]
