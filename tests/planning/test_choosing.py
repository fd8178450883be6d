"""The search against train's own checks and against trying everything, and the estimate of time by itself."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from megatron_patch import UserError, api
from megatron_patch.config.parse import parse_config
from megatron_patch.models.common.decoder import _pipeline_settings
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.common.stack import stack_config
from megatron_patch.models.start import open_start
from megatron_patch.planning.cards import read_card
from megatron_patch.planning.choosing import Planner
from megatron_patch.planning.job import Job, with_keys
from megatron_patch.planning.keys import LAYOUT_KEYS, TRIED_KEYS
from megatron_patch.planning.timing import Timing, pipeline_seconds
from megatron_patch.planning.workload import full_rows
from megatron_patch.tasks.base import make_task
from megatron_patch.training.request import read_request
from tests.planning.releases import release
from tests.support import run_settings

FAMILIES = ["qwen2_vl", "qwen3_vl_moe", "internvl", "qwen3_5"]
FIXED = [
    *("parallel.tensor=2", "parallel.tensor=1", "parallel.pipeline=2", "parallel.context=2", "parallel.expert=2"),
    *("parallel.vision=data", "parallel.vision=tensor", "parallel.sequence=false", "parallel.stage_layers=[1,1,1,1]"),
    *("train.micro_batch_size=2", "train.recompute=none", "train.recompute=1", "lora.rank=2", "train.task=preference"),
    *("runtime.memory_gib=0.012", "data.packing=true"),
]


def listed_and_accepted(model, data, run_dir, gpus, keys):
    arguments = run_settings(model, data, run_dir, " ".join(keys))
    asked = [each for each in arguments if not each.startswith("data.path=")]
    try:
        layouts = api.plan_command(asked, gpus, "H100", None, False).layouts
    except UserError as error:
        assert "No layout" in str(error)
        return 0
    before = parse_config(arguments)
    source, before = open_start(before), before.flat()
    for each in layouts:
        request = read_request([*arguments, *(f"{key}={value}" for key, value in each["keys"].items())], gpus)
        config = request.config
        changed = {key for key, value in config.flat().items() if value != before[key]}
        assert changed <= set(TRIED_KEYS) - {key.partition("=")[0] for key in keys}
        api._check_training(request, "cpu", gpus)
        layout = plan_layout(config, source.architecture, "cpu", gpus)
        assert layout.ranks == gpus
        stack_config(source.architecture.decoder, layout, **_pipeline_settings(layout))  # Megatron's own checks
        task = make_task(source, config)
        if not config.train.task:  # the data are chats
            task.loader(data, 0, layout.data).close()
    return len(layouts)


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.slow)], ids=["few", "many"])
def test_train_accepts_every_listed_layout(noisy_models, chat_shards, tmp_path, seeds):
    listed = 0
    for seed in seeds:
        rng, model = random.Random(seed), noisy_models(FAMILIES[seed % len(FAMILIES)])
        gpus, rows = rng.choice([1, 2, 3, 4, 6, 7, 8, 12, 16, 64]), rng.choice([1, 2, 6, 8, 24, 128])
        fixed = {key.partition("=")[0]: key for key in rng.sample(FIXED, rng.randrange(4))}
        keys = [*fixed.values(), f"train.global_batch_size={rows}"]
        listed += listed_and_accepted(model, chat_shards, tmp_path, gpus, keys)
    assert listed >= len(seeds)


def planner_for(fixtures, tmp_path, name, gpus, keys="", card="H100", free=LAYOUT_KEYS):
    config = parse_config([f"model.path={release(fixtures, name, tmp_path)}", "model.init=random", *keys.split()])
    task = make_task(source := replace(open_start(config), lacks_inputs=True), config)
    return Planner(Job(source, config, task, full_rows(source, config, task)), read_card(card), "cuda", gpus, free)


@pytest.mark.parametrize(
    ("name", "gpus", "card"), [("Qwen2.5-VL-7B-Instruct", 8, "A100 40GB"), ("Qwen3-VL-30B-A3B-Instruct", 8, "H200")]
)
def test_no_layout_with_trains_own_split_beats_the_first(fixtures, tmp_path, name, gpus, card):
    planner, others = planner_for(fixtures, tmp_path, name, gpus, "train.global_batch_size=16", card), []
    sizes = [1, 2, 4, 8]
    for values in itertools.product(sizes, [True], sizes, [1, 2], sizes, sizes, [None, "data"], [None]):
        config = with_keys(planner.job.config, dict(zip(LAYOUT_KEYS, values, strict=True)))
        if math.prod(values[0:5:2]) <= gpus and (values[2] > 1 or values[3] == 1):
            try:
                others.append(planner.judge(config))
            except UserError:
                continue
    fitting = [each.step_seconds for each in others if each.fits]
    (best,) = planner.best(1)
    assert 0 < len(fitting) < len(others) and best.step_seconds <= 1.001 * min(fitting)
    assert planner.judge(best.config).step_seconds == best.step_seconds and best.peak.fits


def test_stages_are_split_for_memory_where_a_split_by_work_overflows(fixtures, tmp_path):
    keys = "parallel.pipeline=4 parallel.expert=2 train.global_batch_size=32"
    planner = planner_for(
        fixtures, tmp_path, "Qwen3-VL-30B-A3B-Instruct", 8, keys, "H100,memory=83", ["parallel.stage_layers"]
    )
    assert not planner.judge(planner.job.config).fits and planner.best(1)[0].peak.fits


def test_time_knows_what_learns_and_what_leaves_a_node(fixtures, tmp_path):
    def seconds(keys, card="H100,memory=1000", gpus=8):
        planner = planner_for(
            fixtures, tmp_path, "Qwen2.5-VL-7B-Instruct", gpus, f"train.global_batch_size=16 {keys}", card
        )
        return planner.judge(planner.job.config).step_seconds

    full = seconds("")
    assert seconds("lora.rank=16") < seconds("model.freeze=[tower]") < full < seconds("train.recompute=selective")
    assert 1.25 < seconds("train.recompute=full") / full < 4 / 3  # one pass more than three, but for the head
    within, across = (seconds("parallel.tensor=4", f"H100,memory=1000,network=5,node={node}", 4) for node in (4, 2))
    assert within == seconds("parallel.tensor=4", gpus=4) < across / 2


def test_only_the_groups_that_megatron_spreads_over_nodes_use_the_network(fixtures, tmp_path):
    from megatron.core.parallel_state import RankGenerator

    planner = planner_for(fixtures, tmp_path, "Qwen3-VL-30B-A3B-Instruct", 32, "train.global_batch_size=32")
    timing, plain = Timing(planner.job, planner.card), planner.judge(planner.job.config).layout
    for tensor, context, expert in itertools.product([1, 2, 8], [1, 2], [2, 16]):
        layout = replace(plain, tensor=tensor, context=context, pipeline=2, data=16 // tensor // context, expert=expert)
        dense = RankGenerator(tp=tensor, ep=1, dp=layout.data, pp=2, cp=context, order="tp-cp-ep-dp-pp")
        sparse = RankGenerator(tp=1, ep=expert, dp=layout.expert_copies, pp=2, cp=1, order="tp-cp-ep-dp-pp")
        groups = [
            (dense, "tp", 1),
            (dense, "cp", tensor),
            (dense, "dp-cp", tensor),
            (sparse, "ep", 1),
            (sparse, "dp", expert),
        ]
        for generator, kind, stride in groups:
            ranks = generator.get_ranks(kind)[0]
            assert timing._in_one_node(len(ranks), stride, layout) == sum(rank < 8 for rank in ranks)


def test_the_bubble_is_that_of_megatrons_paper(fixtures, tmp_path):
    """(p - 1) / (v m) of the work, in Narayanan et al. 2021, section 2.2."""
    planner = planner_for(fixtures, tmp_path, "Qwen2.5-VL-7B-Instruct", 4, "parallel.pipeline=4")
    for chunks in (1, 2):
        layout = replace(planner.judge(planner.job.config).layout, virtual_pipeline=chunks)
        assert pipeline_seconds(layout, [[1 / chunks] * chunks] * 4, 8) == 8 * (1 + 3 / (chunks * 8))
