"""An adapter knows its base, and never loses it."""

import functools
import json
import shutil

import huggingface_hub
import peft
import pytest
import torch

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models import fingerprint as fingerprinting
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.fingerprint import fingerprint
from megatron_patch.models.locate import locate_start
from megatron_patch.models.start import open_model, open_start
from megatron_patch.runtime.groups import from_all_ranks, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from tests.hub import as_new_process, serving
from tests.models.tuning.folders import CONFIG, SOUND, SOUND_MODELS
from tests.models.tuning.peers import load, write_peft_adapter
from tests.support import assert_same_tensors, edit_json, read_tensors, rewrite_tensors, train

MAIN, OTHER = "a" * 40, "b" * 40
LORA = "lora.rank=2 model.unfreeze=[projector] model.new_tokens=[Row,ab] train.steps=2 train.global_batch_size=2"


def change_one_value(folder, name="model.layers.1.mlp.up_proj.weight"):
    def change(tensors):
        values = tensors[name].view(-1)
        values[-1] = torch.nextafter(values[-1], values[-1] + 1)
        return tensors

    rewrite_tensors(folder, change)


def named_base(adapter):
    return json.loads((adapter / CONFIG).read_text())["base_model_name_or_path"]


def assert_peft_merges_to(adapter, export):
    base, expected = load(named_base(adapter)), load(export)
    base.resize_token_embeddings(expected.config.text_config.vocab_size, mean_resizing=False)
    merged = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl_chat"])
def test_one_value_in_any_tensor_changes_the_fingerprint(noisy_models, tmp_path, family):
    shutil.copytree(noisy_models(family, num_hidden_layers=1), folder := tmp_path / "model")
    seen = {fingerprint(open_model(str(folder)))}
    for name in (names := list(read_tensors(folder))):
        change_one_value(folder, name)
        seen.add(fingerprint(open_model(str(folder))))
    assert len(seen) == len(names) + 1


def test_the_fingerprint_does_not_depend_on_the_files(noisy_models, tmp_path):
    base = noisy_models("qwen2_5_vl")
    load(base).save_pretrained(tmp_path / "renamed", max_shard_size="200KB", save_original_format=False)
    SOUND_MODELS["pickled shards"](noisy_models, tmp_path / "pickled")
    assert len({fingerprint(open_model(str(folder))) for folder in (base, *tmp_path.iterdir())}) == 1


def test_a_megatron_checkpoint_and_an_adapter_have_fingerprints_of_their_own(noisy_models, tmp_path):
    shutil.copytree(noisy_models("qwen2_5_vl"), tmp_path / "model")
    api.convert(str(tmp_path / "model"), tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    write_peft_adapter(tmp_path / "model", tmp_path / "adapter", target_modules=["q_proj"])
    change_one_value(tmp_path / "model")
    api.convert(str(tmp_path / "model"), tmp_path / "second")
    found = {folder.name: fingerprint(open_model(str(folder))) for folder in tmp_path.iterdir()}
    assert found["first"] == found["copy"] and len(set(found.values())) == 4


def fingerprint_twice(folder):
    read, digest = [], fingerprinting._digest
    fingerprinting._digest = lambda tensor: read.append(1) or digest(tensor)
    source = open_start(parse_config([f"model.path={folder}", "lora.rank=2"]))
    assert fingerprint(source.named) == source.adapter.fingerprint
    return from_all_ranks(long_timeout_group(), (source.adapter.fingerprint, len(read)))


def test_ranks_share_the_work_and_do_it_once(noisy_models):
    base = noisy_models("qwen2_5_vl")
    digests, counts = zip(*run_ranks(Launch("cpu", 2, False), functools.partial(fingerprint_twice, base)), strict=True)
    assert set(digests) == {fingerprint(open_model(str(base)))}
    assert sum(counts) == len(read_tensors(base))
    assert max(counts) < 0.6 * sum(counts)


@pytest.fixture(scope="module")
def trained(noisy_models, chat_shards, tmp_path_factory):
    """A run, and its base, which tests may change."""
    folder = tmp_path_factory.mktemp("trained")
    shutil.copytree(noisy_models("qwen2_5_vl"), folder / "base")
    train(folder / "base", chat_shards, folder / "run", LORA)
    return folder


@pytest.fixture
def base_and_run(trained, noisy_models):
    yield trained / "base", trained / "run"
    shutil.copytree(noisy_models("qwen2_5_vl"), trained / "base", dirs_exist_ok=True)


def test_other_weights_are_refused_everywhere_unless_they_are_named(base_and_run, tmp_path):
    base, run = base_and_run
    adapter = run / "adapter"
    assert named_base(adapter) == str(base) and not (adapter / "base").exists()
    change_one_value(base)
    shutil.copytree(base, tmp_path / "both")
    for name in (CONFIG, "adapter_model.safetensors"):
        shutil.copy(adapter / name, tmp_path / "both")
    for opening in (
        lambda: api.convert(str(adapter), tmp_path / "merged"),
        lambda: as_exported(open_model(str(adapter))),
        lambda: as_exported(open_model(str(tmp_path / "both"))),
        lambda: open_start(parse_config([f"lora.path={adapter}"])),
        lambda: open_start(parse_config([f"model.path={adapter}"])),
        lambda: locate_start(parse_config([f"model.path={adapter}"])),
    ):
        with pytest.raises(UserError, match=r"trained on other weights .* --base"):
            opening()
    assert open_start(parse_config([f"lora.path={adapter}", f"model.path={base}"])).adapter.base == str(base)
    api.convert(str(adapter), tmp_path / "merged", base=str(base))
    assert_peft_merges_to(adapter, tmp_path / "merged")


@pytest.mark.parametrize("spoil", [change_one_value, shutil.rmtree])
def test_an_adapter_holds_a_base_that_changed_or_is_gone(base_and_run, tmp_path, spoil, capsys):
    base, run = base_and_run
    spoil(base)
    api.convert(str(run), tmp_path / "adapter", adapter=True)
    said = capsys.readouterr().out
    assert "holds a copy of its base" in said and f"stands for its checkpoint {run}/checkpoints/step_0000002" in said
    assert_peft_merges_to(tmp_path / "adapter", run / "hf")
    api.convert(str((tmp_path / "adapter").rename(tmp_path / "moved")), tmp_path / "merged")
    assert_same_tensors(read_tensors(tmp_path / "merged"), read_tensors(run / "hf"))


def test_a_moved_base_is_corrected_but_not_swapped(base_and_run, tmp_path):
    base, run = base_and_run
    moved = base.rename(tmp_path / "moved")
    change_one_value(moved, "visual.merger.ln_q.weight")  # the adapter replaces it
    api.convert(str(run), tmp_path / "adapter", adapter=True, base=str(moved))
    assert named_base(tmp_path / "adapter") == str(moved)
    api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    assert_same_tensors(read_tensors(tmp_path / "merged"), read_tensors(run / "hf"))
    change_one_value(moved)
    with pytest.raises(UserError, match="does not hold the weights that this adapter was trained on"):
        api.convert(str(run), tmp_path / "swapped", adapter=True, base=str(moved))


@pytest.mark.parametrize("start", ["first", "first/hf"])
def test_an_adapter_outlives_the_run_that_it_began_from(noisy_models, chat_shards, tmp_path, start):
    train(noisy_models("qwen2_5_vl", torch.bfloat16), chat_shards, tmp_path / "first", "train.steps=1")
    train(tmp_path / start, chat_shards, run := tmp_path / "second", LORA)
    shutil.rmtree(tmp_path / "first")
    api.convert(str(run), tmp_path / "exact", "float32")
    assert named_base(run / "adapter") == str(run / "adapter/base")
    merged = peft.PeftModel.from_pretrained(load(run / "adapter/base"), run / "adapter").merge_and_unload()
    for name, value in load(tmp_path / "exact").state_dict().items():
        torch.testing.assert_close(merged.state_dict()[name], value, rtol=2**-8 * ("merger" in name), atol=1e-6)


def test_patterns_train_on_and_are_stored(noisy_models, chat_shards, tmp_path):
    SOUND["rank and alpha patterns"](noisy_models, theirs := tmp_path / "theirs")
    train(theirs, chat_shards, tmp_path / "run", "train.steps=1 train.global_batch_size=2")
    before, after = read_tensors(theirs), read_tensors(tmp_path / "run/adapter")
    assert all(0 < (after[name] - value).abs().max() < 1.1e-3 for name, value in before.items())
    assert_peft_merges_to(tmp_path / "run/adapter", tmp_path / "run/hf")
    shutil.copy(theirs / CONFIG, tmp_path / "run/adapter")
    assert_peft_merges_to(tmp_path / "run/adapter", tmp_path / "run/hf")


@pytest.fixture
def hub(noisy_models, tmp_path, monkeypatch):
    """An offline cache, whose owner/model has other weights on its branch `other`, and those pickled."""
    repository = tmp_path / "cache/models--owner--model"
    SOUND_MODELS["pickled shards"](noisy_models, repository / "snapshots" / OTHER)
    change_one_value(shutil.copytree(noisy_models("qwen2_5_vl"), repository / "snapshots" / MAIN))
    (repository / "refs").mkdir()
    for branch, commit in (("main", MAIN), ("other", OTHER)):
        (repository / "refs" / branch).write_text(commit)
    as_new_process(monkeypatch, tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository


def test_an_adapters_revision_is_honoured_and_written(hub, noisy_models, tmp_path):
    write_peft_adapter(noisy_models("qwen2_5_vl"), adapter := tmp_path / "adapter", target_modules=["q_proj"])
    api.convert(str(adapter), tmp_path / "expected")
    edit_json(adapter / CONFIG, base_model_name_or_path="owner/model", revision="other")
    api.convert(str(adapter), tmp_path / "merged")
    assert_same_tensors(read_tensors(tmp_path / "merged"), read_tensors(tmp_path / "expected"))
    api.convert(str(adapter), tmp_path / "again", adapter=True)
    written = peft.PeftConfig.from_pretrained(tmp_path / "again")
    assert (written.base_model_name_or_path, written.revision) == ("owner/model", OTHER)
    assert open_start(parse_config(["model.path=owner/model", "lora.rank=2"])).adapter.revision == MAIN
    edit_json(adapter / CONFIG, revision="gone")
    with pytest.raises(UserError, match="its revision gone"):
        as_exported(open_model(str(adapter)))


def test_pickled_weights_are_downloaded_only_if_there_are_no_others(hub, noisy_models, tmp_path, monkeypatch):
    (hub / "snapshots" / MAIN / "pytorch_model.bin").touch()
    with serving(monkeypatch, tmp_path / "empty") as server:
        for branch, same in ((MAIN, False), (OTHER, True)):
            server.push("owner/model", hub / "snapshots" / branch, branch[0])
            source = open_model(f"owner/model@{branch[0]}")
            assert (fingerprint(source) == fingerprint(open_model(str(noisy_models("qwen2_5_vl"))))) == same
            assert any(source.location.folder.glob("*.bin")) == same


def test_convert_says_once_what_it_left_out(noisy_models, tmp_path, capsys):
    shutil.copytree(noisy_models("qwen2_5_vl"), tmp_path / "base")
    write_peft_adapter(tmp_path / "base", tmp_path / "adapter", target_modules=["q_proj"])
    for stray in ("base/rows.jsonl", "adapter/args.json"):
        (tmp_path / stray).write_text("{}")
    api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    said = capsys.readouterr().out
    for name in ("rows.jsonl", "args.json"):
        assert said.count(name) == 1 and not (tmp_path / "merged" / name).exists()
