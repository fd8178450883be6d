"""Tensors that are only carried along, and each tensor's own type."""

import itertools
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from megatron_patch import api
from megatron_patch.checkpoint import carried, huggingface, streaming
from megatron_patch.checkpoint.chunks import ChunkReader
from megatron_patch.checkpoint.huggingface import INDEX
from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, write_json
from megatron_patch.models.conversion import load_pretrained, write_huggingface
from megatron_patch.models.locate import locate
from megatron_patch.models.source import read_model
from megatron_patch.models.start import open_model, open_start
from megatron_patch.models.weights import check_names
from megatron_patch.training.callbacks import Callback
from tests.hub import serving
from tests.models.test_expert_files import in_layout, loaded
from tests.support import assert_same_tensors, edit_json, read_tensors, rewrite_tensors, run_settings, train
from tests.verification.test_parity import verify

pytestmark = pytest.mark.timeout(200)
LAST_LAYER = "model.language_model.layers.3."
IN_FP32 = ("A_log", "linear_attn.norm.weight", "in_proj_b.weight")  #: the last is fused with bf16 ones
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
BF16 = "train.precision=bf16 train.global_batch_size=2"


def write_release(model, folder, experts="fused", draft_experts="separate"):
    """In shards named as Qwen3.5's are. Returns its tensors."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    text = read_json(folder / "config.json")["text_config"]
    edit_json(folder / "config.json", text_config=text | {"mtp_num_hidden_layers": 1})
    own = {name: value.clone() for name, value in read_tensors(model).items()}
    own |= {name: value.float() * 1.001 for name, value in own.items() if name.endswith(IN_FP32)}
    draft = {name.replace(LAST_LAYER, "mtp.layers.0."): -value for name, value in own.items() if LAST_LAYER in name}
    draft |= {"mtp.fc.weight": torch.randn(64, 128), "mtp.norm.weight": torch.tensor([math.nan, -0.0, math.inf])}
    draft |= {"mtp.steps": torch.tensor(7), "mtp.none": torch.empty(0, 4)}
    tensors = in_layout(own, experts) | in_layout(draft, draft_experts)
    files = {name: f"model.safetensors-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    write_json(folder / INDEX, {"metadata": {}, "weight_map": files})
    return tensors


def as_bytes(tensors, prefix=""):
    return {
        name: (value.dtype, value.shape, value.flatten().view(torch.uint8).numpy().tobytes())
        for name, value in tensors.items()
        if name.startswith(prefix)
    }


def assert_holds(folder, tensors, prefix=""):
    found, expected = as_bytes(read_tensors(folder), prefix), as_bytes(tensors, prefix)
    assert expected and [name for name in found | expected if found.get(name) != expected.get(name)] == []


@pytest.fixture(scope="module")
def model(noisy_models, tmp_path_factory):
    """With fused experts."""
    folder = shutil.copytree(noisy_models("qwen3_5_moe", torch.bfloat16), tmp_path_factory.mktemp("fused") / "model")
    rewrite_tensors(folder, lambda _: {name: value.bfloat16().clone() for name, value in loaded(folder).items()})
    return folder


@pytest.mark.parametrize(("experts", "draft"), [("fused", "separate"), ("separate", "fused")])
def test_a_round_trip_is_exact_without_the_source(model, tmp_path, monkeypatch, experts, draft):
    tensors, sizes, read = write_release(model, tmp_path / "source", experts, draft), [], carried.read_block
    monkeypatch.setattr(streaming, "PIECE_VALUES", 10_001)
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 300_000)
    monkeypatch.setattr(carried, "read_block", lambda *given: sizes.append(*given[3].shape) or read(*given))
    api.convert(str(tmp_path / "source"), tmp_path / "megatron")
    shutil.rmtree(tmp_path / "source")
    api.convert(str(tmp_path / "megatron"), tmp_path / "back")
    assert_holds(tmp_path / "back", tensors)
    assert read_json(tmp_path / "back" / INDEX)["weight_map"].keys() == tensors.keys()
    assert max(sizes) == 10_001
    assert read_json(tmp_path / "megatron/checkpoint.json")["format_version"] == 4
    name = f"{LAST_LAYER}mlp.experts.gate_up_proj"
    assert torch.equal(loaded(tmp_path / "back")[name], read_tensors(model)[name])


def test_another_type_or_layout_changes_only_the_models_own_tensors(model, tmp_path):
    tensors = write_release(model, tmp_path / "source", "transposed", "transposed")  # which transformers cannot load
    api.convert(str(tmp_path / "source"), tmp_path / "mended", "float16", format="transformers")
    assert_holds(tmp_path / "mended", tensors, "mtp.")
    name = f"{LAST_LAYER}mlp.experts.gate_up_proj"
    assert_holds(tmp_path / "mended", {name: read_tensors(model)[name].half()}, name)


@pytest.mark.parametrize("place", ["hub", "pickle", "a file beside the single one"])
def test_they_are_found_wherever_they_lie(model, tmp_path, monkeypatch, place):
    tensors = write_release(model, source := tmp_path / "source")
    for file in () if place == "hub" else source.glob("model.safetensors*"):
        file.unlink()
    if place == "pickle":
        torch.save(tensors, source / "pytorch_model.bin")
    elif place != "hub":
        files = {name: "mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
        for file in set(files.values()):
            save_file({name: tensors[name] for name in files if files[name] == file}, source / file)
        write_json(source / INDEX, {"weight_map": files})
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.push("owner/model", source)
        api.convert("owner/model" if place == "hub" else str(source), tmp_path / "out", format="transformers")
    assert_holds(tmp_path / "out", tensors)


class RemovesTheSource(Callback):
    def on_start(self, run):
        shutil.rmtree(run.keys["model.path"])


def test_a_bf16_run_at_rate_0_gives_back_every_byte_without_its_source(model, chat_shards, tmp_path, capfd):
    """Of the fp32 tensors, the first layer's are frozen, and the others have masters."""
    tensors, run = write_release(model, tmp_path / "source"), tmp_path / "run"
    keys = f"{BF16} train.steps=1 optimizer.lr=0 model.freeze=[layers.0] parallel.tensor=2"
    api.train_command(run_settings(tmp_path / "source", chat_shards, run, keys), 2, [RemovesTheSource()])
    assert "tensors named mtp.* do not train" in capfd.readouterr().out
    assert_holds(run / "hf", tensors)
    api.train_command([str(run), "train.steps=2", "parallel.tensor=1"], export=False)
    shutil.rmtree(saved_checkpoints(run)[1])
    api.export_command([str(run)])
    assert_holds(run / "hf", tensors)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_vl", "internvl_chat", "smolvlm"])
def test_each_tensor_keeps_its_type_and_value_in_any_family(noisy_models, chat_shards, tmp_path, family):
    source, types = shutil.copytree(noisy_models(family), tmp_path / "source"), itertools.cycle(FLOATS)
    rewrite_tensors(source, lambda tensors: {name: tensors[name].to(next(types)) for name in sorted(tensors)})
    keys = f"{BF16} train.steps=1 optimizer.lr=0 model.freeze=[tower] data.seq_length=2048"
    train(source, chat_shards, tmp_path / "run", keys)
    assert_same_tensors(read_tensors(tmp_path / "run/hf"), read_tensors(source))


@pytest.mark.slow
def test_a_branch_and_a_next_stage_keep_them(model, chat_shards, tmp_path):
    tensors = write_release(model, tmp_path / "source")
    train(tmp_path / "source", chat_shards, tmp_path / "run", "train.steps=1 run.background_save=false")
    shutil.rmtree(tmp_path / "source")
    keys = "train.steps=2 parallel.pipeline=2 parallel.expert=2"
    api.train_command([f"run.from={tmp_path / 'run'}", f"run.dir={tmp_path / 'branch'}", *keys.split()], 4)
    train(tmp_path / "branch", chat_shards, tmp_path / "next", "train.steps=1 model.new_tokens=[<new>]")
    for run in ("branch", "next"):
        assert_holds(tmp_path / run / "hf", tensors, "mtp.")


def test_lora_keeps_them_and_widens_only_the_frozen_tensors_that_need_it(model, chat_shards, tmp_path):
    tensors, run = write_release(model, tmp_path / "source"), tmp_path / "run"
    keys = f"{BF16} train.steps=3 run.save_every=1 run.keep=all lora.rank=8 lora.targets=[o_proj]"
    forecast = api.dry_run(run_settings(tmp_path / "source", chat_shards, run, keys))
    train(tmp_path / "source", chat_shards, run, keys)
    first, _, last = (folder / "frozen" for folder in saved_checkpoints(run).values())
    assert all(file.samefile(first / file.name) for file in last.iterdir())
    stored = {key: each.properties.dtype for key, each in ChunkReader(last).entries.items() if "layers" in key}
    assert list(stored.values()).count(torch.float32) == 3 * len(IN_FP32)
    assert "carried.mtp.layers.0.mlp.gate.weight" in stored
    entries = [*ChunkReader(last).entries.values(), *ChunkReader(last.parent).entries.values()]
    written = sum(each.size.numel() * each.properties.dtype.itemsize for each in entries if hasattr(each, "size"))
    size, unit = re.search(r"checkpoint\(s\) of ([\d.]+) (kB|MB)", forecast).groups()
    assert float(size) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(written, rel=0.05)

    shutil.rmtree(tmp_path / "source")
    api.convert(str(run), tmp_path / "adapter", adapter=True)
    assert_holds(tmp_path / "adapter/base", tensors)
    assert not any("mtp" in name for name in read_tensors(tmp_path / "adapter"))
    api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    adapted = f"{LAST_LAYER}self_attn.o_proj.weight"
    merged = read_tensors(tmp_path / "merged")[adapted]
    assert not torch.equal(merged, tensors[adapted])
    for export in (run / "hf", tmp_path / "merged"):
        assert_holds(export, tensors | {adapted: merged})


def test_transformers_runs_a_checkpoint_that_has_them(model, tmp_path):
    write_release(model, tmp_path / "source")
    api.convert(str(tmp_path / "source"), tmp_path / "megatron")
    state = load_pretrained(open_model(str(tmp_path / "megatron")), torch.float32, torch.device("cpu")).state_dict()
    assert state.keys() == read_tensors(model).keys()


@pytest.mark.slow
def test_verify_cuts_a_model_that_has_them(model, tmp_path):
    write_release(model, tmp_path / "source")
    assert verify(tmp_path / "source", "", 1, layers=2).passed


def test_files_without_them_keep_their_config_and_the_older_format(model, tmp_path, capsys):
    source = shutil.copytree(model, tmp_path / "source")
    text = read_json(source / "config.json")["text_config"]
    edit_json(source / "config.json", text_config=text | {"mtp_num_hidden_layers": 1})
    api.convert(str(source), tmp_path / "megatron")
    api.convert(str(tmp_path / "megatron"), tmp_path / "back")
    assert "mtp_num_hidden_layers, but the source has no tensors named mtp.*" in capsys.readouterr().out
    assert (tmp_path / "back/config.json").read_bytes() == (source / "config.json").read_bytes()
    manifest = read_json(tmp_path / "megatron/checkpoint.json")
    assert manifest["format_version"] == 3 and "carried" not in manifest


def test_a_random_model_does_not_claim_them(model, tmp_path, capsys):
    write_release(model, tmp_path / "source")
    write_huggingface(open_start(parse_config([f"model.path={tmp_path}/source", "model.init=random"])), tmp_path / "hf")
    assert read_tensors(tmp_path / "hf").keys() == read_tensors(model).keys() and "mtp" not in capsys.readouterr().out
    expected = read_json(tmp_path / "source/config.json")
    expected["text_config"]["mtp_num_hidden_layers"] = 0
    assert read_json(tmp_path / "hf/config.json") == expected


def test_another_family_refuses_them(noisy_models, tmp_path):
    source = shutil.copytree(noisy_models("qwen2_vl"), tmp_path / "source")
    rewrite_tensors(source, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2)})
    with pytest.raises(UserError, match=r"has no place for: mtp\.fc\.weight"):
        open_model(str(source))


def test_every_name_of_a_release_is_mapped_or_carried(fixtures):
    folder = fixtures / "models/Qwen3.6-35B-A3B"
    index, source = read_json(folder / INDEX), read_model(locate(str(folder), weights=False), random_seed=0)
    draft = [name for name in index["weight_map"] if name.startswith(tuple(source.location.family.carried))]
    shapes = check_names(index["weight_map"].keys() - draft, source.mapping, False, folder)
    assert len(draft) == 19
    # The draft is a layer with attention, a projection from two hidden states, and three norms.
    layer = {name: shapes[name.replace("mtp.layers.0.", LAST_LAYER)] for name in draft if ".layers." in name}
    values = sum(map(math.prod, (shapes | layer).values())) + 2 * 2048 * 2048 + 3 * 2048
    assert 2 * values == index["metadata"]["total_size"]
