import json
import pickle
import shutil

import pytest
import torch
import transformers
from megatron.core import dist_checkpointing

from megatron_patch import UserError, api
from megatron_patch.checkpoint import distributed, huggingface, streaming
from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.config.parse import parse_config
from megatron_patch.models.locate import locate
from megatron_patch.models.source import read_model
from megatron_patch.models.weights import check_names
from megatron_patch.runtime.launch import Launch, run_ranks
from tests.support import FAMILIES, assert_same_tensors, edit_json, read_tensors, rewrite_tensors, train

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def round_trip(source, folder):
    assert api.convert(str(source), folder / "megatron") == "Megatron"
    assert api.convert(str(folder / "megatron"), folder / "back") == "Hugging Face"
    return folder / "back"


def descriptions(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if "safetensors" not in file.name}


def assert_transformers_agrees(model, *settings):
    assert api.verify(parse_config([f"model.path={model}", "runtime.device=cpu", *settings])).errors.worst < 1e-5


@pytest.fixture
def copy_of(noisy_models, tmp_path):
    return lambda *args, **keys: shutil.copytree(noisy_models(*args, **keys), tmp_path / "source")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_round_trip_is_exact_and_stands_alone(copy_of, tmp_path, monkeypatch, family, tied):
    if tied:  # as for a large model, with pieces that end within a head
        monkeypatch.setattr(streaming, "PIECE_VALUES", 64 * 75)
        monkeypatch.setattr(distributed, "FILE_BYTES", 100_000)
    source = copy_of(family, torch.bfloat16, tie_word_embeddings=tied)
    other_types = {"model.norm.weight": torch.float32, "model.layers.0.self_attn.k_proj.weight": torch.float16}
    rewrite_tensors(source, lambda all: all | {name: all[name].to(kind) * 1.001 for name, kind in other_types.items()})
    tensors, files = read_tensors(source), descriptions(source)
    api.convert(str(source), tmp_path / "megatron")
    shutil.rmtree(source)
    api.convert(str((tmp_path / "megatron").rename(tmp_path / "moved")), tmp_path / "back")
    assert_same_tensors(read_tensors(tmp_path / "back"), tensors)
    assert descriptions(tmp_path / "back") == files


@pytest.mark.parametrize(
    ("family", "tied", "layout"),
    [
        ("qwen2_vl", True, "parallel.tensor=2 parallel.pipeline=2"),
        ("qwen2_5_vl", False, "parallel.tensor=4"),
        pytest.param("qwen2_vl", True, "parallel.tensor=4", marks=pytest.mark.slow),
        pytest.param("qwen2_5_vl", False, "parallel.tensor=2 parallel.pipeline=2", marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_saved_in_parallel_exports_exactly(noisy_models, chat_shards, tmp_path, family, tied, layout):
    source = noisy_models(family, torch.bfloat16, tie_word_embeddings=tied)
    api.convert(str(source), tmp_path / "megatron")
    train(tmp_path / "megatron", chat_shards, tmp_path / "run", f"train.steps=1 optimizer.lr=0 {layout}")
    api.convert(str(saved_checkpoints(tmp_path / "run")[1]), tmp_path / "back")
    for export in ("back", "run/hf"):
        assert_same_tensors(read_tensors(tmp_path / export), read_tensors(source))


def test_megatrons_own_loader_reads_our_checkpoints(noisy_models, chat_shards, tmp_path):
    source = noisy_models("qwen2_vl")
    api.convert(str(source), tmp_path / "megatron")
    train(source, chat_shards, tmp_path / "run", "train.steps=1 optimizer.lr=0 parallel.tensor=2", 4)
    stored = read_tensors(source)
    expected = torch.cat([stored[f"model.layers.3.mlp.{half}_proj.weight"] for half in ("gate", "up")])

    def holds_expected():
        folders = (tmp_path / "megatron", saved_checkpoints(tmp_path / "run")[1])
        loaded = [dist_checkpointing.load_plain_tensors(str(folder)) for folder in folders]
        return [torch.equal(tensors["decoder.layers.3.mlp.linear_fc1.weight"], expected) for tensors in loaded]

    assert run_ranks(Launch("cpu", 1, False), holds_expected) == [True, True]


@pytest.mark.parametrize("family", FAMILIES)
def test_nested_config_with_the_newer_tensor_names_in_several_files(copy_of, tmp_path, monkeypatch, family):
    source = copy_of(family)
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    model.save_pretrained(tmp_path / "resaved", save_original_format=False, max_shard_size="300KB")
    shutil.copytree(tmp_path / "resaved", source, dirs_exist_ok=True)
    (source / "model.safetensors").unlink()
    assert "text_config" in json.loads((source / "config.json").read_text())
    assert "model.language_model.norm.weight" in read_tensors(source)
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 500_000)
    back = round_trip(source, tmp_path)
    assert_same_tensors(read_tensors(back), read_tensors(source))
    assert len(list(back.glob("*.safetensors"))) > 1
    assert_transformers_agrees(back, "parallel.tensor=2")


def test_a_megatron_checkpoint_can_be_verified(noisy_models, tmp_path):
    api.convert(str(noisy_models("qwen2_5_vl")), tmp_path / "megatron")
    assert_transformers_agrees(tmp_path / "megatron", "parallel.pipeline=2")


def test_export_in_a_chosen_type(noisy_models, tmp_path):
    api.convert(str(noisy_models("qwen2_vl")), tmp_path / "megatron")
    api.convert(str(tmp_path / "megatron"), tmp_path / "half", "bfloat16")
    expected = {name: value.bfloat16() for name, value in read_tensors(noisy_models("qwen2_vl")).items()}
    assert_same_tensors(read_tensors(tmp_path / "half"), expected)
    assert transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "half").dtype == torch.bfloat16


@pytest.mark.parametrize(("name", "width"), [("Qwen2-VL-7B-finetune-AIN", 4), ("Qwen2.5-VL-7B-Instruct", 2)])
def test_every_released_name_is_mapped_with_its_size(fixtures, name, width):
    folder = fixtures / "models" / name
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    source = read_model(locate(str(folder), weights=False), random_seed=0)
    shapes = check_names(index["weight_map"], source.mapping, False, folder)
    assert shapes.keys() == index["weight_map"].keys()
    assert width * sum(torch.Size(shape).numel() for shape in shapes.values()) == index["metadata"]["total_size"]


def test_a_quantised_release_is_refused_by_name(fixtures, tmp_path):
    with pytest.raises(UserError, match="quantised with AWQ"):
        api.convert(str(fixtures / "models/Qwen2-VL-2B-Instruct-AWQ"), tmp_path / "out")


@pytest.mark.parametrize("model_type", ["qwen4", "qwen4_moe", "qwen4_exp"])
def test_newer_types_are_refused_with_the_reason(command, tmp_path, model_type):
    (tmp_path / "model").mkdir()
    config = {"model_type": model_type, "quantization_config": {"quant_method": "fp8"}}  # bf16 would be no remedy
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    message = command("convert", "model", "out")
    assert f"model_type {model_type}, which is not supported" in message and "residual streams" in message


@pytest.mark.parametrize("drop", [(), (EMBEDDING,)], ids=["both names", "only the head's name"])
def test_a_tied_head_that_was_stored_is_stored_again(copy_of, tmp_path, drop):
    source = copy_of("qwen2_vl", tie_word_embeddings=True)
    rewrite_tensors(
        source, lambda all: {n: v for n, v in all.items() if n not in drop} | {HEAD: all[EMBEDDING].clone()}
    )
    assert_same_tensors(read_tensors(round_trip(source, tmp_path)), read_tensors(source))
    assert_transformers_agrees(source)


def test_a_real_head_is_kept_although_the_config_says_tied(copy_of, tmp_path, capfd):
    source = copy_of("qwen2_vl")
    edit_json(source / "config.json", tie_word_embeddings=True)
    back = round_trip(source, tmp_path)
    assert "lm_head.weight differs from the embedding" in capfd.readouterr().err
    assert_same_tensors(read_tensors(back), read_tensors(source))
    assert not transformers.AutoConfig.from_pretrained(back).tie_word_embeddings
    assert_transformers_agrees(source)


def test_tying_in_the_nested_config_alone_counts_as_in_transformers(copy_of):
    source = copy_of("qwen2_5_vl", tie_word_embeddings=True)
    nested = transformers.AutoConfig.from_pretrained(source).to_dict()
    nested |= {"tie_word_embeddings": False, "text_config": nested["text_config"] | {"tie_word_embeddings": True}}
    (source / "config.json").write_text(json.dumps(nested))
    assert_transformers_agrees(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda all: {n: v for n, v in all.items() if n != HEAD}, "tie_word_embeddings=false, but there is no lm_head"),
        (lambda all: {n: v for n, v in all.items() if "ln_q" not in n}, "lacks .* visual.merger.ln_q.bias"),
        (lambda all: all | {"value_head.weight": torch.ones(2)}, "no place for: value_head.weight"),
        (lambda all: all | {HEAD: all[HEAD][:-1].clone()}, r"lm_head.weight has shape \(270, 64\)"),
        (lambda all: all | {HEAD: all[HEAD].to(torch.int8)}, "lm_head.weight has type I8"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(copy_of, tmp_path, change, message):
    source = copy_of("qwen2_vl")
    rewrite_tensors(source, change)
    with pytest.raises(UserError, match=message):
        api.convert(str(source), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": {"rope_type": "spiral", "mrope_section": [2, 3, 3]}}, "spiral"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(copy_of, tmp_path, keys, message):
    edit_json((source := copy_of("qwen2_vl")) / "config.json", **keys)
    with pytest.raises(UserError, match=message):
        api.convert(str(source), tmp_path / "out")


def test_a_cut_download_and_an_occupied_destination_are_refused(copy_of, tmp_path):
    source = copy_of("qwen2_vl")
    with pytest.raises(UserError, match="not empty"):
        api.convert(str(source), source)
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-10])
    with pytest.raises(UserError, match=r"model\.safetensors.*Download or copy it again"):
        api.convert(str(source), tmp_path / "out")


def test_a_checkpoint_cannot_run_code(noisy_models, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    api.convert(str(noisy_models("qwen2_vl")), tmp_path / "megatron")
    (tmp_path / "megatron/.metadata").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(UserError, match="has no use for"):
        read_model(locate(str(tmp_path / "megatron"), weights=True))
    assert not (tmp_path / "ran").exists()
