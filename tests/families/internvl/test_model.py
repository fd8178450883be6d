"""InternVL's loss, logits and every gradient against transformers, on real ranks."""

import functools
import json
import shutil
from dataclasses import replace

import pytest
import torch

from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.families.internvl import vision
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.common.tower import Frames
from megatron_patch.models.start import open_model, open_start
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.engine import Engine
from megatron_patch.training.optimizer import Optimizer
from tests import support
from tests.families.internvl.building import TOWERS
from tests.support import edit_json, gradients, write_shards
from tests.verification.test_parity import TP2_SP, assert_matches, compare_packs_with_single_samples, verify

FEW_TILES = "data.max_tiles=3 data.video_max_frames=4"


@pytest.mark.parametrize(("settings", "nproc"), [("", 1), (f"{TP2_SP} parallel.pipeline=2 train.recompute=full", 4)])
@pytest.mark.parametrize("tower", TOWERS)
def test_both_towers_match(noisy_models, tower, settings, nproc):
    model = noisy_models("internvl", tower=tower)
    verdict = verify(model, f"{FEW_TILES} {settings}", nproc)
    assert verdict.layout.replicated_tower == (nproc > 1 and tower == "rms_norm")
    assert_matches(verdict.errors, model)


@pytest.mark.parametrize("tower", TOWERS)
def test_packs_match_under_context_parallelism(noisy_models, tower):
    model = noisy_models("internvl", tower=tower)
    config = parse_config([f"model.path={model}", "parallel.context=2", *FEW_TILES.split()])
    errors = run_ranks(Launch("cpu", 2, False), functools.partial(compare_packs_with_single_samples, config))
    assert_matches(errors, model)


@pytest.mark.parametrize(
    ("language", "tower", "tied"),
    [("internlm2", "layer_norm", False), ("phi3", "rms_norm", False), ("qwen2", "layer_norm", True)],
)
def test_the_original_format_matches(noisy_models, language, tower, tied):
    model = noisy_models("internvl_chat", language=language, tower=tower, tie_word_embeddings=tied)
    assert_matches(verify(model, f"{FEW_TILES} parallel.tensor=2", 2).errors, model)


@pytest.mark.parametrize(("select_layer", "used"), [(-3, 1), (0, 0)])
def test_blocks_beyond_the_select_layer_neither_run_nor_train(noisy_models, select_layer, used):
    model = noisy_models("internvl", select_layer=select_layer)
    settings = f"{FEW_TILES} parallel.overlap=true train.recompute=full model.unfreeze=[vision_tower]"
    unused = tuple(f"vision_tower.encoder.layer.{layer}." for layer in range(used, 3))
    assert_matches(verify(model, settings, 2 if used else 1).errors, model, without=unused)


def test_text_alone_matches_while_the_tower_joins_the_collectives(noisy_models, tmp_path):
    model, data = noisy_models("internvl", tower="rms_norm"), write_shards(tmp_path, images=False)
    assert_matches(verify(model, f"data.path={data} {TP2_SP} parallel.overlap=true", 2).errors, model)


def test_adapters_on_the_first_layers_of_an_original_with_shuffle_v1_match(noisy_models, tmp_path):
    model = shutil.copytree(noisy_models("internvl_chat", language="internlm2"), tmp_path / "model")
    edit_json(model / "config.json", ps_version="v1")
    errors = verify(model, f"{FEW_TILES} {TP2_SP} lora.rank=2 lora.targets=[all-linear]", 2, layers=1).errors
    assert errors.worst < 1e-5
    assert {"mlp1.3.lora_A.weight", "vision_model.encoder.layers.0.attn.qkv.lora_B.weight"} < errors.gradients.keys()
    assert not any(".layers.1." in name for name in errors.gradients)


def test_a_key_bias_whose_gradient_is_only_noise_does_not_fail_bf16(noisy_models):
    assert verify(noisy_models("internvl", tower="layer_norm"), f"{FEW_TILES} train.precision=bf16", 1).passed


def on_tower(settings, use):
    """Builds the model on one rank, and gives its tower to `use`."""

    def run():
        config = parse_config(settings)
        source = open_start(config)
        groups = init_groups(plan_layout(config, source.architecture, "cpu", 1), long_timeout_group())
        engine = Engine(ChatTask(source, config), groups)
        Optimizer(engine, config.optimizer).load_weights(source.weights)
        with torch.no_grad():
            return use(engine.stages[0].tower).tolist()

    return torch.tensor(run_ranks(Launch("cpu", 1, False), run))


@pytest.mark.parametrize(
    ("version", "cells"),
    [
        ("v2", [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]),
        ("v1", [[0, 1, 4, 5], [8, 9, 12, 13], [2, 3, 6, 7], [10, 11, 14, 15]]),
    ],
)
def test_pixel_shuffle_of_a_numbered_grid(noisy_models, tmp_path, version, cells):
    model = shutil.copytree(noisy_models("internvl_chat", select_layer=0), tmp_path / "model")
    edit_json(model / "config.json", ps_version=version)

    def shuffle(tower):
        for parameter in tower.patch_embedding.parameters():
            parameter.zero_()
        tower.positions.view(17, -1).copy_(torch.arange(-1, 16)[:, None])
        tower.projector = torch.nn.Identity()
        return tower.encode([Frames(torch.zeros(16, 588, dtype=torch.uint8), [(4, 4)])]).view(4, 4, -1)[..., 0]

    assert on_tower([f"model.path={model}"], shuffle).tolist() == cells


def test_drop_path_rises_with_depth_keeps_the_mean_and_rests_in_evaluation(noisy_models):
    def factors(tower):
        kept = tower.plan(4000, 2).kept[..., 0, 0]
        assert tower.eval().plan(3, 2).kept is None
        return kept

    kept = on_tower([f"model.path={noisy_models('internvl')}", "model.drop_path=0.5"], factors)
    assert torch.equal(kept[..., ::2], kept[..., 1::2]), "a tile's rows go together"
    assert not torch.equal(kept[2, 0], kept[2, 1]), "each branch draws for itself"
    assert (kept == 0).float().mean(dim=(1, 2)).tolist() == pytest.approx([0, 0.25, 0.5], abs=0.02)
    assert kept.mean(dim=(1, 2)).tolist() == pytest.approx([1, 1, 1], abs=0.04)


@pytest.mark.parametrize("tower", TOWERS)
def test_random_draws_keep_the_ranks_copies_of_every_gradient_equal(noisy_models, chat_shards, tower, monkeypatch):
    """A replicated tower's ranks draw for different numbers of tiles, and the decoder's dropout follows."""
    monkeypatch.setattr(
        support, "open_start", lambda config, verifying: with_dropout(open_start(config, verifying=True))
    )
    settings = f"model.path={noisy_models('internvl', tower=tower)} data.path={chat_shards} data.max_tiles=3"
    settings += " parallel.tensor=2 model.drop_path=0.5 lora.rank=2 model.unfreeze=[tower,norm]"
    _, found = gradients(settings.split(), 2)  # it compares the copies
    assert found["language_model.model.layers.0.self_attn.q_proj.lora_A.weight"].abs().max() > 0


def with_dropout(source):
    return replace(source, adapter=replace(source.adapter, dropout=0.5))


def test_drop_path_gives_the_same_gradients_sharded_and_recomputed(noisy_models, chat_shards, monkeypatch):
    draw = vision.InternViT._draw_kept
    monkeypatch.setattr(vision.InternViT, "_draw_kept", lambda *given: (torch.manual_seed(given[1]), draw(*given))[1])
    settings = [f"model.path={noisy_models('internvl')}", f"data.path={chat_shards}", *FEW_TILES.split()]
    plain, _ = gradients(settings)
    loss, expected = gradients([*settings, "model.drop_path=0.6"])
    _, actual = gradients([*settings, "model.drop_path=0.6", "train.recompute=full", *TP2_SP.split()], 2)
    assert abs(loss - plain) > 1e-4
    for name, value in expected.items():
        assert (actual[name] - value).abs().max() <= 1e-5 * max(value.abs().max(), 1e-4), name


@pytest.mark.parametrize("size", ["1B", "2B", "4B"])
def test_the_released_configs_build_shrunk(noisy_models, fixtures, tmp_path, size):
    model = shutil.copytree(noisy_models("internvl_chat"), tmp_path / "model")
    config = json.loads((fixtures / f"models/InternVL2-{size}/config.json").read_bytes())
    (model / "config.json").write_text(json.dumps(config))
    whole = open_model(str(model), random_seed=0)
    weights = sum(torch.Size(shape).numel() for rule in whole.mapping.rules for shape in rule.sources.values())
    assert round(weights / 1e9, 1) == {"1B": 0.8, "2B": 2.2, "4B": 4.1}[size]
    # Phi-3's heads keep their width, for which it lists 48 rotary factors.
    sizes = {"hidden_size": 192, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
    config["llm_config"] |= sizes | {"num_hidden_layers": 1, "torch_dtype": "float32"}
    config["vision_config"] |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 56}
    config["llm_config"] |= {"vocab_size": 300, "pad_token_id": 256, "bos_token_id": 256, "eos_token_id": 258}
    (model / "config.json").write_text(json.dumps(config | {"force_image_size": 56, "torch_dtype": "float32"}))
    assert verify(model, f"model.init=random {FEW_TILES}", 1).errors.worst < 1e-5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"downsample_ratio": 0.25}, "downsample_ratio=0.25"),
        ({"ps_version": "v3"}, "ps_version=v3"),
        ({"select_layer": -5}, "from -4 to 3"),
        ({"llm_config": {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}}, "mistral. Supported"),
        ({"vision_config": None}, "cannot read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(noisy_models, tmp_path, keys, message):
    model = shutil.copytree(noisy_models("internvl_chat"), tmp_path / "model")
    edit_json(model / "config.json", **keys)
    with pytest.raises(UserError, match=message):
        open_model(str(model))
