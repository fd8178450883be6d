"""The parts of the estimate that real ranks of a test's size cannot show."""

import itertools
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
from megatron.core.pipeline_parallel.schedules import get_pp_rank_microbatches, get_schedule_table

from megatron_patch.config.parse import parse_config
from megatron_patch.models.common.footprint import keeping
from megatron_patch.models.common.layers import DenseMLP, LayerKind
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.planning.memory import ModelMemory, Recomputed, schedule_moments
from megatron_patch.planning.sizes import Sizes
from megatron_patch.tasks.chat.task import ChatTask

NOTHING = Recomputed(0, 0)


def opened(model, settings=""):
    config = parse_config([f"model.path={model}", "data.seq_length=512", *settings.split()])
    return open_start(config), config


def first_rank(source, config, ranks=1, total=None):
    layout = plan_layout(config, source.architecture, "cuda", ranks)
    return ModelMemory(source, plan_tuning(source, config)).rank(layout, 0, total)


@pytest.mark.parametrize(("ranks", "chunks", "rounds"), list(itertools.product((2, 4, 8), (2, 3), (2, 5))))
def test_the_moments_hold_the_fullest_of_megatrons_interleaved_schedule(ranks, chunks, rounds):
    count, draw = rounds * ranks, random.Random(0)
    order = [chunk for _, chunk in get_schedule_table(count, chunks, ranks)]
    for rank in range(ranks):
        group = SimpleNamespace(size=lambda: ranks, rank=lambda rank=rank: rank)
        link = SimpleNamespace(pp_group=group, virtual_pipeline_model_parallel_size=chunks)
        warm_up = get_pp_rank_microbatches(count, chunks, ranks, p2p_communicator=link)[2]
        forward, backward = [(chunk, 1) for chunk in order], [(chunks - 1 - chunk, -1) for chunk in order]
        turns = itertools.chain(*itertools.zip_longest(forward[warm_up:], backward))
        kept, working = ([draw.random() for _ in range(chunks)] for _ in range(2))
        held = fullest = 0
        for chunk, sign in filter(None, [*forward[:warm_up], *turns]):
            fullest = max(fullest, held + kept[chunk] * (sign > 0) + working[chunk])
            held += sign * kept[chunk]
        moments = schedule_moments(ranks, chunks, rank, count)
        ours = max(sum(n * size for n, size in zip(flying, kept, strict=True)) + working[at] for flying, at in moments)
        assert ours == pytest.approx(fullest)


@dataclass(frozen=True)
class Hungry(DenseMLP):
    def footprint(self, shape, usage):
        return keeping(usage.size(10_000))

    def split(self, name):
        return None


def test_a_kind_of_layer_states_its_own_activations_and_sharding(noisy_models):
    source, config = opened(noisy_models("qwen2_vl"), "parallel.tensor=2")
    decoder, sizes = source.architecture.decoder, Sizes(lengths=(512,), labelled=512)
    architecture = replace(source.architecture, decoder=replace(decoder, pattern=(LayerKind(mlp=Hungry()),)))
    usual, hungry = (first_rank(each, config, 2) for each in (source, replace(source, architecture=architecture)))
    assert hungry.parameters - usual.parameters == 4 * 3 * decoder.hidden * decoder.ffn // 2
    assert hungry.peak(sizes, NOTHING, 1).decoder == pytest.approx(4 * 512 * 10_000 * 2, rel=0.05)


def test_an_image_that_fills_a_row_is_not_shared_out(noisy_models):
    def tower_bytes(max_pixels):
        source, config = opened(noisy_models("qwen2_vl"), f"parallel.context=4 data.max_pixels={max_pixels}")
        sizes = Sizes.of(ChatTask(source, config).dearest_micro_batch())
        assert sizes == Sizes.dearest(source.architecture.tower, 512, frame_tokens=max_pixels // 28**2)
        return first_rank(source, config, 4).peak(sizes, NOTHING, 1).tower

    assert tower_bytes(512 * 28**2) > 3 * tower_bytes(16 * 28**2)


def test_after_one_micro_batch_has_fitted_a_dearer_one_is_still_estimated(noisy_models):
    source, config = opened(noisy_models("qwen2_vl"))
    light, dear = (Sizes.dearest(source.architecture.tower, length) for length in (64, 512))
    memory = first_rank(source, config, total=first_rank(source, config).peak(light, NOTHING, 1).needed)
    assert [memory.recomputed(each, 1) == NOTHING for each in (light, dear, light)] == [True, False, True]
