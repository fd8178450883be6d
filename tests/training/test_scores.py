"""Each sample's loss and correct labels, against transformers on one sample at a time."""

import functools

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from megatron_patch import open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.models.common import head
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.base import make_task
from megatron_patch.training.engine import Engine
from megatron_patch.training.measuring import evaluate
from tests.support import noisy_model, rewrite_tensors, write_shards


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It says "a" or "b", as the answers do. Later tokens tie with one of them, on each rank and in each chunk."""
    folder = noisy_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=False)
    a, b = transformers.AutoTokenizer.from_pretrained(folder).encode("ab")

    def with_ties(tensors):
        weight = tensors["lm_head.weight"]
        direction = weight[a].sign() / 16
        weight[:] = 0
        weight[a::2], weight[b::2] = direction, -direction
        return tensors

    rewrite_tensors(folder, with_ties)
    return folder


def one_at_a_time(folder, data, split):
    """{row: (summed loss, labels, correct labels)}"""
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    dataset, found = open_dataset(data, split), {}
    for index, batch in enumerate(open_loader(data, folder, split=split, batch_size=1, shuffle=False, repeat=False)):
        with torch.no_grad():
            logits = reference(**batch.to_transformers()).logits[batch.target >= 0]
        labels = batch.target[batch.target >= 0]
        loss = cross_entropy(logits, labels, reduction="sum").item()
        found[dataset.record(index)[1].row] = (loss, len(labels), int((logits.argmax(dim=1) == labels).sum()))
    return found


@pytest.fixture(scope="module")
def held_out(model, tmp_path_factory):
    data = write_shards(tmp_path_factory.mktemp("data"), rows=10, val_fraction=0.5)
    return data, one_at_a_time(model, data, "val")


def evaluate_on_rank(config):
    everyone, source = long_timeout_group(), open_start(config)
    task = make_task(source, config)
    groups = init_groups(plan_layout(config, source.architecture, "cpu", everyone.size()), everyone)
    engine, scores = Engine.for_evaluation(task, groups), {}
    assert not any(hasattr(each, "main_grad") for stage in engine.stages for each in stage.parameters())
    sets = task.validation(config.data.path, groups.megatron.dp.rank(), groups.layout.data) if groups.reads_data else {}
    return evaluate(engine, sets, 0.0, scores), scores


@pytest.mark.parametrize(
    ("layout", "nproc"),
    [
        ("", 1),
        ("parallel.tensor=2 parallel.sequence=true parallel.pipeline=2 parallel.virtual_pipeline=2", 4),
        ("parallel.context=2 parallel.overlap=true", 4),
    ],
)
def test_an_engine_without_gradients_scores_each_sample(model, held_out, monkeypatch, layout, nproc):
    data, expected = held_out
    monkeypatch.setattr(head, "MIN_CHUNK_COLUMNS", 50)
    keys = f"model.path={model} data.path={data} data.seq_length=256 runtime.device=cpu {layout}"
    line, scores = run_ranks(
        Launch("cpu", nproc, False), functools.partial(evaluate_on_rank, parse_config(keys.split()))
    )
    assert [each.origin.row for each in scores["shards"]] == list(expected)
    for each in scores["shards"]:
        assert (each.summed_loss, each.labels, each.correct) == pytest.approx(expected[each.origin.row], rel=1e-5)
    loss, labels, correct = map(sum, zip(*expected.values(), strict=True))
    assert 0 < correct < labels
    for summary in (line, line["datasets"]["shards"]):
        assert summary["eval_loss"] == pytest.approx(loss / labels, rel=1e-5)
        assert summary["eval_token_accuracy"] == correct / labels
