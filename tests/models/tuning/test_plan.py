"""The keys that say what trains, and new tokens."""

import json

import pytest
import torch
import transformers

from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.plan import describe_tuning, plan_tuning
from tests.support import read_tensors, shrunk_release, train


def plan(model, settings):
    config = parse_config([f"model.path={model}", *settings.split()])
    source = open_start(config)
    return source, plan_tuning(source, config)


def test_each_part_moves_at_its_own_rate_and_frozen_ones_never(noisy_models, chat_shards, tmp_path):
    """Adam's first step moves an entry with a clear gradient by exactly its rate."""
    model = noisy_models("qwen2_5_vl")
    rates = "optimizer.rates.tower=4e-3 optimizer.tower_decay=0.5 optimizer.rates.projector=1e-2"
    rates += " optimizer.rates.layers.2=3e-3 optimizer.rates.decoder=2e-3"
    settings = "model.freeze=[Embeddings,layers.0] train.steps=1 optimizer.weight_decay=0 parallel.pipeline=2"
    train(model, chat_shards, tmp_path, f"{rates} {settings}")
    expected = {
        "visual.patch_embed": 5e-4,
        "visual.blocks.0": 1e-3,
        "visual.blocks.1": 2e-3,
        "visual.merger": 1e-2,
        "model.embed_tokens": 0,
        "model.layers.0": 0,
        "model.layers.2": 3e-3,
        "model": 2e-3,
        "lm_head": 1e-3,
    }
    before = read_tensors(model)
    for name, value in read_tensors(tmp_path / "hf").items():
        rate = next(rate for prefix, rate in expected.items() if name.startswith(prefix))
        assert (value - before[name]).abs().max().item() == pytest.approx(rate, rel=1e-2, abs=0), name


def test_the_table_gives_transformers_counts(noisy_models):
    model = noisy_models("qwen2_5_vl")
    settings = "lora.rank=2 lora.targets=[o_proj] model.unfreeze=[projector] optimizer.rates.projector=1e-3"
    lines = {line[:18].strip(): line[18:].split() for line in describe_tuning(*plan(model, settings)).splitlines()}
    merger = f"{sum(value.numel() for name, value in read_tensors(model).items() if 'merger' in name):,}"
    assert lines["projector"] == [merger, merger, "0.001"]
    assert lines["decoder LoRA"] == ["1,024", "1,024", "0.0001"]
    assert lines["tower"][1:] == lines["head"][1:] == ["0", "frozen"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora.rank=2 lora.targets=[q_proj,query]", r"names query.*decoder \(self_attn.q_proj, .*"),
        ("lora.rank=2 lora.targets=[lm_head]", r"tower \(attn.qkv, attn.proj"),
        ("lora.rank=2 lora.targets=[attn.qkv] model.freeze=[tower]", "all of it is frozen"),
        ("lora.rank=2 lora.targets=[tower] model.unfreeze_tower_blocks=1", "all of it is frozen"),
        ("model.new_tokens=[SEG],[LOC]", "stray bracket"),
        ("lora.targets=[q_proj]", "without lora.rank"),
        ("model.freeze=[towr]", "Did you mean tower"),
        ("model.freeze=[k_proj]", "as one tensor"),
        ("model.freeze=[tower,projector,decoder,embeddings,head]", "Nothing is left to train"),
        ("model.unfreeze_tower_blocks=3", "has 2 blocks"),
        ("model.freeze=[tower] optimizer.rates.tower=1e-6", "nothing of tower trains"),
        ("optimizer.rates.tower=1e-6 optimizer.rates.mlp=1e-5", "two rates"),
        ("model.new_tokens=[a]", "ordinary tokens"),
        ("train.task=regions", "one for the chat task"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(noisy_models, settings, message):
    with pytest.raises(UserError, match=message):
        plan(noisy_models("qwen2_5_vl"), settings)


def test_new_tokens_take_a_released_models_spare_rows_and_start_at_the_mean(fixtures, tmp_path):
    model = shrunk_release(fixtures, "Qwen2.5-VL-7B-Instruct", tmp_path / "model")
    write_huggingface(plan(model, "model.new_tokens=[[LOC],<seg>]")[0], tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer.encode("[LOC]<seg>") == [151665, 151666]
    assert (tmp_path / "export/config.json").read_bytes() == (model / "config.json").read_bytes()
    before, after = read_tensors(model), read_tensors(tmp_path / "export")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        before[name][151665:151667] = before[name][:151665].double().mean(dim=0)
        torch.testing.assert_close(after[name], before[name], rtol=1e-2, atol=0)
        assert torch.equal(after[name][:151665], before[name][:151665])


def test_new_tokens_reach_a_tokenizer_and_config_that_transformers_saved(noisy_models, tmp_path):
    model = noisy_models("qwen2_5_vl")
    transformers.AutoModelForImageTextToText.from_pretrained(model).save_pretrained(tmp_path / "model")
    transformers.AutoProcessor.from_pretrained(model).save_pretrained(tmp_path / "model")
    tokens = [f"<{number}>" for number in range(40)]  # past the padding, too
    write_huggingface(plan(tmp_path / "model", f"model.new_tokens=[{','.join(tokens)}]")[0], tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer.encode("".join(tokens)) == list(range(270, 310))
    assert json.loads((tmp_path / "export/config.json").read_text())["text_config"]["vocab_size"] == 310
    head = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "export").lm_head.weight
    torch.testing.assert_close(head[270:], head[:270].mean(dim=0).expand(40, -1))


@pytest.mark.parametrize("key", ["locator.max_boxes=3", "regions.per_image=3"])
def test_another_tasks_keys_are_refused(noisy_models, key):
    with pytest.raises(UserError, match="no effect on the chat task"):
        plan(noisy_models("qwen2_5_vl"), key)
