"""Every trained gradient: in one process against plain transformers, and in each layout against one process."""

import functools

import pytest
import transformers
from safetensors.torch import load_file

from megatron_patch.config.parse import parse_config
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.models.start import open_start
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.search.locator.module import Locator
from megatron_patch.search.locator.shape import read_shape
from megatron_patch.tasks.base import make_task
from tests.search.searching import WEIGHTS, encode, mean_terms
from tests.support import gradients
from tests.training.test_memory import build, kept_bytes

WHOLE_MODEL, ADAPTED = "lora.rank=0", "model.new_tokens=['[LOC]']"  # the token's rows train, as in a first run
LAYOUTS = {
    "alone": (1, ""),
    "tp2_sp": (2, "parallel.tensor=2 parallel.sequence=true"),
    "pp2": (2, "parallel.pipeline=2"),
    "dp2": (2, "parallel.overlap=true"),
    "tp2": (2, "parallel.tensor=2"),
    "pp2_recompute": (2, "parallel.pipeline=2 train.recompute=full"),
    "vpp2": (2, "parallel.pipeline=2 parallel.virtual_pipeline=2"),
    "tp2_sp_pp2": (4, "parallel.tensor=2 parallel.sequence=true parallel.pipeline=2"),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def settings(model, more=""):
    data = "data.seq_length=256 locator.zooms=[1] locator.absent=0 train.global_batch_size=4"
    return [f"model.path={model}", *data.split(), *more.split()]


def micro_batches(shards, task):
    """Two data-parallel ranks take two each. The second rank has no box, and the last micro-batch has no image."""
    encoder = task.encoder(training=True)
    first, second, referred, boxed, *chats = encode(encoder, require_dataset(shards, "train"), range(7))
    rows = [[[chats[1], first, referred], [second]], [[boxed]], [[chats[0]], [chats[2]]], [[chats[3]]]]
    return [encoder.collate([encoder.pack_selected_samples(row) for row in each]) for each in rows]


@pytest.fixture(scope="module")
def step(locators, search_shards):
    @functools.cache
    def run(kind, tuning, layout="alone"):
        (ranks, keys), batches = LAYOUTS[layout], functools.partial(micro_batches, search_shards)
        return gradients(settings(locators(kind), f"{tuning} {keys}"), ranks, batches)

    return run


def assert_close(actual, expected):
    (loss, ours), (expected_loss, theirs) = actual, expected
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert ours.keys() == theirs.keys()
    largest = max(value.abs().max() for value in theirs.values())
    for name, value in theirs.items():
        # A key's bias cannot change a softmax without rotary positions, so its gradient is only rounding.
        vanishes = name.endswith("k_proj.bias") and value.abs().max() < 1e-6 * largest
        error = (ours[name].view_as(value) - value).abs().max() / (largest if vanishes else value.abs().max())
        assert error <= 1e-5, name


def reference(folder, shards):
    """Each sample alone through transformers, with the grid cut from what its tower returns."""
    config = parse_config(settings(folder, WHOLE_MODEL))
    task = make_task(open_start(config), config)
    encoder, shape = task.encoder(training=True), read_shape(folder)
    model, locator = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval(), Locator(shape)
    stored = load_file(folder / "locator/model.safetensors")
    locator.load_state_dict({name.removeprefix("locator."): value for name, value in stored.items()})
    text, labels, predictions, targets = 0, 0, [], []
    for sample in encode(encoder, require_dataset(shards, "train"), range(7)):
        batch = encoder.batch([sample])
        inputs = batch.to_transformers()
        output, count = model(**inputs, output_hidden_states=True), (inputs["labels"] != -100).sum()
        text, labels = text + output.loss * count, labels + count
        for question in sample.questions:
            state = output.hidden_states[-1][:, inputs["input_ids"][0].tolist().index(shape.token_id) - 1]
            tokens = output.hidden_states[0][batch.image_input_mask]
            view = question.view if shape.encoder else tokens[question.view]
            predictions += locator(state, [view], [True])
            targets.append(question.target)
    assert sorted(len(target.boxes) for target in targets) == [1, 1, 2, 3]
    loss = text / labels + sum(WEIGHTS[name] * mean for name, mean in mean_terms(predictions, targets).items())
    loss.backward()
    live = dict(model.named_parameters()) | dict(locator.named_parameters("locator"))
    names = [name for rule in task.source.mapping.rules for name in rule.sources]
    return loss.item(), {name: live[task.source.mapping.live_name(name)].grad for name in names}


@pytest.mark.parametrize("kind", ["qwen", "internvl", "owl", slow("qwen3")])
def test_one_process_matches_transformers_with_the_heads(kind, step, locators, search_shards):
    loss, expected = reference(locators(kind), search_shards)
    frozen = ("locator.encoder.", "locator.box_head.") if kind == "owl" else ()
    expected = {name: value for name, value in expected.items() if not name.startswith(frozen)}
    assert_close(step(kind, WHOLE_MODEL), (loss, expected))


@pytest.mark.parametrize(
    ("kind", "tuning", "layout"),
    [
        ("qwen", ADAPTED, "tp2_sp_pp2"),
        ("qwen", ADAPTED, "dp2"),
        (
            "internvl",
            WHOLE_MODEL,
            "tp2_sp_pp2",
        ),  # the tower trains, so the grid's gradient goes back through the stages
        *(slow("qwen", ADAPTED, layout) for layout in ("tp2_sp", "pp2")),
        *(slow("qwen", WHOLE_MODEL, layout) for layout in ("tp2_sp", "pp2", "dp2", "vpp2")),
        *(slow(kind, WHOLE_MODEL, "tp2_sp_pp2") for kind in ("qwen3", "owl")),
        *(slow("internvl_v1", ADAPTED, layout) for layout in ("tp2_sp_pp2", "dp2")),
        slow("owl", WHOLE_MODEL, "dp2"),
        *(slow("qwen", f"{ADAPTED} model.unfreeze=[projector]", layout) for layout in ("tp2", "pp2_recompute")),
    ],
)
def test_each_layout_matches_one_process(kind, tuning, layout, step):
    assert_close(step(kind, tuning, layout), step(kind, tuning))


def test_by_default_the_heads_the_new_token_and_an_adapter_on_queries_and_values_train(step):
    trained = {name for name in step("qwen", ADAPTED)[1] if not name.startswith("locator.")}
    factors = {name for name in trained if "lora_" in name}
    assert len(factors) == 4 * 2 * 2 and all("q_proj" in name or "v_proj" in name for name in factors)
    assert [step("qwen", ADAPTED)[1][name].shape for name in trained - factors] == [(1, 64)] * 2


@pytest.mark.parametrize("kind", ["qwen", "owl"])
def test_the_trial_runs_the_locator_and_the_estimate_covers_it(locators, kind):
    def measure():
        engine = build(locators(kind), "lora.rank=0 data.seq_length=256 locator.mask_side=4")
        dearest = engine.task.dearest_micro_batch()
        return kept_bytes(engine, dearest, modules=[engine.stages[0].locator]), 4 * dearest.head_values

    counted, estimated = run_ranks(Launch("cpu", 1, False), measure)
    assert counted <= estimated <= 2 * counted
