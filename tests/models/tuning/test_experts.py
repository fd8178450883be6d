"""Adapters on a mixture of experts, against PEFT; and the names of its pieces."""

import functools
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.start import open_model, open_start
from megatron_patch.models.tuning.plan import describe_tuning, plan_tuning
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.verification.reference import Reference
from tests.models.test_expert_files import copy_in_layout
from tests.models.tuning.peers import load, logits, peft_reference, relative_error, write_peft_adapter
from tests.models.tuning.test_exports import first_batch
from tests.models.tuning.test_gradients import compare_with
from tests.support import assert_same_tensors, edit_json, read_tensors, train

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BOTH = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
STEPS = "optimizer.lr=1e-2 optimizer.schedule=constant train.global_batch_size=2"


@pytest.fixture(scope="module")
def base(noisy_models):
    return noisy_models("qwen3_vl_moe")


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    patterns = {"rank_pattern": {"gate_up_proj": 8}, "alpha_pattern": {r"1\.mlp\.experts\.down_proj": 3}}
    write_peft_adapter(base, folder, r=3, target_modules=["q_proj"], target_parameters=BOTH, **patterns)
    return folder


def by_expert(peer):
    """PEFT's gradients under our names, with a row for each expert."""

    def reference(*arguments):
        found, gradients = peer(*arguments), {}
        for name, value in found.gradients.items():
            if ".experts." in name:
                name = name.replace("experts.lora", "experts.down_proj.lora").replace("base_layer", "gate_up_proj")
                value = torch.stack(value.chunk(8) if "lora_A" in name else [value[:, e::8] for e in range(8)])
            gradients[name] = value
        return Reference(found.loss, found.logits, gradients)

    return reference


@pytest.mark.parametrize(
    ("settings", "nproc"),
    [
        ("", 1),
        ("parallel.expert=2", 2),
        slow("parallel.expert=2 parallel.overlap=true", 4),
        slow("parallel.tensor=2 train.recompute=selective", 2),
        slow("parallel.expert=2 parallel.tensor=2 parallel.pipeline=2 train.recompute=full", 4),
        slow("parallel.expert=2 parallel.context=2", 2),
    ],
)
def test_gradients_equal_pefts(base, adapter, settings, nproc):
    config = parse_config([f"lora.path={adapter}", "train.micro_batch_size=2", *settings.split()])
    job = functools.partial(compare_with, by_expert(peft_reference(base, adapter)), config)
    errors = run_ranks(Launch("cpu", nproc, False), job)
    assert len(errors.gradients) == len(load_file(adapter / "adapter_model.safetensors"))
    assert errors.worst < 1e-5, errors


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": [], "target_parameters": ["gate_up_proj", "experts.down_proj"], "modules_to_save": ["gate"]},
        {"target_modules": ["o_proj"], "target_parameters": ["0.mlp.experts.gate_up_proj", "2.mlp.experts.down_proj"]},
        {"target_modules": ["o_proj"], "modules_to_save": ["experts"]},
    ],
)
def test_pefts_adapter_merges_as_in_peft_and_comes_back(base, tmp_path, settings):
    expected = write_peft_adapter(base, tmp_path / "adapter", **settings).merge_and_unload().state_dict()
    api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    torch.testing.assert_close(read_tensors(tmp_path / "merged"), dict(expected), rtol=0, atol=1e-6)
    api.convert(str(tmp_path / "adapter"), tmp_path / "again", adapter=True)
    assert_same_tensors(read_tensors(tmp_path / "again"), read_tensors(tmp_path / "adapter"))
    again = peft.PeftModel.from_pretrained(load(base), tmp_path / "again").merge_and_unload()
    assert_same_tensors(again.state_dict(), expected)


def assert_adapter_equals_export(base, run, shards):
    batch, model = first_batch(shards, run / "hf"), load(base)
    before, merged = logits(model, batch), logits(load(run / "hf"), batch)
    assert relative_error(merged, logits(peft.PeftModel.from_pretrained(model, run / "adapter"), batch)) < 1e-5
    assert relative_error(merged, before) > 1e-2


def test_a_run_leaves_an_adapter_that_equals_its_merged_export(base, chat_shards, tmp_path):
    source, run = copy_in_layout(base, "transposed", tmp_path / "source"), tmp_path / "run"
    train(source, chat_shards, run, f"lora.rank=2 lora.targets=[experts] parallel.expert=2 {STEPS} train.steps=2", 2)
    assert sorted(json.loads((run / "adapter/adapter_config.json").read_text())["target_parameters"]) == BOTH
    assert_adapter_equals_export(source, run, chat_shards)
    before, after = read_tensors(source), read_tensors(run / "hf")
    assert all(torch.equal(after[name], value) != (".experts." in name) for name, value in before.items())


@pytest.mark.slow
def test_pefts_adapter_is_continued_and_resumed_in_another_layout(base, adapter, chat_shards, tmp_path):
    keys = f"lora.path={adapter} {STEPS}"
    train(base, chat_shards, tmp_path / "whole", f"{keys} train.steps=3")
    train(base, chat_shards, tmp_path / "split", f"{keys} train.steps=2 parallel.expert=2", 2)
    train(base, chat_shards, tmp_path / "split", f"{keys} train.steps=3 parallel.expert=1", 1)
    whole, split = (read_tensors(tmp_path / name / "adapter") for name in ("whole", "split"))
    torch.testing.assert_close(split, whole, rtol=0, atol=1e-4)
    assert all(0 < (whole[name] - value).abs().max() < 0.04 for name, value in read_tensors(adapter).items())
    assert_adapter_equals_export(base, tmp_path / "split", chat_shards)


@pytest.mark.slow
def test_an_adapter_brings_a_base_if_transformers_would_leave_its_experts_random(base, chat_shards, tmp_path):
    source, run = copy_in_layout(base, "separate", tmp_path / "source"), tmp_path / "run"
    train(source, chat_shards, run, f"lora.rank=2 model.unfreeze=[router] {STEPS} train.steps=2")
    named = json.loads((run / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(run / "adapter/base")
    assert_adapter_equals_export(named, run, chat_shards)


@pytest.mark.slow
def test_internvls_experts_take_an_adapter(noisy_models, chat_shards, tmp_path):
    base = noisy_models("internvl", language="qwen3_moe", mlp_only_layers=(1,))
    keys = "lora.rank=8 lora.targets=[decoder,experts] data.max_tiles=1 train.steps=2"
    train(base, chat_shards, tmp_path, f"{keys} {STEPS}")
    assert_adapter_equals_export(base, tmp_path, chat_shards)


def planned(base, keys):
    config = parse_config([f"model.path={base}", *keys.split()])
    source = open_start(config)
    return source, plan_tuning(source, config)


@pytest.mark.parametrize("targets", ["", "lora.targets=[all-linear]", "lora.targets=[decoder,mlp,down_proj]"])
def test_only_their_own_name_adapts_the_experts(noisy_models, targets):
    source, tuning = planned(noisy_models("qwen3_vl_moe", mlp_only_layers=(0,)), f"lora.rank=2 {targets}")
    assert not any(".experts." in key or ".router." in key or ".gate." in key for key in tuning.trained)
    assert "LoRA leaves the experts and the router alone" in describe_tuning(source, tuning)


def test_the_router_and_the_experts_have_names_within_the_decoder(base):
    rates = planned(base, "optimizer.rates.decoder=1e-6 optimizer.rates.router=1e-7 model.freeze=[Experts]")[1].rates
    layer = {key.split(".", 3)[3]: rate for key, rate in rates.items() if key.startswith("decoder.layers.0.")}
    assert layer.pop("mlp.router.weight") == 1e-7 and set(layer.values()) == {1e-6}
    assert not any("experts" in key for key in layer)
    assert not any(key.startswith("decoder") for key in planned(base, "model.freeze=[decoder]")[1].rates)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("lora.targets=[router]", r"model.unfreeze=\[router\]"),
        ("lora.targets=[gate_proj]", r"experts \(mlp.experts.gate_up_proj, mlp.experts.down_proj\)"),
        ("lora.targets=[experts] lora.dropout=0.1", "lora.dropout cannot"),
        ("lora.targets=[experts.down_proj] model.unfreeze=[experts.gate_up_proj]", "cannot also train in full"),
    ],
)
def test_what_peft_could_not_load_is_refused(base, keys, message):
    with pytest.raises(UserError, match=message):
        planned(base, f"lora.rank=2 {keys}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target_parameters": [*BOTH, "mlp.gate.weight"]}, "only the experts'"),
        ({"target_parameters": BOTH[:1]}, "does not ask for that"),
        ({"target_parameters": None}, "does not ask for that"),
        ({"rank_pattern": {}}, r"has shape \(64, 64\)"),
    ],
)
def test_an_adapter_that_contradicts_its_config_is_refused(adapter, tmp_path, keys, message):
    edit_json(shutil.copytree(adapter, tmp_path / "adapter") / "adapter_config.json", **keys)
    with pytest.raises(UserError, match=message):
        open_model(str(tmp_path / "adapter"))
