"""Qwen3-VL's loss, logits and every gradient against transformers, on real ranks; and its tensors."""

import functools

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from megatron_patch import UserError
from megatron_patch.config.parse import parse_config
from megatron_patch.models.common.sequence import rank_share
from megatron_patch.models.common.tower import Frames
from megatron_patch.models.family import family_of
from megatron_patch.models.locate import locate
from megatron_patch.models.source import read_model
from megatron_patch.models.weights import check_names
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.base import Losses
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.rows import probe_samples
from tests.models.test_conversion import descriptions, round_trip
from tests.support import assert_same_tensors, gradients, noisy_model, read_tensors, write_shards
from tests.verification.test_parity import TP2_SP, assert_matches, compare_packs_with_single_samples, verify

PP2 = "parallel.pipeline=2"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def tied(noisy_models):
    return noisy_models("qwen3_vl", tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("settings", "nproc"),
    [
        ("", 1),
        slow(f"{TP2_SP} {PP2} parallel.stage_layers=[2,2]", 4),
        (f"{TP2_SP} {PP2} parallel.stage_layers=[1,3] train.recompute=full", 4),  # DeepStack beyond the first stage
        slow("parallel.tensor=2 train.recompute=selective", 2),
        slow(f"{PP2} parallel.virtual_pipeline=2 parallel.stage_layers=[0,1,0,3]", 2),
        slow("parallel.context=2", 2),  # by default, with packs below
        slow("parallel.tensor=4 parallel.sequence=true", 4),
        slow(f"{TP2_SP} parallel.context=2 parallel.vision=data train.micro_batch_size=1", 4),
        slow(f"{PP2} parallel.stage_layers=[1,3] parallel.overlap=true train.micro_batch_size=1", 4),
    ],
)
def test_each_layout_matches(noisy_models, settings, nproc):
    model = noisy_models("qwen3_vl")
    assert_matches(verify(model, settings, nproc).errors, model)


@pytest.mark.parametrize(
    ("settings", "nproc"),
    [
        ("parallel.context=2 train.recompute=full", 2),
        slow(f"{TP2_SP} {PP2} parallel.stage_layers=[1,3] parallel.context=2 train.recompute=full", 8),
    ],
)
def test_packs_match_transformers_on_single_samples(tied, settings, nproc):
    job = functools.partial(compare_packs_with_single_samples, parse_config([f"model.path={tied}", *settings.split()]))
    assert_matches(run_ranks(Launch("cpu", nproc, False), job), tied)


def test_deepstacks_mergers_train_with_the_projector_alone(tied):
    settings = f"model.freeze=[tower,decoder,embeddings,head] train.recompute=full {PP2} parallel.stage_layers=[1,3]"
    errors = verify(tied, settings, 2).errors
    assert errors.gradients.keys() == {name for name in read_tensors(tied) if "merger" in name}
    assert errors.worst < 1e-5, errors


@pytest.mark.slow
def test_text_alone_matches_when_the_tower_must_run(tied, tmp_path):
    settings = (
        f"data.path={write_shards(tmp_path, images=False)} parallel.overlap=true {PP2} parallel.stage_layers=[1,3]"
    )
    assert_matches(verify(tied, settings, 4).errors, tied)


def test_taps_in_any_order_and_a_cut_model_match(tmp_path):
    tower = {"depth": 4, "num_heads": 2, "hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 64}
    tower |= {"num_position_embeddings": 144, "deepstack_visual_indexes": [3, 0, 2]}
    model = noisy_model(tmp_path, "qwen3_vl", vision_config=tower, num_hidden_layers=3)
    assert_matches(verify(model, "", 1).errors, model)
    errors = verify(model, "", 1, layers=2).errors
    assert errors.worst < 1e-5 and "model.visual.deepstack_merger_list.1.norm.bias" in errors.gradients


def coupling(features, hidden):
    return 0.01 * (features * hidden).sin().sum()


def forward_with_finish(task, model, micro_batch, groups):
    description = micro_batch.description
    share = rank_share(description.run, groups)

    def finish(losses, hidden, features):
        return Losses(losses, {"coupling": coupling(features[share.feature_rows], hidden[share.visual])}, {})

    return model(share, [Frames(each, description.grids[name]) for name, each in micro_batch.pixels.items()], finish)


@pytest.mark.parametrize(
    ("settings", "nproc"),
    [
        (f"{TP2_SP} {PP2} parallel.virtual_pipeline=2 parallel.stage_layers=[1,0,2,1] train.recompute=full", 4),
        slow("", 1),
        slow(f"parallel.context=2 {PP2} parallel.stage_layers=[0,4]", 4),
        slow(f"parallel.tensor=2 parallel.vision=data {PP2}", 4),
    ],
)
def test_features_carried_to_the_last_stage_get_their_gradient(tied, monkeypatch, settings, nproc):
    monkeypatch.setattr(ChatTask, "terms", ("coupling",))
    monkeypatch.setattr(ChatTask, "forward", forward_with_finish)
    encoder = ChatTask(read_model(locate(str(tied), weights=True)), parse_config([])).encoder(training=False)
    batches = [encoder.collate([sample]) for sample in probe_samples(encoder, 4)]
    _, ours = gradients([f"model.path={tied}", *settings.split()], nproc, batches)

    def add_term(_, __, given, output):
        if (visual := given["visual_pos_masks"]) is not None:
            coupling(given["inputs_embeds"][visual], output.last_hidden_state[visual]).backward(retain_graph=True)

    model = transformers.AutoModelForImageTextToText.from_pretrained(tied)
    model.model.language_model.register_forward_hook(add_term, with_kwargs=True)
    labels = sum(int((batch.run.targets >= 0).sum()) for batch in batches)
    for batch in batches:
        model(**batch.padded().to_transformers(), num_items_in_batch=labels).loss.backward()
    for name, parameter in model.named_parameters():
        assert (ours[name] - parameter.grad).abs().max() < 1e-5 * parameter.grad.abs().max(), name


@pytest.mark.parametrize("tie", [False, True])
def test_round_trip_is_exact(noisy_models, tmp_path, tie):
    source = noisy_models("qwen3_vl", torch.bfloat16, tie_word_embeddings=tie)
    back = round_trip(source, tmp_path)
    assert ("lm_head.weight" in read_tensors(back)) != tie
    assert_same_tensors(read_tensors(back), read_tensors(source))
    assert descriptions(back) == descriptions(source)


def test_the_released_config_maps_every_tensor_of_transformers(fixtures):
    folder = fixtures / "models/Qwen3-VL-4B-Instruct"
    source = read_model(locate(str(folder), weights=False), random_seed=0)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(source.config)
    expected = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    assert check_names(expected, source.mapping, True, folder) == expected
    rotary = model.model.language_model.rotary_emb
    axes = rotary.recomposition_frequencies(torch.arange(3)[:, None].repeat(1, 64))[:64]
    assert source.architecture.decoder.rope_axes == tuple(axes.tolist())


@pytest.mark.parametrize(("key", "value"), [("deepstack_visual_indexes", [0, 7]), ("num_position_embeddings", 24)])
def test_a_tower_that_contradicts_itself_is_refused(tied, key, value):
    config = transformers.AutoConfig.from_pretrained(tied)
    setattr(config.vision_config, key, value)
    with pytest.raises(UserError, match=key):
        family_of(tied).read_architecture(config)


def test_the_towers_flops_are_those_that_torch_counts(tied):
    model = transformers.AutoModelForImageTextToText.from_pretrained(tied, attn_implementation="eager")
    tower = family_of(tied).read_architecture(model.config).tower
    with FlopCounterMode(display=False) as counter:
        model.model.visual(torch.zeros(24, 3 * 2 * 16**2), torch.tensor([[1, 4, 6]]))
    second_copy = 2 * 24 * tower.hidden * 3 * 16**2  # of a still image, which we fold into the weight
    assert tower.frame_flops(4, 6) == counter.get_total_flops() - second_copy
