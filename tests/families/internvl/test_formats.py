"""Both checkpoint formats, in and out."""

import copy
import json
import shutil

import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, InternVLConfig, Qwen2Config, Qwen2ForCausalLM

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.config import native_keys, original_keys
from megatron_patch.families.internvl.styles import chat_template
from megatron_patch.models.family import family_of
from megatron_patch.models.start import open_start
from tests.data.families import patch
from tests.families.internvl.building import original_tensors
from tests.support import (
    assert_same_tensors,
    edit_json,
    read_tensors,
    rewrite_tensors,
    train,
    write_annotations,
)

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def like_a_released_one(native):
    """OpenGVLab's format holds its template and its normalisation as they are."""
    (native / "chat_template.jinja").write_text(chat_template("internvl2_5"))
    patch(native, {"preprocessor_config.json": IMAGENET})


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".safetensors"}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("internvl", {"tower": "rms_norm"}),
        ("internvl", {"select_layer": -3}),
        ("internvl_chat", {"language": "internlm2", "tower": "layer_norm", "tie_word_embeddings": False}),
        ("internvl_chat", {"language": "phi3", "tower": "rms_norm", "tie_word_embeddings": False}),
        ("internvl_chat", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    ],
)
def test_a_round_trip_is_bit_exact(noisy_models, tmp_path, family, keys):
    model = noisy_models(family, **keys)
    api.convert(str(model), tmp_path / "megatron")
    api.convert(str(tmp_path / "megatron"), tmp_path / "back")
    assert_same_tensors(read_tensors(tmp_path / "back"), read_tensors(model))
    assert files_of(tmp_path / "back") == files_of(model)


def logits(folder, **inputs):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model(**inputs).logits


@pytest.mark.parametrize(
    ("language", "tower"), [("internlm2", "layer_norm"), ("phi3", "rms_norm"), ("qwen2", "rms_norm")]
)
def test_original_to_native_gives_the_same_logits_and_inputs(noisy_models, tmp_path, language, tower):
    runs_as = language.replace("internlm2", "llama")
    native = noisy_models("internvl", language=runs_as, tower=tower, select_layer=-2)
    original = shutil.copytree(noisy_models("internvl_chat", language=language, tower=tower), tmp_path / "original")
    edit_json(original / "config.json", select_layer=-2)
    rewrite_tensors(original, lambda _: original_tensors(read_tensors(native), 2 if language == "internlm2" else None))
    api.convert(str(original), converted := tmp_path / "converted", format="transformers")
    running = {name: value for name, value in read_tensors(native).items() if "encoder.layer.2." not in name}
    assert_same_tensors(read_tensors(converted), running)

    processor, picture = AutoProcessor.from_pretrained(converted), Image.linear_gradient("L").convert("RGB")
    turns = [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]}]
    turns.append({"role": "assistant", "content": [{"type": "text", "text": "Grey."}]})
    inputs = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
    assert torch.equal(logits(converted, **inputs), logits(native, **inputs))

    picture.save(tmp_path / "grey.png")
    row = {"image": "grey.png", "conversations": [{"from": "human", "value": "<image>\nWhat?"}]}
    row["conversations"].append({"from": "gpt", "value": "Grey."})
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (batch,) = api.open_loader(tmp_path / "rows.jsonl", original, repeat=False)
    assert batch.to_transformers()["input_ids"].tolist() == inputs["input_ids"].tolist()
    assert (batch.to_transformers()["pixel_values"] - inputs["pixel_values"]).abs().max() < 0.04


def test_native_to_original_and_back(noisy_models, tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    native = shutil.copytree(noisy_models("internvl", tie_word_embeddings=True), tmp_path / "native")
    config = json.loads((native / "config.json").read_bytes())
    edit_json(native / "config.json", text_config=config["text_config"] | {"rope_parameters": scaling})
    with pytest.raises(UserError, match="chat template of its own"):
        api.convert(str(native), tmp_path / "original", format="original")
    like_a_released_one(native)
    api.convert(str(native), tmp_path / "original", format="original")
    expected = original_tensors(read_tensors(native))
    expected["language_model.lm_head.weight"] = expected["language_model.model.embed_tokens.weight"]
    assert_same_tensors(read_tensors(tmp_path / "original"), expected)
    language = json.loads((tmp_path / "original/config.json").read_bytes())["llm_config"]
    assert (language["rope_theta"], language["rope_scaling"]["type"]) == (500.0, "linear")
    api.convert(str(tmp_path / "original"), tmp_path / "back", format="transformers")
    assert_same_tensors(read_tensors(tmp_path / "back"), read_tensors(native))
    ids = torch.arange(40)[None]
    assert torch.equal(logits(tmp_path / "back", input_ids=ids), logits(native, input_ids=ids))


@pytest.mark.parametrize(("key", "value"), [("pad2square", True), ("use_thumbnail", False)])
def test_tiling_that_transformers_cannot_follow_is_not_converted(noisy_models, tmp_path, key, value):
    original = shutil.copytree(noisy_models("internvl_chat"), tmp_path / "original")
    edit_json(original / "config.json", **{key: value})
    with pytest.raises(UserError, match=key):
        api.convert(str(original), tmp_path / "native", format="transformers")
    assert not (tmp_path / "native").exists()


def test_a_select_layer_means_the_same_for_an_export_that_was_cut(noisy_models, tmp_path):
    api.convert(str(noisy_models("internvl", select_layer=-2)), cut := tmp_path / "cut", format="transformers")
    config = json.loads((cut / "config.json").read_bytes())
    assert (config["vision_feature_layer"], config["vision_config"]["num_hidden_layers"]) == (-1, 2)

    def used_layers(select_layer):
        keys = parse_config([f"model.path={cut}", f"model.select_layer={select_layer}"])
        return open_start(keys).architecture.tower.used_layers

    assert [used_layers(each) for each in (-2, -3, 2)] == [2, 1, 2]
    with pytest.raises(UserError, match="no longer has"):
        used_layers(-1)
    # The second block of three has half the last one's chance.
    assert open_start(parse_config([f"model.path={cut}"])).architecture.last_drop_path(0.4) == 0.2


def test_what_transformers_saves_is_read_under_any_of_its_names(noisy_models, tmp_path):
    native = noisy_models("internvl", tower="rms_norm")
    model = AutoModelForImageTextToText.from_pretrained(native)
    for name, as_released in (("released", True), ("in memory", False)):
        folder = shutil.copytree(native, tmp_path / name)
        model.save_pretrained(folder, save_original_format=as_released)
        like_a_released_one(folder)
        api.convert(str(folder), tmp_path / f"{name} out", format="original")
        assert_same_tensors(read_tensors(tmp_path / f"{name} out"), original_tensors(read_tensors(native)))


def test_shuffle_v1_is_not_written_in_a_format_that_lacks_it(noisy_models, tmp_path):
    model = shutil.copytree(noisy_models("internvl_chat"), tmp_path / "model")
    edit_json(model / "config.json", ps_version="v1")
    with pytest.raises(UserError, match="pixel shuffle v1"):
        api.convert(str(model), tmp_path / "out", format="transformers")


def test_an_original_with_its_lora_apart_is_merged_as_peft_merges_it(noisy_models, tmp_path):
    folder = shutil.copytree(noisy_models("internvl_chat"), tmp_path / "model")
    tensors, config = read_tensors(folder), json.loads((folder / "config.json").read_bytes())
    language = Qwen2ForCausalLM(Qwen2Config(**config["llm_config"]))
    prefix = "language_model."
    language.load_state_dict({name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)})
    rest = {name: value for name, value in tensors.items() if not name.startswith(prefix)}
    adapted = peft.get_peft_model(
        language, peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    )
    save_file(rest | adapted.state_dict(prefix=prefix), folder / "model.safetensors")
    edit_json(folder / "config.json", use_llm_lora=4)
    api.convert(str(folder), tmp_path / "out", format="original")
    expected = rest | adapted.merge_and_unload().state_dict(prefix=prefix)
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected)
    assert json.loads((tmp_path / "out/config.json").read_bytes())["use_llm_lora"] == 0


def test_a_run_exports_its_own_format_with_its_code_copied_and_never_run(noisy_models, tmp_path):
    model = shutil.copytree(noisy_models("internvl_chat", language="internlm2"), tmp_path / "model")
    (model / "modeling_internvl_chat.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(model / "config.json", auto_map={"AutoConfig": "modeling_internvl_chat.Config"})
    data, run = write_annotations(tmp_path / "data"), tmp_path / "run"
    settings = "data.seq_length=400 data.max_tiles=2 data.normalize=siglip lora.rank=2 model.new_tokens=[<new>]"
    train(model, data, run, f"{settings} train.steps=1")
    train(model, data, run, f"{settings} train.steps=2 parallel.tensor=2", 2)
    exported, source = read_tensors(run / "hf"), read_tensors(model)
    assert exported.keys() == source.keys() and (run / "hf/modeling_internvl_chat.py").exists()
    changed = {name for name, value in source.items() if not torch.equal(exported[name], value)}
    adapted = {name for name, value in source.items() if name.startswith("language_model") and value.ndim == 2}
    assert changed == adapted | {name for name in source if "patch_embedding" in name}  # for the normalisation
    api.convert(str(run), tmp_path / "native", format="transformers")
    processor = AutoProcessor.from_pretrained(tmp_path / "native")
    assert (processor.image_processor.max_patches, list(processor.image_processor.image_std)) == (2, [0.5] * 3)
    assert processor.tokenizer.encode("<new>") == [len(source["language_model.output.weight"])]
    api.convert(str(run / "adapter"), tmp_path / "merged")
    assert_same_tensors(read_tensors(tmp_path / "merged"), exported)
    assert not (tmp_path / "ran").exists()

    # Servers normalise this format as ImageNet's, whatever its files say.
    api.convert(str(run / "hf"), served := tmp_path / "served", format="transformers")
    picture = {"text": processor.image_token, "images": Image.effect_noise((56, 56), 80).convert("RGB")}
    own, usual = (processor(**picture, **keys, return_tensors="pt") for keys in ({}, IMAGENET))
    trained = logits(tmp_path / "native", **own)
    torch.testing.assert_close(logits(served, **usual), trained, atol=2e-5, rtol=0)
    assert (logits(served, **own) - trained).abs().max() > 0.01
    for folder in (run / "hf", served):  # a next stage with the same recipe
        inputs = family_of(folder).inputs(folder, parse_config(["data.normalize=siglip"]).data)
        assert list(inputs.settings.std) == IMAGENET["image_std"]


def logits_from_every_block(folder, adapter=None, **inputs):
    """As vLLM runs transformers' format."""
    model = AutoModelForImageTextToText.from_pretrained(folder, vision_feature_layer=-1)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model)(**inputs).logits


def test_both_exports_of_a_native_run_need_no_select_layer(noisy_models, chat_shards, tmp_path):
    model, adapter = noisy_models("internvl", select_layer=-3), tmp_path / "adapter"
    settings = "lora.rank=2 lora.targets=[decoder,tower] model.unfreeze=[projector] optimizer.lr=0.01 train.steps=2"
    train(model, chat_shards, tmp_path, settings)
    inputs = next(iter(api.open_loader(chat_shards, model, batch_size=3, shuffle=False))).to_transformers()
    trained = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(model), adapter)(
        **inputs
    ).logits
    for wrong in (logits(model, **inputs), logits_from_every_block(model, adapter, **inputs)):
        assert (trained - wrong).abs().max() > 0.01
    base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    api.convert(str(adapter), tmp_path / "merged")
    for served in (
        logits(tmp_path / "hf", **inputs),
        logits_from_every_block(tmp_path / "hf", **inputs),
        logits_from_every_block(tmp_path / "merged", **inputs),
        logits_from_every_block(base, adapter, **inputs),
    ):
        torch.testing.assert_close(served, trained, atol=2e-5, rtol=0)


@pytest.mark.parametrize("select_layer", [0, 1])
def test_a_select_layer_from_the_front_is_exported_as_vllm_counts(noisy_models, chat_shards, tmp_path, select_layer):
    native = shutil.copytree(noisy_models("internvl"), tmp_path / "native")
    edit_json(native / "config.json", vision_feature_layer=select_layer)
    like_a_released_one(native)
    api.convert(str(native), original := tmp_path / "original", format="original")
    assert json.loads((original / "config.json").read_bytes())["select_layer"] == select_layer - 4
    api.convert(str(original), cut := tmp_path / "cut", format="transformers")
    inputs = next(iter(api.open_loader(chat_shards, native, batch_size=2, shuffle=False))).to_transformers()
    expected = AutoModelForImageTextToText.from_pretrained(native, vision_feature_layer=select_layer - 4)(**inputs)
    torch.testing.assert_close(logits_from_every_block(cut, **inputs), expected.logits, atol=2e-5, rtol=0)


def test_an_adapter_from_elsewhere_loses_its_factors_on_blocks_that_never_run(noisy_models, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(noisy_models("internvl", select_layer=-3))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "theirs")
    api.convert(str(tmp_path / "theirs"), ours := tmp_path / "ours", adapter=True)
    api.convert(str(ours), tmp_path / "merged")
    inputs = {"input_ids": torch.full((1, 4), model.config.image_token_id), "pixel_values": torch.randn(1, 3, 56, 56)}
    for served in (logits_from_every_block(ours / "base", ours, **inputs), logits(tmp_path / "merged", **inputs)):
        torch.testing.assert_close(served, adapted(**inputs).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize("through_meta_file", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_xtuners_files_train(noisy_models, fixtures, tmp_path, through_meta_file):
    files = sorted((fixtures / "data/internvl").glob("mllm_sft_*.jsonl"))
    rows = [len(file.read_bytes().splitlines()) for file in files]
    if through_meta_file:
        entry = {"root": str(files[0].parent), "data_augment": True, "repeat_time": 2, "max_dynamic_patch": 2}
        meta = {file.stem: entry | {"annotation": str(file)} for file in files}
        (tmp_path / "meta.json").write_text(json.dumps(meta))
        files, rows = [tmp_path / "meta.json"], [2 * sum(rows)]
    for family, file, count in zip(("internvl_chat", "internvl"), files, rows, strict=False):
        settings = f"data.seq_length=2048 data.packing=false train.global_batch_size={count} train.steps=2"
        first, second = train(noisy_models(family), file, tmp_path / family, settings)
        assert (first["samples"], first["epoch"], second["skipped_total"]) == (count, 1, 0)
        assert second["loss"] < first["loss"]


def test_a_run_from_a_run_trains_and_exports_with_its_settings(noisy_models, chat_shards, tmp_path):
    train(
        noisy_models("internvl"),
        chat_shards,
        tmp_path / "first",
        "data.normalize=siglip data.max_tiles=2 train.steps=1",
    )
    settings = "train.steps=1 model.image_size=84 data.seq_length=256"
    losses = [
        train(tmp_path / start, chat_shards, tmp_path / name, settings)[0]["loss"]
        for start, name in (("first", "second"), ("first/hf", "control"))
    ]
    assert losses[0] == losses[1]
    processor = AutoProcessor.from_pretrained(tmp_path / "second/hf")
    for each in (processor.image_processor, processor.video_processor):
        assert (each.size["height"], list(each.image_std)) == (84, [0.5] * 3)


def test_phi3s_long_scaling_comes_back_as_it_was_released(fixtures):
    released = json.loads((fixtures / "models/InternVL2-4B/config.json").read_bytes())
    native = native_keys(released)
    again = original_keys(native, InternVLConfig.from_dict(copy.deepcopy(native)))["llm_config"]
    for key in ("rope_scaling", "rope_theta", "original_max_position_embeddings"):
        assert again[key] == released["llm_config"][key]
