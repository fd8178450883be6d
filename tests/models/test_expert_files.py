"""The three layouts of experts in files, and the settings of a mixture."""

import json
import re
import shutil

import pytest
import torch
import transformers

from megatron_patch import api
from megatron_patch.checkpoint import streaming
from megatron_patch.checkpoint.distributed import block_at, read_whole
from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.errors import UserError
from megatron_patch.models.conversion import load_pretrained
from megatron_patch.models.fingerprint import fingerprint
from megatron_patch.models.locate import locate
from megatron_patch.models.source import read_model
from megatron_patch.models.start import open_model
from tests.families.internvl.test_formats import like_a_released_one
from tests.support import assert_same_tensors, edit_json, read_tensors, rewrite_tensors, train
from tests.verification.test_parity import verify

LAYOUTS = ["fused", "transposed", "separate"]
LAYER = "model.language_model.layers.1.mlp.experts"
KEY = "decoder.layers.1.mlp.experts.weight1"
SMALL = "data.max_tiles=1 data.video_max_frames=4"


def in_layout(fused, layout):
    tensors = {}
    for name, value in fused.items():
        module, _, matrix = name.rpartition(".")
        if not module.endswith(".experts") or layout == "fused":
            tensors[name] = value
        elif layout == "transposed":
            tensors[name] = value.mT.contiguous()
        else:
            parts = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
            for number, expert in enumerate(value):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors[f"{module}.{number}.{part}.weight"] = rows.clone()
    return tensors


def copy_in_layout(model, layout, folder):
    shutil.copytree(model, folder)
    rewrite_tensors(folder, lambda tensors: in_layout(tensors, layout))
    return folder


def loaded(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.state_dict()


@pytest.mark.parametrize(
    ("layout", "width", "loads"),
    [("fused", 24, True), ("transposed", 24, True), ("separate", 24, False), ("transposed", 32, False)],
)
def test_each_layout_comes_back_and_none_gives_wrong_experts(
    noisy_models, tmp_path, monkeypatch, capsys, layout, width, loads
):
    """At width 32, gate and up together are square."""
    monkeypatch.setattr(streaming, "PIECE_VALUES", 3 * 48 * 64)
    fused = noisy_models("qwen3_vl_moe", **({} if width == 24 else {"moe_intermediate_size": width}))
    source, expected = copy_in_layout(fused, layout, tmp_path / "source"), read_tensors(fused)
    api.convert(str(source), tmp_path / "megatron")
    api.convert(str(tmp_path / "megatron"), tmp_path / "back")
    assert_same_tensors(read_tensors(tmp_path / "back"), read_tensors(source))
    assert ("--format transformers mends" in capsys.readouterr().out) != loads

    opened = open_model(str(source))
    assert fingerprint(opened) == fingerprint(open_model(str(fused)))
    assert_same_tensors(load_pretrained(opened, torch.float32, torch.device("cpu")).state_dict(), expected)
    if not loads:
        api.convert(str(tmp_path / "megatron"), tmp_path / "mended", format="transformers")
    assert_same_tensors(loaded(tmp_path / ("back" if loads else "mended")), expected)


@pytest.mark.parametrize("layout", [*LAYOUTS, "checkpoint"])
def test_a_rank_reads_only_its_own_experts(noisy_models, tmp_path, monkeypatch, layout):
    fused, read = noisy_models("qwen3_vl_moe"), []
    if layout == "checkpoint":
        api.convert(str(fused), tmp_path / "source")
        monkeypatch.setattr(
            "megatron_patch.checkpoint.chunks.bytes_of", lambda t: read.append(t) or streaming.bytes_of(t)
        )
    else:
        copy_in_layout(fused, layout, tmp_path / "source")
        plain = SafetensorsFolder.read
        monkeypatch.setattr(SafetensorsFolder, "read", lambda *given: read.append(plain(*given)) or read[-1])
    own = torch.empty(2, 48 * 64)
    open_model(str(tmp_path / "source")).weights.fill([block_at(KEY, own, (8, 48 * 64), (4, 0))])
    assert sum(tensor.nbytes for tensor in read) == own.nbytes
    assert all(tensor.is_contiguous() for tensor in read)
    assert torch.equal(own, read_tensors(fused)[f"{LAYER}.gate_up_proj"][4:6].flatten(1))


def test_random_experts_are_the_same_however_they_are_shared_out(noisy_models):
    weights, part = open_model(str(noisy_models("qwen3_vl_moe")), random_seed=0).weights, torch.empty(2, 100)
    weights.fill([block_at(KEY, part, (8, 48 * 64), (4, 7))])
    assert torch.equal(part, read_whole(weights.fill, KEY, (8, 48 * 64))[4:6, 7:107])
    assert not torch.equal(*part)


def without(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("separate", lambda t: without(t, f"{LAYER}.5.up_proj.weight"), r"lacks \S+5.up_proj"),
        ("separate", lambda t: t | {f"{LAYER}.8.up_proj.weight": torch.ones(24, 64)}, r"no place for: \S+8.up_proj"),
        ("separate", lambda t: t | {f"{LAYER}.down_proj": torch.ones(8, 64, 24)}, "same experts twice"),
        ("separate", lambda t: t | {f"{LAYER}.2.up_proj.weight": torch.ones(24, 64).half()}, "differ in type"),
        ("transposed", lambda t: t | {f"{LAYER}.down_proj": torch.ones(8, 64, 24)}, "in the transposed layout"),
        ("fused", lambda t: t | {f"{LAYER}.down_proj": torch.ones(4, 64, 24)}, r"implies \(8, 64, 24\)"),
        ("fused", lambda t: without(t, f"{LAYER}.down_proj"), r"needs: \S+down_proj"),
    ],
)
def test_experts_that_do_not_fit_are_refused(noisy_models, tmp_path, layout, damage, message):
    rewrite_tensors(source := copy_in_layout(noisy_models("qwen3_vl_moe"), layout, tmp_path / "source"), damage)
    with pytest.raises(UserError, match=message):
        open_model(str(source))


def test_a_run_exports_the_layout_of_its_source(noisy_models, chat_shards, tmp_path):
    source = copy_in_layout(noisy_models("qwen3_vl_moe"), "transposed", tmp_path / "source")
    keys = "parallel.expert=2 model.freeze=[router] train.steps=1 train.global_batch_size=2 optimizer.schedule=constant"
    train(source, chat_shards, tmp_path / "run", keys, nproc=2)
    before, after = read_tensors(source), read_tensors(tmp_path / "run/hf")
    for name in (name for name in before if ".mlp.experts." in name or ".mlp.gate." in name):
        assert (before[name] - after[name]).abs().max() < 2e-3
        assert torch.equal(before[name], after[name]) == (".gate." in name)


@pytest.mark.parametrize("family", ["internvl", "internvl_chat"])
def test_internvl_has_its_experts_in_either_format(noisy_models, tmp_path, family):
    source = noisy_models(family, language="qwen3_moe", mlp_only_layers=(3,), decoder_sparse_step=2)
    tensors, other = read_tensors(source), "original" if family == "internvl" else "transformers"
    assert {re.search(r"\d", name)[0] for name in tensors if ".experts.7." in name} == {"1"}
    api.convert(str(source), tmp_path / "megatron")
    api.convert(str(tmp_path / "megatron"), tmp_path / "back")
    assert_same_tensors(read_tensors(tmp_path / "back"), tensors)
    if family == "internvl":
        like_a_released_one(tmp_path / "back")
    api.convert(str(tmp_path / "back"), tmp_path / "other", format=other)
    changed = read_tensors(tmp_path / "other")
    assert all(torch.equal(changed[name], value) for name, value in tensors.items() if "language_model" in name)
    config = json.loads((tmp_path / "other/config.json").read_text())
    assert config.get("llm_config", config.get("text_config"))["num_experts"] == 8  # as transformers 4 calls it
    loaded(tmp_path / ("back" if family == "internvl" else "other"))
    assert verify(source, SMALL, 1).errors.worst < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fused", "transposed"])
@pytest.mark.parametrize("family", ["internvl", "internvl_chat"])
def test_internvl_takes_the_other_layouts_too(noisy_models, tmp_path, family, layout):
    separate = noisy_models(family, language="qwen3_moe", norm_topk_prob=True)
    state = load_pretrained(open_model(str(separate)), torch.float32, torch.device("cpu")).state_dict()
    fused = {name.replace("model.language_model", "language_model.model"): state[name] for name in state}
    experts = in_layout({name: value for name, value in fused.items() if ".experts." in name}, layout)
    source = shutil.copytree(separate, tmp_path / "source")
    rewrite_tensors(source, lambda all: {name: all[name] for name in all if ".experts." not in name} | experts)
    assert verify(source, f"{SMALL} parallel.expert=2", 2, layers=2).errors.worst < 1e-5
    api.convert(str(source), tmp_path / "export", format="transformers")
    assert_same_tensors(loaded(tmp_path / "export"), state)


@pytest.mark.slow
def test_a_mixture_can_be_the_language_model_among_parts(noisy_models, chat_shards, tmp_path):
    text = json.loads((noisy_models("qwen3_vl_moe") / "config.json").read_text())["text_config"]
    config = transformers.Qwen3MoeConfig(**without(text, "rope_scaling"))
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path / "language")
    tokenizer = transformers.AutoTokenizer.from_pretrained(noisy_models("qwen3_vl_moe"))
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "language")
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "vision")
    parts = f"model.vision={tmp_path / 'vision'} model.language={tmp_path / 'language'} data.max_tiles=1"
    assert verify("null", parts, 1).errors.worst < 1e-5
    train("null", chat_shards, tmp_path / "run", f"{parts} model.freeze=[decoder] train.steps=1 data.seq_length=512")
    exported, given = read_tensors(tmp_path / "run/hf"), read_tensors(tmp_path / "language")
    assert all(torch.equal(exported[f"language_model.{name}"], given[name]) for name in given if ".mlp." in name)
    loaded(tmp_path / "run/hf")


@pytest.mark.parametrize(
    ("name", "billions", "active"), [("Qwen3-VL-30B-A3B-Instruct", 31.1, 3), ("Qwen3-VL-235B-A22B", 235.7, 21)]
)
def test_the_releases_have_a_rule_for_each_of_transformers_tensors(fixtures, name, billions, active):
    source = read_model(locate(str(fixtures / "models" / name), weights=False), random_seed=0)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(source.config)
    shapes = {name: shape for rule in source.mapping.rules for name, shape in rule.sources.items()}
    assert shapes == {name: tuple(value.shape) for name, value in model.state_dict().items()}
    assert round(model.num_parameters() / 1e9, 1) == billions
    assert round(sum(source.architecture.decoder.layer_weights) / 1e9) == active


def test_fp8_and_gpt_oss_are_refused_by_name(noisy_models, tmp_path):
    fp8 = shutil.copytree(noisy_models("qwen3_vl_moe"), tmp_path / "models--Qwen--Qwen3-VL-30B-A3B-Instruct-FP8/abc")
    edit_json(fp8 / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(UserError, match=r"bf16 release, Qwen3-VL-30B-A3B-Instruct\.$"):
        open_model(str(fp8))
    for family, section in (("internvl", "text_config"), ("internvl_chat", "llm_config")):
        source = shutil.copytree(noisy_models(family), tmp_path / family)
        edit_json(
            source / "config.json", **{section: {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}}
        )
        with pytest.raises(UserError, match="GPT-OSS"):
            open_model(str(source))
