"""What a LoRA run leaves behind, as PEFT and transformers read it."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron_patch
from megatron_patch import api
from megatron_patch.checkpoint.distributed import TensorReader
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.start import open_start
from tests.models.tuning.peers import load, logits, relative_error, write_peft_adapter
from tests.support import assert_same_tensors, edit_json, read_tensors, train

LORA = "lora.rank=4 lora.alpha=10 lora.targets=[q_proj,v_proj,attn.qkv]"
SCHEDULE = "optimizer.lr=1e-2 optimizer.schedule=constant train.global_batch_size=2 run.save_every=2"
# The tokenizer has one spare row, so the second token makes the tables grow.
KEYS = f"{LORA} model.new_tokens=[Row,ab] model.unfreeze=[projector]"


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def run(request, noisy_models, chat_shards, tmp_path_factory):
    base, folder = noisy_models("qwen2_5_vl", tie_word_embeddings=request.param), tmp_path_factory.mktemp("run")
    train(base, chat_shards, folder, f"{KEYS} {SCHEDULE} train.steps=4")
    return base, folder


def first_batch(shards, model):
    return next(iter(megatron_patch.open_loader(shards, model, batch_size=3, shuffle=False)))


def test_merged_logits_equal_base_plus_adapter_and_differ_from_the_base(run, chat_shards):
    base, folder = run
    batch, model = first_batch(chat_shards, folder / "hf"), load(base)
    model.resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained(folder / "adapter")))
    before = logits(model, batch)
    merged = logits(load(folder / "hf"), batch)
    assert relative_error(merged, logits(peft.PeftModel.from_pretrained(model, folder / "adapter"), batch)) < 1e-5
    assert relative_error(merged[..., :-2], before[..., :-2]) > 1e-2
    settings = json.loads((folder / "adapter/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["target_modules"]) == (4, 10, ["q_proj", "qkv", "v_proj"])


def test_only_what_was_targeted_changes(run):
    base, folder = run
    before, after = read_tensors(base), read_tensors(folder / "hf")
    assert before.keys() == after.keys()
    for name, value in before.items():
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            assert len(after[name]) == len(value) + 1 and torch.equal(after[name][:-2], value[:-1])
            assert (after[name][-2:] - value[:-1].mean(dim=0)).abs().amax(dim=1).min() > 5e-3
        else:
            changes = name.endswith(("q_proj.weight", "v_proj.weight", "qkv.weight")) or "merger" in name
            assert torch.equal(after[name], value) != changes, name


def test_frozen_weights_have_no_optimizer_state(run):
    reader, moment = TensorReader(run[1] / "checkpoints/step_0000004"), "optimizer.state.exp_avg."
    assert f"{moment}lora.model.layers.0.self_attn.q_proj.A" in reader
    for key in ("embedding.word_embeddings.weight", "decoder.layers.0.self_attention.linear_qkv.weight"):
        assert key in reader and moment + key not in reader


def test_every_other_checkpoint_shares_its_frozen_files_and_each_stands_alone(noisy_models, chat_shards, tmp_path):
    base = noisy_models("qwen2_5_vl", torch.bfloat16)
    keys = f"{LORA} {SCHEDULE} run.save_every=1 run.keep=2 train.steps=5 train.precision=bf16"
    train(base, chat_shards, tmp_path / "run", keys, nproc=2)
    inodes = [(folder / "frozen/__0_0.distcp").stat() for folder in sorted(tmp_path.glob("run/checkpoints/step_*"))]
    assert len({each.st_ino for each in inodes}) == 2
    newest = (tmp_path / "run/checkpoints/step_0000005").rename(tmp_path / "moved")
    assert (newest / "frozen/__0_0.distcp").stat().st_mtime < (
        tmp_path / "run/checkpoints/step_0000004/.metadata"
    ).stat().st_mtime
    api.convert(str(newest), tmp_path / "merged")
    assert_same_tensors(read_tensors(tmp_path / "merged"), read_tensors(tmp_path / "run/hf"))
    for name, value in read_tensors(base).items():
        changes = name.endswith(("q_proj.weight", "v_proj.weight", "qkv.weight"))
        assert torch.equal(read_tensors(tmp_path / "merged")[name], value) != changes, name


def test_a_run_resumes_exactly_with_no_lora_keys_and_in_another_layout(run, chat_shards, tmp_path):
    base, folder = run
    tied = "lm_head.weight" not in read_tensors(base)
    for name in ("run.json", "metrics.jsonl"):
        shutil.copy(folder / name, tmp_path)
    shutil.copytree(folder / "checkpoints/step_0000002", tmp_path / "checkpoints/step_0000002")
    again = f"model.unfreeze=[projector] {SCHEDULE} train.steps=4"
    train(base, chat_shards, tmp_path, f"{again} parallel.tensor=2 parallel.pipeline=2" if tied else again)
    for export in ("adapter", "hf"):
        resumed, unbroken = read_tensors(tmp_path / export), read_tensors(folder / export)
        if tied:  # sums are taken in another order, and Adam magnifies that in gradients near zero
            torch.testing.assert_close(resumed, unbroken, rtol=0, atol=2e-5)
        else:
            assert_same_tensors(resumed, unbroken)
    if not tied:
        with pytest.raises(UserError, match=r"stored adapter has lora\.alpha=10"):
            train(base, chat_shards, tmp_path, f"{again} lora.alpha=8")


def test_convert_makes_either_export_and_reads_the_adapter_back(run, tmp_path, capsys):
    _, folder = run
    api.convert(str(folder), tmp_path / "half", "bfloat16", adapter=True)
    assert "LoRA on the tower and trained weights of the projector and new tokens" in capsys.readouterr().out
    halved = {name: value.bfloat16() for name, value in read_tensors(folder / "adapter").items()}
    assert_same_tensors(read_tensors(tmp_path / "half"), halved)
    api.convert(str(folder / "adapter"), tmp_path / "merged")
    assert_same_tensors(read_tensors(tmp_path / "merged"), read_tensors(folder / "hf"))
    assert (tmp_path / "merged/config.json").read_text() == (folder / "hf/config.json").read_text()
    api.convert(str(folder / "adapter"), tmp_path / "again", adapter=True)
    assert_same_tensors(read_tensors(tmp_path / "again"), read_tensors(folder / "adapter"))


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {"use_rslora": True, "modules_to_save": ["merger", "lm_head"]}),
        (False, {"modules_to_save": ["k_proj"]}),
        (False, {"bias": "all"}),
        (True, {"trainable_token_indices": [97, 98], "save_embedding_layers": True}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_pefts_adapters_merge_and_are_written_back(noisy_models, chat_shards, tmp_path, tied, settings):
    base = noisy_models("qwen2_5_vl", tie_word_embeddings=tied)
    theirs = write_peft_adapter(base, tmp_path / "adapter", target_modules=["o_proj", "up_proj"], **settings)
    batch = first_batch(chat_shards, base)
    api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    api.convert(str(tmp_path / "adapter"), tmp_path / "again", adapter=True)
    for ours in (load(tmp_path / "merged"), peft.PeftModel.from_pretrained(load(base), tmp_path / "again")):
        assert relative_error(logits(ours, batch), logits(theirs, batch)) < 1e-5


def test_damage_to_shared_frozen_files_is_not_carried_on(noisy_models, chat_shards, tmp_path):
    run = (noisy_models("qwen2_5_vl"), chat_shards, tmp_path, f"{LORA} {SCHEDULE} run.save_every=1 train.steps=3")
    train(*run)
    expected = read_tensors(tmp_path / "hf")
    with (tmp_path / "checkpoints/step_0000003/frozen/__0_0.distcp").open("r+b") as file:  # also that of step 1
        file.seek(500_000)
        file.write(b"x" * 50_000)
    train(*run)
    api.convert(str(tmp_path), tmp_path / "again")
    assert_same_tensors(read_tensors(tmp_path / "again"), expected)


def test_an_adapter_is_never_applied_on_top_of_itself(run, tmp_path):
    for base in (run[1], run[1] / "adapter"):
        with pytest.raises(UserError, match="has an adapter of its own"):
            api.convert(str(run[1] / "adapter"), tmp_path / "twice", base=str(base))


def test_the_base_of_an_adapter_on_a_run_is_one_checkpoint(noisy_models, tmp_path):
    api.convert(str(noisy_models("qwen2_5_vl")), checkpoint := tmp_path / "checkpoints/step_0000007")
    assert open_start(parse_config([f"model.path={tmp_path}", "lora.rank=2"])).adapter.base == str(checkpoint)
    assert open_start(parse_config([f"model.path={tmp_path}", "lora.rank=2", "model.init=random"])).adapter.base is None


def test_training_starts_from_pefts_adapter(noisy_models, chat_shards, tmp_path):
    base = noisy_models("qwen2_5_vl")
    theirs = write_peft_adapter(base, tmp_path / "theirs", target_modules=["q_proj"])
    edit_json(tmp_path / "theirs/adapter_config.json", base_model_name_or_path="/on/another/machine")
    keys = "data.shuffle=false data.packing=false train.global_batch_size=3 train.steps=1"
    (line,) = train(base, chat_shards, tmp_path / "run", f"lora.path={tmp_path / 'theirs'} {keys}")
    assert line["loss"] == pytest.approx(
        theirs(**first_batch(chat_shards, base).to_transformers()).loss.item(), rel=1e-5
    )
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("theirs", "run/adapter"))
    assert before.keys() == after.keys()
    assert all(0 < (after[name] - value).abs().max() < 1.1e-3 for name, value in before.items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"r": 8}, "has shape"),
        ({"r": "four"}, "valid integer"),
        ({"lora_dropout": float("nan")}, "lora_dropout=nan"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base of the adapter"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused(noisy_models, tmp_path, change, message):
    write_peft_adapter(noisy_models("qwen2_5_vl"), tmp_path / "adapter", target_modules=["q_proj"])
    edit_json(tmp_path / "adapter/adapter_config.json", **change)
    with pytest.raises(UserError, match=message):
        api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
