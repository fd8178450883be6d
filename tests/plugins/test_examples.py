"""The plugins in examples/plugins."""

import ast
import csv
import importlib
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

from examples.plugins.tiny_llava import write_llava
from megatron_patch import UserError, open_loader, parts, registry
from megatron_patch.config.data import DataConfig
from megatron_patch.models.locate import locate
from tests.runtime.test_launch import free_port
from tests.support import (
    ROOT,
    edit_json,
    read_metrics,
    read_tensors,
    rewrite_tensors,
    run_python,
    run_settings,
    write_shards,
)

EXAMPLES = ROOT / "examples/plugins"
LLAVA, FOCAL, TABLE = (("--plugin", EXAMPLES / name) for name in ("llava.py", "focal.py", "loss_table.py"))
ROWS = 6


@pytest.fixture(scope="module")
def llava(tmp_path_factory, noisy_models):
    """Under the names of LLaVA 1.5's release. `noisy_models` imports what each rank would."""
    folder = write_llava(tmp_path_factory.mktemp("llava"))

    def released(name):
        name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
        return re.sub(r"^language_model\.(?!model|lm_head)", "language_model.model.", name)

    rewrite_tensors(folder, lambda tensors: {released(name): value for name, value in tensors.items()})
    assert read_tensors(folder).keys() > {
        "vision_tower.vision_model.pre_layrnorm.bias",
        "multi_modal_projector.linear_1.bias",
        "language_model.model.norm.weight",
        "language_model.lm_head.weight",
    }
    return folder


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """One step's rows, and two for validation."""
    return write_shards(tmp_path_factory.mktemp("data"), rows=ROWS + 2, val_fraction=0.25)


def cross_entropies(folder, shards, split):
    """transformers' model, and its loss for each label of the split."""
    model, loading = transformers.LlavaForConditionalGeneration.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    (batch,) = open_loader(shards, folder, split, batch_size=ROWS + 2, repeat=False)
    arguments = batch.to_transformers()
    targets = arguments.pop("labels")[:, 1:]
    logits = model(**arguments).logits[:, :-1]
    return model, F.cross_entropy(logits[targets >= 0], targets[targets >= 0], reduction="none")


def test_the_examples_import_only_public_names_and_are_short():
    assert all(getattr(parts, name) for name in parts.__all__)
    files = sorted(EXAMPLES.glob("*.py"))
    assert len(files) == 4
    for file in files:
        assert len(file.read_text().splitlines()) < 300
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                assert not any(each.name.startswith("megatron") for each in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("megatron"):
                assert node.module in ("megatron_patch", "megatron_patch.parts")
                assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)


def assert_verified(command, model, *settings):
    shown = command("verify", model, *LLAVA, "--tolerance", 1e-5, "runtime.device=cpu", *settings)
    assert "8 of 8 rows compared, 0 differ" in str(shown) and "PASS" in shown, shown


def test_llava_equals_transformers_on_four_ranks(command, llava):
    assert_verified(command, llava, "parallel.tensor=2", "parallel.sequence=true", "parallel.pipeline=2")


@pytest.mark.slow
def test_llava_trains_on_pairs(command, llava):
    shown = command("verify", llava, *LLAVA, "--tolerance", 1e-5, "runtime.device=cpu", "train.task=preference")
    assert "16 of 16 rows compared, 0 differ" in str(shown) and "PASS" in shown, shown


def test_llava_with_the_class_token_among_its_features_and_todays_names(command, tmp_path):
    settings = {"vision_feature_layer": 3, "multimodal_projector_bias": False, "tie_word_embeddings": True}
    model = write_llava(tmp_path / "model", vision_feature_select_strategy="full", **settings)
    assert "vision_tower.pre_layrnorm.bias" in read_tensors(model)
    assert_verified(command, model, "parallel.tensor=2", "parallel.vision=data", "--layers", 2)


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("config.json", {"vision_feature_layer": [-2, -1]}, "vision_feature_layer=[-2, -1]"),
        ("config.json", {"vision_feature_layer": -5}, "vision_feature_layer=-5"),
        ("config.json", {"projector_hidden_act": "relu"}, "projector_hidden_act=relu"),
        ("config.json", {"vision_config": {"model_type": "siglip_vision_model"}}, "tower of type siglip"),
        ("config.json", {"text_config": {"model_type": "mistral"}}, "language model of type mistral"),
        ("processor_config.json", {"num_additional_image_tokens": 0}, "num_additional_image_tokens=0"),
        ("processor_config.json", {"image_processor": {"image_processor_type": "CLIPImageProcessor"}}, "224"),
    ],
)
def test_llava_refuses_what_it_does_not_support(command, llava, shards, tmp_path, file, keys, message):
    model = shutil.copytree(llava, tmp_path / "model")
    edit_json(model / file, **keys)
    shown = command("train", *LLAVA, "--dry-run", *run_settings(model, shards, tmp_path / "run"))
    assert shown.startswith("error: ") and message in shown


def test_llava_places_points_in_its_crop_and_skips_what_it_cannot_see(llava):
    registry.load_plugins([str(LLAVA[1])])
    family = locate(str(llava), weights=False).family
    inputs = family.inputs(llava, DataConfig())
    ((wide,),) = inputs.media_plans([parts.ImageEntry("image", width=300, height=100)])
    assert wide.to_unit(125, 50) == pytest.approx((0.25, 0.5)) and wide.from_unit(0.25, 0.5) == pytest.approx((125, 50))
    with pytest.raises(parts.Skip, match="outside the central square"):
        wide.to_unit(90, 50)
    with pytest.raises(parts.Skip, match="only images"):
        next(inputs.media_plans([parts.VideoEntry(("video",), True, 64, 64, 8, 1.0)]))
    with pytest.raises(UserError, match=r"data\.max_tiles"):
        family.inputs(llava, DataConfig(max_tiles=2))


def test_llava_trains_and_resumes_with_the_callback_and_transformers_loads_the_export(command, llava, shards, tmp_path):
    run, settings = tmp_path / "run", "train.global_batch_size=2 run.eval_every=2 data.workers=1"
    command("train", *LLAVA, *TABLE, *run_settings(llava, shards, run, f"{settings} train.steps=2"))
    with (run / "losses.csv").open("a") as file:
        file.write("3,9.0,9.0\n")  # as if the run had got further than its checkpoint
    command("train", *LLAVA, *TABLE, run, "train.steps=4")

    losses = {line["step"]: line["loss"] for line in read_metrics(run)}
    evaluated = {line["step"]: line["eval_loss"] for line in read_metrics(run, "eval_loss")}
    assert list(evaluated) == [0, 2, 4] and evaluated[4] < evaluated[0]
    expected = [[str(step), str(losses.get(step, "")), str(evaluated.get(step, ""))] for step in range(5)]
    assert list(csv.reader((run / "losses.csv").read_text().splitlines())) == [["step", "loss", "eval_loss"], *expected]

    before, after = read_tensors(llava), read_tensors(run / "hf")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert before.keys() == after.keys()
    assert unchanged == {name for name in before if re.search(r"encoder\.layers\.2\.|post_layernorm", name)}
    assert cross_entropies(run / "hf", shards, "val")[1].mean().item() == pytest.approx(evaluated[4], rel=1e-5)


#: A random model is sure of nothing, so only a high power tells the focal loss from the plain one.
FOCAL_STEP = f"train.task=focal focal.gamma=80 train.steps=1 train.global_batch_size={ROWS} data.workers=1"


def assert_focal_step(run, llava, shards):
    model, losses = cross_entropies(llava, shards, "train")
    loss = ((1 - (-losses).exp()) ** 80 * losses).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
    (step,) = read_metrics(run)
    assert loss < 0.8 * losses.mean()
    assert [step["loss"], step["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-5)


def test_the_focal_task_equals_plain_torch_and_its_checkpoint_needs_it(command, llava, shards, tmp_path):
    run = tmp_path / "run"
    settings = run_settings(llava, shards, run, FOCAL_STEP)
    assert "Use at least 1" in command("train", *LLAVA, *FOCAL, *settings, "focal.gamma=0.5")
    command("train", *LLAVA, *FOCAL, "--nproc", 2, *settings)
    assert_focal_step(run, llava, shards)
    assert locate(str(run), weights=False).task == "focal"

    del registry.TASKS._entries["focal"]
    shown = command("train", run, "train.steps=2")
    assert "focal, which is not installed" in shown and "--plugin" in shown and "\n" not in shown


@pytest.mark.slow
def test_all_three_work_under_torchrun(llava, shards, tmp_path):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    settings = run_settings(llava, shards, run := tmp_path / "run", FOCAL_STEP)
    job = ("-m", "megatron_patch", "train", *LLAVA, *FOCAL, *TABLE, *settings)
    result = run_python(*launcher, f"--master-port={free_port()}", *job)
    assert result.returncode == 0, result.stderr
    registry.load_plugins([str(LLAVA[1])])
    assert_focal_step(run, llava, shards)
    assert f"\n1,{read_metrics(run)[0]['loss']}," in (run / "losses.csv").read_text()


@pytest.mark.slow
def test_a_loader_for_llava_needs_no_megatron(llava, shards):
    script = (
        "import sys, megatron_patch\n"
        f"megatron_patch.load_plugins([{str(LLAVA[1])!r}])\n"
        f"next(iter(megatron_patch.open_loader({str(shards)!r}, {str(llava)!r})))\n"
        "assert 'megatron.core' not in sys.modules"
    )
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
