"""Whole runs of a mixture of experts."""

import functools
import re
import shutil

import pytest
import torch
import transformers

from megatron_patch import api, open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.data.media.errors import MediaError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.runtime.groups import from_all_ranks, init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training import engine
from megatron_patch.training.fitting import try_dearest_step
from megatron_patch.training.optimizer import Optimizer
from tests.support import read_metrics, run_settings, train, write_shards
from tests.training.test_resuming import assert_same_course, rewound_copy
from toolkits.kill_and_resume import kill_and_resume

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
EP2 = "parallel.expert=2"


@pytest.fixture(scope="module")
def model(noisy_models):
    return noisy_models("qwen3_vl_moe")


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("settings", "nproc", "balance", "trained"),
    [
        (f"{EP2} parallel.tensor=2 train.recompute=full", None, 0.0, ""),
        slow(f"{EP2} parallel.tensor=2 parallel.overlap=true", 4, 0.5, ""),
        slow(f"{EP2} parallel.pipeline=2 parallel.virtual_pipeline=2 parallel.overlap=true", None, 0.5, ""),
        slow(
            f"{EP2} model.freeze=[tower,projector,embeddings,decoder,head] model.unfreeze=[experts]", 4, 0.5, "experts"
        ),
        slow(f"{EP2} model.freeze=[experts] parallel.overlap=true", None, 0.5, "^(?!.*experts)"),
    ],
)
@pytest.mark.filterwarnings("error:.*already been dispatched")
def test_steps_and_their_metrics_equal_torch_adamw_on_transformers(
    model, chat_shards, tmp_path, monkeypatch, settings, nproc, balance, trained
):
    many_buckets = functools.partial(engine.DistributedDataParallelConfig, bucket_size=30_000)
    monkeypatch.setattr(engine, "DistributedDataParallelConfig", many_buckets)
    keys = "train.steps=3 train.global_batch_size=4 data.shuffle=false data.packing=false run.profile=[3,3]"
    adam = "optimizer.eps=1e-5 optimizer.weight_decay=0 optimizer.clip_grad=0.1"
    lines = train(model, chat_shards, tmp_path, f"{keys} {adam} train.balance_loss={balance} {settings}", nproc)

    peer = load(model)
    peer.config.text_config.router_aux_loss_coef = balance
    parameters = [each for name, each in peer.named_parameters() if re.search(trained, name)]
    adamw = torch.optim.AdamW(parameters, betas=(0.9, 0.95), eps=1e-5, weight_decay=0)
    assert len(lines) == 3
    for line, batch in zip(lines, open_loader(chat_shards, model, batch_size=4, shuffle=False), strict=False):
        inputs = batch.to_transformers()
        output = peer(**inputs, output_router_logits=True)
        output.loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        assert norm > 0.1, "the test must clip"
        adamw.param_groups[0]["lr"] = line["lr"]
        adamw.step()
        adamw.zero_grad()
        real = inputs["attention_mask"].flatten().bool()
        busiest = max(logits[real].topk(2).indices.flatten().bincount().max() for logits in output.router_logits)
        expected = output.loss, norm, output.aux_loss, busiest / real.sum()
        found = [line[name] for name in ("loss", "grad_norm", "balance_loss", "busiest_expert_share")]
        assert found == pytest.approx([each.item() for each in expected], rel=1e-5)
    torch.testing.assert_close(load(tmp_path / "hf").state_dict(), peer.state_dict(), atol=1e-5, rtol=0)
    assert re.search(r"decoder +experts +head", (tmp_path / "train.log").read_text())


def test_a_run_with_uneven_ranks_resumes_bit_for_bit_and_under_another_size(model, tmp_path, monkeypatch):
    """Three samples validate. In the first step, one rank's only sample does not decode."""
    add_pixels, data = ChatTaskEncoder.add_pixels, write_shards(tmp_path, val_fraction=0.125)
    doomed = next(iter(open_loader(data, model, batch_size=1, shuffle=False))).__key__[0]

    def failing(encoder, piece, members):
        if piece.__key__ == doomed:
            raise MediaError("damaged")
        return add_pixels(encoder, piece, members)

    monkeypatch.setattr(ChatTaskEncoder, "add_pixels", failing)
    keys = "train.steps=4 train.global_batch_size=2 data.packing=false data.shuffle=false data.max_skipped=0.5"
    keys += " run.save_every=1 run.keep=9 run.eval_every=0 run.eval_first=false optimizer.eps=1e-5"
    lines = train(model, data, whole := tmp_path / "whole", f"{keys} train.balance_loss=0.5 {EP2}")
    assert lines[0]["skipped"] == 1
    for size, tolerance in ((2, 0), (1, 1e-5)):
        train(model, data, run := rewound_copy(whole, tmp_path, 1), f"parallel.expert={size}")
        assert_same_course(run, whole, tolerance)
        ours, theirs = (read_metrics(each, "eval_loss")[-1] for each in (run, whole))
        assert theirs["eval_samples"] == 3 and ours["eval_loss"] == pytest.approx(theirs["eval_loss"], rel=1e-5)
        shutil.rmtree(run)


@pytest.mark.slow
def test_a_run_that_is_killed_ends_bit_identical(tmp_path):
    result = kill_and_resume(tmp_path, kills=2, settings=(EP2,), family="qwen3_vl_moe")
    assert result["kills"] == 2 and result["same_weights"] and result["same_metrics"]


@pytest.mark.slow
def test_bf16_resumes_bit_for_bit_with_copies_of_the_experts(model, chat_shards, tmp_path):
    settings = f"{EP2} train.precision=bf16 train.steps=3 run.save_every=1 runtime.memory_gib=1"
    train(model, chat_shards, tmp_path / "whole", settings, 4)
    train(model, chat_shards, run := rewound_copy(tmp_path / "whole", tmp_path, 1), settings, 4)
    assert_same_course(run, tmp_path / "whole", tolerance=0)


@pytest.mark.slow
def test_the_counting_pass_draws_the_dropout_of_the_pass_that_trains(model, chat_shards, tmp_path):
    settings = "train.steps=3 lora.rank=4 lora.dropout=0.5 optimizer.lr=0.1 train.balance_loss="
    off, faint = (train(model, chat_shards, tmp_path / factor, settings + factor) for factor in ("0", "1e-20"))
    for name in ("loss", "balance_loss"):
        assert [line[name] for line in faint] == pytest.approx([line[name] for line in off], rel=1e-6)


def test_each_rank_reads_and_holds_what_the_estimate_says_and_the_trial_spreads_its_tokens(model):
    config = parse_config([f"model.path={model}", EP2, "runtime.memory_gib=1", "data.seq_length=256"])

    def measure():
        everyone, source = long_timeout_group(), open_start(config)
        groups = init_groups(plan_layout(config, source.architecture, "cpu", 2), everyone)
        built = engine.Engine(ChatTask(source, config), groups)
        optimizer = Optimizer(built, config.optimizer)
        optimizer.load_weights(source.weights)
        try_dearest_step(built, optimizer)
        blocks = [block for some in built.placements.values() for block in some]
        moments = [block for block in optimizer.blocks_to_save() if block.key.startswith("optimizer.")]
        sizes = [sum(block.data.nbytes for block in some) for some in (blocks, moments)]
        assert [built.memory.weights, built.memory.optimizer] == pytest.approx(sizes, rel=0.005)
        assert built.expert_metrics()["busiest_expert_share"] < 0.4
        assert not built.stages[0].config.moe_router_force_load_balancing
        return from_all_ranks(everyone, {(b.global_offset[0], len(b.data)) for b in blocks if ".experts." in b.key})

    assert run_ranks(Launch("cpu", 2, False), measure) == [{(0, 4)}, {(4, 4)}]


def test_a_dry_run_takes_the_ranks_that_the_experts_need(model, chat_shards, tmp_path):
    settings = "parallel.expert=4 parallel.tensor=2 parallel.pipeline=2"
    text = api.dry_run(run_settings(model, chat_shards, tmp_path / "run", settings))
    assert re.search(r"TP2\+SP x PP2 .* x DP2, EP4, .* 8 rank", text)
