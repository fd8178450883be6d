"""SmolVLM's loss, logits and every gradient against transformers and PEFT, on real ranks; and a run's export."""

import functools

import peft
import pytest
import torch

from megatron_patch import open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.runtime.launch import Launch, run_ranks
from tests.data.samples import picture
from tests.inference.peers import message, processed
from tests.models.tuning.peers import load, logits, peft_reference, relative_error, write_peft_adapter
from tests.models.tuning.test_gradients import compare_with
from tests.support import read_tensors, train
from tests.verification.test_parity import assert_matches, compare_packs_with_single_samples, verify

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
TP3_SP = "parallel.tensor=3 parallel.sequence=true"


@pytest.mark.parametrize(
    ("family", "settings", "nproc"),
    [
        ("idefics3", "", 1),
        ("idefics3", "parallel.tensor=3 data.max_tiles=4", 3),
        ("smolvlm", f"{TP3_SP} parallel.pipeline=2 train.recompute=full", 6),
        slow("smolvlm", f"{TP3_SP} parallel.vision=data", 3),  # as with the adapter below
        slow("smolvlm", "parallel.context=2 parallel.overlap=true train.micro_batch_size=1", 4),  # packs have CP2
        ("smolvlm", "parallel.pipeline=2 parallel.virtual_pipeline=2 train.recompute=selective", 2),
    ],
)
def test_each_layout_matches(noisy_models, family, settings, nproc):
    model = noisy_models(family)
    verdict = verify(model, settings, nproc)
    assert_matches(verdict.errors, model)
    assert verdict.passed and verdict.inputs.compared == 8


def test_packs_match_with_a_tied_head_and_tiles_that_the_patches_do_not_fill(noisy_models):
    model = noisy_models("smolvlm", side=26, scale=2, tie_word_embeddings=True)
    config = parse_config([f"model.path={model}", "parallel.context=2"])
    errors = run_ranks(Launch("cpu", 2, False), functools.partial(compare_packs_with_single_samples, config))
    assert_matches(errors, model)
    assert verify(model, "", 1, layers=1).passed


def test_a_frozen_tower_leaves_the_connector_training(noisy_models):
    model = noisy_models("idefics3")
    errors = verify(model, "model.freeze=[tower] train.recompute=full parallel.tensor=3", 3).errors
    assert_matches(errors, model, without="model.vision_model")


@pytest.mark.parametrize(("settings", "nproc"), [(TP3_SP, 3), ("parallel.tensor=3 parallel.vision=data", 3)])
def test_adapter_gradients_equal_pefts(noisy_models, tmp_path, settings, nproc):
    base = noisy_models("smolvlm")
    write_peft_adapter(base, tmp_path, target_modules=["q_proj", "out_proj", "fc1", "up_proj", "proj"])
    config = parse_config([f"lora.path={tmp_path}", "train.micro_batch_size=2", *settings.split()])
    errors = run_ranks(
        Launch("cpu", nproc, False), functools.partial(compare_with, peft_reference(base, tmp_path), config)
    )
    assert errors.worst < 1e-5 and "model.connector.modality_projection.proj.lora_A.weight" in errors.gradients


def test_the_towers_last_norm_goes_with_its_last_block(noisy_models):
    keys = [f"model.path={noisy_models('idefics3')}", "model.unfreeze_tower_blocks=1", "optimizer.tower_decay=0.5"]
    rates = plan_tuning(open_start(parse_config(keys)), parse_config(keys)).rates
    assert rates["tower.blocks.final_layernorm.weight"] == rates["tower.blocks.layers.1.mlp.linear_fc1.weight"] == 5e-6
    assert "tower.positions" not in rates


def test_a_tensor_size_that_does_not_divide_is_refused_with_those_that_do(noisy_models):
    with pytest.raises(UserError, match="Use one of: 1, 3"):
        verify(noisy_models("idefics3"), "parallel.tensor=2", 2)


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_a_packed_lora_run_exports_what_peft_merges_and_a_processor_that_does_not_split(
    noisy_models, chat_shards, tmp_path, family
):
    base, export = noisy_models(family), tmp_path / "hf"
    settings = "lora.rank=4 data.max_tiles=1 data.packing=true train.steps=3 optimizer.lr=1e-2 model.new_tokens=[<new>]"
    train(base, chat_shards, tmp_path, settings)
    batch = next(iter(open_loader(chat_shards, export, batch_size=6)))
    adapted = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")
    assert relative_error(logits(load(export), batch), logits(adapted, batch)) < 1e-5
    assert relative_error(logits(load(export), batch), logits(load(base), batch)) > 1e-2
    before, after = read_tensors(base), read_tensors(export)
    assert before.keys() == after.keys()
    assert all(torch.equal(after[name], value) for name, value in before.items() if "vision_model" in name)
    for folder, tiles in ((base, 10), (export, 1), (tmp_path / "adapter", 1)):
        _, inputs = processed(folder, [message("user", "image", "?")], images=[picture(50, 50)])
        assert inputs["pixel_values"].shape[1] == tiles
