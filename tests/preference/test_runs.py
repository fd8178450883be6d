"""Whole runs on pairs: which model is their reference, and what they log and leave."""

import functools
import math
import multiprocessing
import os
import shutil
import signal

import pytest
import torch

from megatron_patch import UserError, api
from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.files import read_json
from megatron_patch.preference.task import PreferenceTask
from megatron_patch.training.request import read_request
from megatron_patch.training.saving import Saver
from tests.data.shards.sharding import write_rows
from tests.preference import peers
from tests.support import assert_same_tensors, read_metrics, read_tensors, run_settings, train
from tests.tasks.chat.servers import answer, call, messages_of, result, tool, user

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
RUN = "train.task=preference train.steps=3 train.global_batch_size=4 run.save_every=1 run.background_save=false"
BETA = 0.1


@pytest.fixture(scope="module")
def model(noisy_models):
    return noisy_models("qwen2_5_vl", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The shards, the keys of a run, and its validation pairs."""
    folder = tmp_path_factory.mktemp("pairs")
    write_dataset([peers.write_pairs(folder)], folder / "shards", workers=0, progress=False)
    held_out = peers.write_pairs(folder / "held_out", rows=3, seed=1)
    return folder / "shards", f"{RUN} data.val_path={held_out} data.seq_length=256", held_out


@pytest.fixture(scope="module")
def unbroken(model, pairs, tmp_path_factory):
    train(model, pairs[0], run := tmp_path_factory.mktemp("unbroken"), pairs[1])
    return run


def scores(model, held_out):
    """[pairs, 2], by transformers."""
    loaded, rows = peers.load(model), peers.read_pairs(held_out)
    with torch.no_grad():
        return torch.tensor([[peers.score(loaded, row, side).sum() for side in ("chosen", "rejected")] for row in rows])


def assert_rewards(run, reference, held_out):
    """Those of the last evaluation are of the export, which is a plain chat model, against this reference."""
    rewards, line = (
        BETA * (scores(run / "hf", held_out) - scores(reference, held_out)),
        read_metrics(run, "eval_loss")[-1],
    )
    lead = rewards[:, 0] - rewards[:, 1]
    expected = [*rewards.mean(dim=0), lead.mean(), (lead > 0).double().mean(), -lead.sigmoid().log().mean()]
    names = ("reward_chosen", "reward_rejected", "reward_margin", "pair_accuracy", "loss")
    assert [line[f"eval_{name}"] for name in names] == pytest.approx(list(map(float, expected)), abs=1e-5)
    assert lead.abs().min() > 1e-3 and line["eval_samples"] == 3


def test_it_begins_at_log_2_and_logs_its_rewards(model, pairs, unbroken):
    (first, *later), start = read_metrics(unbroken), read_metrics(unbroken, "eval_loss")[0]
    assert [first["loss"], start["eval_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-7)
    assert (first["reward_chosen"], first["reward_rejected"], first["pair_accuracy"]) == (0, 0, 0.5)
    assert first["worst_sample"]["loss"] == pytest.approx(math.log(2)) and first["samples"] == 4
    assert later[-1]["reward_margin"] > 0.1 and later[-1]["worst_sample"]["loss"] > later[-1]["loss"]
    assert_rewards(unbroken, model, pairs[2])
    assert "| `preference.loss` | `dpo` |" in (unbroken / "hf/README.md").read_text()
    assert read_json(saved_checkpoints(unbroken)[3] / "checkpoint.json")["format_version"] == 4


def test_a_run_killed_in_a_save_resumes_bit_identical_without_its_model(model, pairs, unbroken, tmp_path):
    def die_in_the_second_save():
        os.setsid()
        commit = Saver._commit
        Saver._commit = lambda *a: os.killpg(0, signal.SIGKILL) if a[2].name.endswith("2") else commit(*a)
        train(copy, pairs[0], run, pairs[1])

    copy, run = shutil.copytree(model, tmp_path / "model"), tmp_path / "run"
    (process := multiprocessing.get_context("fork").Process(target=die_in_the_second_save)).start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL and list(saved_checkpoints(run)) == [1]
    shutil.rmtree(copy)
    api.train_command([str(run)])
    assert_same_tensors(read_tensors(run / "hf"), read_tensors(unbroken / "hf"))
    for name in ("loss", "reward_margin", "eval_loss"):
        assert [line[name] for line in read_metrics(run, name)] == [line[name] for line in read_metrics(unbroken, name)]


@pytest.mark.slow
def test_a_stop_within_the_references_pass_saves_the_models_own_weights(model, pairs, unbroken, tmp_path):
    def stop_in_the_second_step():
        def signalling(*arguments, forward=PreferenceTask.reference_forward):
            if saved_checkpoints(tmp_path):
                os.kill(os.getpid(), signal.SIGUSR1)
            return forward(*arguments)

        PreferenceTask.reference_forward = signalling
        train(model, pairs[0], tmp_path, pairs[1])

    (process := multiprocessing.get_context("fork").Process(target=stop_in_the_second_step)).start()
    process.join(120)
    assert max(saved_checkpoints(tmp_path)) < 3
    api.train_command([str(tmp_path)])
    assert_same_tensors(read_tensors(tmp_path / "hf"), read_tensors(unbroken / "hf"))


@pytest.mark.slow
def test_the_reference_outlasts_overlap_experts_packs_and_a_skipped_step(noisy_models, pairs, tmp_path):
    """`evaluate` loads it as a model of its own, and swaps nothing."""
    layout = "parallel.expert=2 parallel.pipeline=2 parallel.overlap=true train.precision=bf16 train.balance_loss=0.1"
    keys = f"{pairs[1]} {layout} data.packing=true train.skip_steps=[2] run.background_save=true run.keep=1"
    train(model := noisy_models("qwen3_vl_moe", tie_word_embeddings=True), pairs[0], tmp_path, keys, 4)
    start, end = api.evaluate([model, tmp_path], keys={"train.precision": "bf16"})["models"]
    logged = read_metrics(tmp_path, "eval_loss")[-1]
    for side in ("chosen", "rejected"):
        expected = BETA * (end[f"eval_logp_{side}"] - start[f"eval_logp_{side}"])
        assert logged[f"eval_reward_{side}"] == pytest.approx(expected, abs=2e-3) and abs(expected) > 0.05


@pytest.mark.parametrize(
    ("layout", "nproc"),
    [
        ("parallel.context=2 parallel.overlap=true", 2),
        slow("parallel.tensor=2 parallel.sequence=true parallel.pipeline=2", 4),
        slow("parallel.pipeline=2 parallel.virtual_pipeline=2 parallel.overlap=true", 4),
    ],
)
def test_a_branch_on_other_data_and_ranks_keeps_the_reference(model, pairs, unbroken, tmp_path, layout, nproc):
    other = peers.write_pairs(tmp_path / "other", rows=3, seed=2)
    keys = f"run.from={unbroken} run.dir={tmp_path / 'run'} train.steps=5 data.path={pairs[2]} data.val_path={other}"
    api.train_command([*keys.split(), *layout.split()], nproc)
    assert_rewards(tmp_path / "run", model, other)


def test_a_continued_adapter_is_its_own_reference(model, chat_shards, pairs, tmp_path):
    """With learnt rows, a projector that trains beside it, and dropout."""
    first, run = tmp_path / "chat", tmp_path / "run"
    adapter = "lora.rank=4 lora.dropout=0.3 model.new_tokens=[cdcd] model.unfreeze=[projector] optimizer.lr=1e-2"
    train(model, chat_shards, first, f"{adapter} train.steps=1")
    lines = train(first / "adapter", pairs[0], run, f"{pairs[1]} train.steps=1")
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    api.train_command([str(run), "train.steps=2"])
    assert_rewards(run, first / "hf", pairs[2])


@pytest.mark.slow
def test_a_branch_from_a_chat_run_takes_its_reference_there(model, chat_shards, pairs, tmp_path):
    train(model, chat_shards, first := tmp_path / "chat", "train.steps=1")
    api.train_command([f"run.from={first}", f"run.dir={tmp_path / 'run'}", f"data.path={pairs[0]}", *pairs[1].split()])
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert_rewards(tmp_path / "run", first / "hf", pairs[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "nproc"),
    [
        ("internvl", "model.drop_path=0.5 data.augment=true data.seq_length=1024", 1),
        ("qwen3_vl_moe", "parallel.expert=2 train.precision=bf16 runtime.memory_gib=8", 2),
        ("qwen3_5", "lora.rank=4 data.packing=true runtime.memory_gib=8", 1),
    ],
)
def test_the_first_loss_is_log_2_whatever_is_drawn(noisy_models, pairs, tmp_path, family, settings, nproc):
    lines = train(noisy_models(family), pairs[0], tmp_path, f"{pairs[1]} {settings}", nproc)
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-7) != lines[-1]["loss"]


@pytest.mark.slow
def test_a_loss_that_begins_high_is_no_explosion(model, pairs, tmp_path):
    lines = train(model, pairs[0], tmp_path, f"{pairs[1]} preference.loss=ipo preference.beta=0.01")
    assert lines[0]["loss"] == pytest.approx(2500) and (tmp_path / "hf").is_dir()


@pytest.mark.slow
def test_pairs_of_calls_are_scored_as_the_exports_template_writes_them(model, tmp_path):
    """The model's own would drop them. The rejected side's result is not scored."""
    tools, question = [tool("f", x={"type": "integer"})], user("?")
    sides = [answer(calls=(call("f", x=1),))], [answer(calls=(call("f", x=2),)), result("no"), answer("b")]
    row = {"prompt": "?", "chosen": messages_of(sides[0]), "rejected": messages_of(sides[1]), "tools": tools}
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    (line,) = train(
        model, rows, tmp_path / "run", f"{RUN} train.steps=1 train.global_batch_size=1 data.seq_length=2048"
    )
    tokenizer, loaded = peers.processor_of(tmp_path / "run/hf").tokenizer, peers.load(model)

    def score(turns):
        """Of the last."""
        begun = tokenizer.apply_chat_template(messages_of(turns[:-1]), tools, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(messages_of(turns), tools)["input_ids"][:-1]])
        labels = ids.where(torch.arange(ids.shape[1]) >= len(begun), -100)
        return -loaded(input_ids=ids, labels=labels).loss.item() * (ids.shape[1] - len(begun))

    expected = score([question, *sides[0]]), score([question, *sides[1][:1]]) + score([question, *sides[1]])
    assert (line["logp_chosen"], line["logp_rejected"]) == pytest.approx(expected, rel=1e-5)


def test_inspect_replays_a_step(unbroken, command):
    assert "pairs.jsonl" in command("inspect", unbroken, "--step", 2)


def test_a_resume_cannot_change_the_loss(unbroken):
    with pytest.raises(UserError, match=r"as it started, with preference\.loss=dpo"):
        api.dry_run([str(unbroken), "train.steps=4", "preference.loss=ipo"])


def test_a_dry_run_has_its_own_rates_and_counts_prompts_that_are_not_shared(model, pairs, tmp_path):
    keys = [each for each in run_settings(model, pairs[0], tmp_path, pairs[1]) if not each.startswith("optimizer.lr")]
    said = api.dry_run(keys)
    assert " 1e-06\n" in said and "can have 257 tokens" in said
    said = api.dry_run([*keys, "lora.rank=4", "parallel.context=2"], 2)
    assert " 1e-05\n" in said and "can have 512 tokens" in said


def test_a_branch_inherits_no_key_of_another_loss_or_task(model, chat_shards, pairs, tmp_path):
    simpo = "preference.loss=simpo preference.beta=2.5 preference.gamma=0.5 train.steps=1 run.eval_first=false"
    train(model, pairs[0], first := tmp_path / "simpo", f"{RUN} data.seq_length=256 {simpo}")
    branch = [f"run.from={first}", f"run.dir={tmp_path / 'run'}", "train.steps=2"]
    assert "train.task: preference -> chat" in api.dry_run([*branch, "train.task=chat", f"data.path={chat_shards}"])
    assert read_request(branch).config["preference.beta"] == 2.5
    api.train_command([*branch, "preference.loss=dpo", f"data.val_path={pairs[2]}"])
    assert_rewards(tmp_path / "run", first / "hf", pairs[2])


def test_each_pair_counts_alike_in_its_datasets_loss(model, pairs, unbroken, tmp_path):
    keys = f"run.from={unbroken} run.dir={tmp_path} train.steps=4 data.path=[{pairs[0]},{pairs[2]}]"
    api.train_command([*keys.split(), "train.global_batch_size=11"])
    (line,) = read_metrics(tmp_path)
    summed = [each["loss"] * each["samples"] for each in line["datasets"].values()]
    assert len(summed) == 2 and sum(summed) / line["samples"] == pytest.approx(line["loss"])


def test_evaluate_gives_the_rewards_of_the_run(model, pairs, unbroken, tmp_path):
    """The copy of the export has no run, so its reference is the first model."""
    found = api.evaluate([model, unbroken, unbroken / "hf", shutil.copytree(unbroken / "hf", tmp_path / "copy")])
    (start, *trained), logged = found["models"], read_metrics(unbroken, "eval_loss")[-1]
    assert (start["eval_reward_margin"], start["eval_pair_accuracy"]) == (0, 0.5)
    for name in ("eval_loss", "eval_reward_chosen", "eval_reward_rejected", "eval_pair_accuracy"):
        assert [each[name] for each in trained] == pytest.approx([logged[name]] * 3, abs=1e-6)
    assert found["comparison"]["models"][1]["eval_loss"] == pytest.approx(logged["eval_loss"], abs=1e-6)
    assert "Token accuracy" not in str(found)


def test_evaluate_tells_apart_the_rows_of_files_with_one_name(model, pairs, tmp_path):
    files = [str(pairs[2]), str(peers.write_pairs(tmp_path, rows=3, seed=2))]
    found = api.evaluate(model, keys={"data.path": files, "train.task": "preference", "train.micro_batch_size": 1})
    assert [line["loss"] for line in found.predictions[0]] == pytest.approx([math.log(2)] * 6)


def test_evaluate_takes_the_run_as_a_chat_model_on_other_rows(chat_shards, unbroken):
    assert api.evaluate(unbroken, chat_shards, split="train", limit=2)["models"][0]["eval_token_accuracy"] is not None


def test_evaluate_refuses_a_reference_of_another_architecture(noisy_models, unbroken):
    with pytest.raises(UserError, match="which has another architecture"):
        api.evaluate([unbroken, noisy_models("qwen2_vl")])


@pytest.mark.slow
def test_evaluate_finds_the_reference_of_learnt_rows_on_any_ranks(model, pairs, tmp_path):
    keys = f"{pairs[1]} model.new_tokens=[cdcd] model.freeze=[embeddings,head] train.steps=2"
    train(model, pairs[0], tmp_path, keys)
    found = api.evaluate(tmp_path, keys={"parallel.pipeline": 2, "parallel.context": 2}, nproc=4)
    logged = read_metrics(tmp_path, "eval_loss")[-1]
    assert found["eval_reward_rejected"] == pytest.approx(logged["eval_reward_rejected"], abs=1e-5)
    assert sum(line["loss"] for line in found.predictions[0]) / 3 == pytest.approx(logged["eval_loss"], abs=1e-5)
