"""Whole runs of Qwen3.5: adapters, freezing, resuming in another layout, and using the export."""

import functools
import json
import re
import shutil

import peft
import pytest
import torch
import transformers

from megatron_patch import api, open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.models.family import family_of
from megatron_patch.runtime.launch import Launch, run_ranks
from tests.models.tuning.peers import load, logits, peft_reference, relative_error, write_peft_adapter
from tests.models.tuning.test_gradients import compare_with
from tests.support import edit_json, read_tensors, train
from tests.verification.test_parity import TP2_SP, verify

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
KEYS = "train.global_batch_size=2 optimizer.schedule=constant optimizer.warmup_steps=0 optimizer.eps=1e-5"
LINEAR = ["down_proj", "gate_proj", "in_proj_a", "in_proj_b", "in_proj_qkv", "in_proj_z", "k_proj", "o_proj"]
LINEAR += ["out_proj", "q_proj", "shared_expert_gate", "up_proj", "v_proj"]


@pytest.mark.parametrize(
    ("family", "targets", "settings", "nproc"),
    [
        ("qwen3_5_moe", LINEAR, "parallel.tensor=2 parallel.expert=2 train.recompute=full", 2),
        slow("qwen3_5", "all-linear", "", 1),
        slow("qwen3_5", ["in_proj_z", "in_proj_a", "q_proj"], "parallel.tensor=4", 4),
        slow("qwen3_5", ["in_proj_qkv", "out_proj"], f"{TP2_SP} parallel.context=2 parallel.overlap=true", 4),
    ],
)
def test_adapter_gradients_equal_pefts(noisy_models, tmp_path, family, targets, settings, nproc):
    base = noisy_models(family)
    theirs = write_peft_adapter(base, tmp_path, target_modules=targets)
    config = parse_config([f"lora.path={tmp_path}", "train.micro_batch_size=2", *settings.split()])
    with family_of(base).as_reference(theirs.get_base_model()):
        job = functools.partial(compare_with, peft_reference(base, tmp_path), config)
        errors = run_ranks(Launch("cpu", nproc, False), job)
    assert len(errors.gradients) == sum(parameter.requires_grad for parameter in theirs.parameters())
    assert errors.worst < 1e-5, errors


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_moe", "model.unfreeze=[A_log,conv1d]"),
        slow("qwen3_5_moe", "lora.targets=[decoder,experts] parallel.tensor=2 parallel.expert=2"),
        slow("qwen3_5", "lora.targets=[all-linear] parallel.tensor=2 model.unfreeze=[dt_bias,linear_attn.norm]"),
        slow("qwen3_5", "lora.targets=[self_attn] model.unfreeze=[A_log]"),
        slow("qwen3_5", ""),
    ],
)
def test_an_adapter_loads_in_peft_and_equals_the_merged_export(noisy_models, chat_shards, tmp_path, family, settings):
    base, run = noisy_models(family), tmp_path / "run"
    train(base, chat_shards, run, f"{KEYS} train.steps=2 lora.rank=4 optimizer.lr=1e-2 {settings}")
    api.convert(str(run), tmp_path / "merged")
    batch = next(iter(open_loader(chat_shards, base, batch_size=3, workers=0)))
    merged, adapted = (
        logits(load(tmp_path / "merged"), batch),
        peft.PeftModel.from_pretrained(load(base), run / "adapter"),
    )
    assert (
        relative_error(logits(adapted, batch), merged) < 1e-5 < 1e-3 * relative_error(logits(load(base), batch), merged)
    )
    if "targets" not in settings:
        assert adapted.peft_config["default"].target_modules == set(LINEAR) - (
            {"shared_expert_gate"} if family == "qwen3_5" else set()
        )
    tokenizers = [transformers.AutoTokenizer.from_pretrained(folder) for folder in (run / "adapter", base)]
    assert type(tokenizers[0]) is type(tokenizers[1])  # although an adapter has no config.json to choose it by
    api.convert(str(run / "adapter"), tmp_path / "read back")
    assert relative_error(logits(load(tmp_path / "read back"), batch), merged) < 1e-5


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        slow("model.freeze=[linear_attn]", "^(?!.*linear_attn)"),
        slow("model.freeze=[in_proj_*,shared_expert]", r"^(?!.*(in_proj_|shared_expert\.))"),
        slow(
            "model.freeze=[visual,embeddings,decoder,head] model.unfreeze=[A_log,dt_bias,conv1d,shared_expert_gate]",
            "A_log|dt_bias|conv1d|shared_expert_gate",
        ),
    ],
)
def test_freezing_goes_by_transformers_names(noisy_models, settings, trained):
    model = noisy_models("qwen3_5_moe")
    errors = verify(model, f"{settings} parallel.tensor=2 parallel.context=2 train.recompute=full", 4).errors
    assert errors.gradients.keys() == {name for name, _ in load(model).named_parameters() if re.search(trained, name)}
    assert errors.worst < 1e-5, errors


@pytest.mark.parametrize(
    ("family", "first", "then"),
    [
        ("qwen3_5", TP2_SP, ""),
        slow("qwen3_5_moe", "parallel.context=2 parallel.expert=2", "parallel.context=1 parallel.tensor=4"),
    ],
)
def test_a_run_resumes_in_another_layout_and_follows_adamw(noisy_models, chat_shards, tmp_path, family, first, then):
    base = noisy_models(family)
    keys = f"{KEYS} data.shuffle=false data.packing=false optimizer.weight_decay=5 optimizer.clip_grad=0"
    train(base, chat_shards, tmp_path, f"{keys} train.steps=1 {first}")
    metrics = train(base, chat_shards, tmp_path, f"{keys} train.steps=2 {then}")

    model, settings = load(base), parse_config([]).optimizer
    groups = [
        {"params": [each for each in model.parameters() if (each.ndim > 1) == decays], "weight_decay": 5 * decays}
        for decays in (True, False)
    ]
    adamw = torch.optim.AdamW(groups, 1e-3, (settings.beta1, settings.beta2), 1e-5)
    for line, batch in zip(
        metrics, open_loader(chat_shards, base, batch_size=2, shuffle=False, workers=0), strict=False
    ):
        (loss := model(**batch.to_transformers()).loss).backward()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        adamw.step()
        adamw.zero_grad()
    torch.testing.assert_close(load(tmp_path / "hf").state_dict(), model.state_dict(), atol=2e-5, rtol=0)
    assert read_tensors(tmp_path / "hf").keys() == read_tensors(base).keys()


@pytest.mark.slow
def test_a_bf16_run_learns_an_answer_that_ends_although_the_config_names_another_stop(noisy_models, tmp_path, command):
    base = shutil.copytree(noisy_models("qwen3_5", torch.bfloat16), tmp_path / "base")
    (base / "generation_config.json").unlink()  # as in the released Qwen3.5, which stops at <|endoftext|> alone
    text = json.loads((base / "config.json").read_text())["text_config"]
    edit_json(base / "config.json", text_config=text | {"eos_token_id": text["bos_token_id"]})
    rows = [{"query": "Who?" + "?" * number, "response": "Me."} for number in range(4)]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(base, data, tmp_path / "run", f"{KEYS} train.steps=25 optimizer.lr=1e-2 train.precision=bf16")
    export = tmp_path / "run/hf"
    assert re.search(r"Exact match +100.00", command("generate", export, "--data", data))
    assert re.search(r"0\.00\d\d +100.00", command("evaluate", export, "--data", data))
    assert text["eos_token_id"] in load(export).generation_config.eos_token_id
