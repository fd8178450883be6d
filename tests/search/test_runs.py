"""A run from a plain chat model with the default keys: its validation, its resume and its export."""

import functools
import json
import shutil
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.inference.metrics import iou
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.conversion import huggingface_tensors
from megatron_patch.models.start import open_start
from megatron_patch.region_data.masks import decode_mask
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.locator.module import resize_heat
from megatron_patch.search.searching.locating import load_locator
from megatron_patch.tasks.base import make_task
from megatron_patch.training.engine import Engine
from megatron_patch.training.optimizer import Optimizer
from tests.search.searching import SMALL, assert_near, encode
from tests.support import (
    assert_same_tensors,
    edit_json,
    read_metrics,
    read_tensors,
    rewrite_tensors,
    run_settings,
    train,
)

CPU = torch.device("cpu")
STEPS = "train.steps=4 train.global_batch_size=2 run.save_every=2 run.export=last"
RUN = f"{' '.join(SMALL)} {STEPS} lora.alpha=24 data.packing_buffer=2 optimizer.lr=1e-2 optimizer.rates.locator=1e-5"


@pytest.fixture(scope="module")
def base(noisy_models):
    return noisy_models("qwen2_5_vl")


@pytest.fixture(scope="module")
def run(base, search_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(base, search_shards, folder, RUN)
    return folder


def test_a_run_takes_its_own_config_back(run):
    stored = parse_config([str(run / "config.yaml")])
    assert LocatorConfig.of(stored) == LocatorConfig.of(parse_config(SMALL)) != LocatorConfig()


def test_a_resumed_run_ends_with_the_same_bits(run, base, search_shards, tmp_path):
    again = shutil.copytree(run, tmp_path / "run")
    for later in ("hf", "adapter", "checkpoints/step_0000004"):
        shutil.rmtree(again / later)
    losses = [line["loss"] for line in train(base, search_shards, again, RUN)]
    assert losses == [line["loss"] for line in read_metrics(run)] and len(losses) == 4
    for part in ("hf", "hf/locator"):
        assert_same_tensors(read_tensors(again / part), read_tensors(run / part))


def unmerged_predictions(settings):
    """On a rank: what the training model makes of the referring expression."""
    config, everyone = parse_config(settings), long_timeout_group()
    task = make_task(open_start(config), config)
    assert task.source.adapter
    engine = Engine(task, init_groups(plan_layout(config, task.source.architecture, "cpu", 1), everyone))
    Optimizer(engine, config.optimizer).load_weights(task.source.weights)
    encoder = task.encoder(training=False)
    batch = encoder.collate(encode(encoder, require_dataset(config.data.path, "train"), [1]))
    with mock.patch("megatron_patch.search.task.measure", return_value={}) as measure, engine.evaluating():
        engine.forward([task.micro_batch(batch)])
    (prediction,), _ = measure.call_args.args
    return [each.numpy() for each in (prediction.logits, prediction.boxes, prediction.heat)]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (None, ""),
        ("internvl_chat", "data.max_tiles=2"),
        ("idefics3", "data.max_tiles=4"),
        pytest.param("internvl", "data.max_tiles=4", marks=pytest.mark.slow),
        pytest.param("qwen3_vl", "", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "", marks=pytest.mark.slow),
        pytest.param("qwen2_vl", "locator.encoder={owl}", marks=pytest.mark.slow),
    ],
)
def test_boxes_and_heat_maps_agree_before_and_after_merging(
    family, keys, run, noisy_models, owl, search_shards, tmp_path
):
    if family:
        run = tmp_path / "run"
        train(
            noisy_models(family), search_shards, run, f"{RUN} train.steps=2 data.seq_length=256 {keys.format(owl=owl)}"
        )
    checkpoint = run / "checkpoints/step_0000002"
    settings = run_settings(checkpoint, search_shards, tmp_path / "unused", "data.seq_length=256")
    outputs = run_ranks(Launch("cpu", 1, False), functools.partial(unmerged_predictions, settings))
    logits, boxes, heat = map(torch.from_numpy, outputs)
    api.convert(str(checkpoint), tmp_path / "export")
    confidences, order = logits.sigmoid().sort(descending=True)
    centres, sizes = boxes[order].split(2, dim=1)
    first, last = ((centres + side * sizes / 2).clamp(0, 1) * torch.tensor([84, 112]) for side in (-1, 1))
    for model in (tmp_path / "export", checkpoint):
        locator, maps = load_locator(str(model), torch.float32, CPU), []
        locator.locator.heat.register_forward_hook(lambda _, __, logits, maps=maps: maps.append(logits[0]))
        found = locator.locate(Image.open(search_shards.parent / "b.png"), "The left one")
        assert_near(found.confidences, confidences)
        assert_near(found.boxes, torch.cat([first, last - first], dim=1))
        assert_near(maps[0], heat)  # before the clamp, which may leave only zeros
        assert_near(found.heat, resize_heat(maps[0], (112, 84)).clamp(min=0))


def test_the_export_is_a_plain_chat_model_with_the_logits_of_its_adapter(run, base):
    export = run / "hf"
    ours, theirs = read_tensors(export), read_tensors(base)
    assert ours.keys() == theirs.keys()
    changed = {name.split(".")[-2] for name, value in theirs.items() if not torch.equal(ours[name], value)}
    assert changed == {"q_proj", "v_proj", "embed_tokens", "lm_head"}  # Megatron holds the keys in the same matrix
    assert not any("lora" in name.lower() for name in read_tensors(export / "locator"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    token_id = read_json(export / "locator.json")["token_id"]
    assert token_id == len(transformers.AutoTokenizer.from_pretrained(base))
    ids = tokenizer("Sure, [LOC].", return_tensors="pt").input_ids
    assert ids[0, -2] == token_id
    load = transformers.AutoModelForImageTextToText.from_pretrained
    merged, report = load(export, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        before = load(base)(ids).logits
        unmerged = peft.PeftModel.from_pretrained(load(base), run / "adapter").eval()(ids).logits
        assert_near(merged(ids).logits, unmerged)
    assert (unmerged - before)[:, :-2, :token_id].abs().max() > 0.01


def test_without_an_adapter_a_checkpoint_simply_exports_in_the_chosen_precision(locators, tmp_path):
    model = locators("owl")
    api.convert(str(model), tmp_path / "megatron")
    api.convert(str(tmp_path / "megatron"), tmp_path / "export", "bfloat16")
    for part in (".", "locator"):
        expected = {name: value.bfloat16() for name, value in read_tensors(model / part).items()}
        assert_same_tensors(read_tensors(tmp_path / "export" / part), expected)
    found = load_locator(str(tmp_path / "export"), torch.bfloat16, CPU).locate(Image.new("RGB", (60, 40)), "cup")
    assert found.heat.dtype == found.boxes.dtype == np.float32 and np.isfinite(found.confidences).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: rewrite_tensors(at / "locator", lambda t: dict(sorted(t.items())[1:])), "lacks.*box_head"),
        (lambda at: rewrite_tensors(at / "locator", lambda t: t | {"locator.x": torch.ones(1)}), "no place.*locator.x"),
        (lambda at: shutil.rmtree(at / "locator"), "locator"),
        (lambda at: (at / "locator.json").unlink(), "locator.json"),
        (lambda at: edit_json(at / "locator.json", token_id=3), r"gives \[LOC\] the id 3"),
        (lambda at: edit_json(at / "locator.json", format=2), "format 2"),
        (lambda at: edit_json(at / "locator.json", heat_width="wide"), "damaged"),
        (lambda at: edit_json(at / "locator.json", query_size=-1), "damaged .query_size"),
        (lambda at: edit_json(at / "locator.json", heat_width=20), "multiple of 8"),
        (lambda at: edit_json(at / "locator.json", depth=2), "damaged .depth"),
    ],
)
def test_a_damaged_export_is_refused(damage, message, run, tmp_path):
    damage(shutil.copytree(run / "hf", tmp_path / "hf"))
    with pytest.raises(UserError, match=message):
        load_locator(str(tmp_path / "hf"), torch.float32, CPU)


def test_validation_reports_what_the_export_finds(run, search_shards):
    model, dataset = load_locator(str(run / "hf"), torch.float32, CPU), require_dataset(search_shards, "val")
    hits, overlaps = [], []
    for index, file in enumerate("abc"):
        record = dataset.record(index)[1]
        for name in {region.phrases[0] for region in record.payload.regions}:
            regions = [region for region in record.payload.regions if name in region.phrases]
            found = model.locate(Image.open(search_shards.parent / f"{file}.png"), name)
            x, y, width, height = found.boxes[0]
            hits.append(any(iou((x, y, x + width, y + height), region.box) > 0.5 for region in regions))
            if regions[0].mask:
                mask = np.any([decode_mask(region.mask, record.images[0]) for region in regions], axis=0)
                overlaps.append(((mask & (found.heat > 0)).sum(), (mask | (found.heat > 0)).sum()))
    line, (both, either) = read_metrics(run, "eval_loss")[-1], np.transpose(overlaps)
    assert line["eval_samples"] == len(hits) == 4
    assert line["eval_box_accuracy"] == sum(hits) / 4 > 0
    assert line["eval_mask_iou"] == pytest.approx((both / either).mean(), abs=1e-3) and both.sum() > 0
    assert line["eval_mask_total_iou"] == pytest.approx(both.sum() / either.sum(), abs=1e-3)


def test_the_checkpoint_with_the_best_box_accuracy_is_exported(run, base, search_shards, tmp_path):
    again, keys = tmp_path / "run", RUN.replace("run.export=last", "")
    train(base, search_shards, again, keys)
    for export in ("hf", "adapter"):
        shutil.rmtree(again / export)
    stamp = json.loads((again / "run.json").read_text())  # as before the export: a finished run's choice stands
    unfinished = {key: value for key, value in stamp.items() if key not in ("finished_step", "exported_step")}
    (again / "run.json").write_text(json.dumps(unfinished))
    lines = read_metrics(again, "step")
    for line in lines:
        if "eval_loss" in line and line["step"]:  # the earlier one finds more, though its loss is higher
            line |= dict.fromkeys(("eval_box_accuracy", "eval_loss"), 1 / line["step"])
    (again / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    train(base, search_shards, again, keys)
    api.convert(str(run / "checkpoints/step_0000002"), tmp_path / "second")
    assert_same_tensors(read_tensors(again / "hf/locator"), read_tensors(tmp_path / "second/locator"))


@pytest.mark.parametrize(
    ("start", "keys", "message"),
    [
        ("qwen", "parallel.context=2", "no context parallelism"),
        ("qwen", "locator.heat_width=32", "built with 16"),
        (None, "locator.heat_width=20", "multiple of 8"),
        (None, "locator.encoder={base}", "must be an OWL-ViT"),
        (None, "locator.zooms=[]", "is empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused(start, keys, message, locators, base, search_shards, tmp_path):
    model = locators(start) if start else base
    with pytest.raises(UserError, match=message):
        train(model, search_shards, tmp_path, f"train.task=search {keys.format(base=base)}")


def test_a_grid_that_would_include_padding_is_refused(noisy_models, search_shards, tmp_path):
    untiled = shutil.copytree(noisy_models("internvl_chat"), tmp_path / "model")
    edit_json(untiled / "config.json", dynamic_image_size=False)
    with pytest.raises(UserError, match="pad_to_square=false"):
        train(untiled, search_shards, tmp_path / "run", "train.task=search data.pad_to_square=true")


@pytest.mark.parametrize(
    "damage", [{"hidden_size": "x"}, {"patch_size": 0}, {"num_attention_heads": 3}, {"hidden_act": "none"}]
)
def test_damaged_owl_vit_sizes_are_refused(damage, owl, base, locators, tmp_path):
    (key,) = damage
    config = shutil.copytree(owl, tmp_path / "owl") / "config.json"
    edit_json(config, vision_config=read_json(config)["vision_config"] | damage)
    with pytest.raises(UserError, match=f"config.json is damaged.*{key}"):
        open_start(parse_config([f"model.path={base}", *SMALL, f"locator.encoder={config.parent}"]))
    stored = shutil.copytree(locators("owl"), tmp_path / "hf") / "locator.json"
    assert str(owl.parent) not in stored.read_text()
    edit_json(stored, encoder_config=read_json(stored)["encoder_config"] | damage)
    with pytest.raises(UserError, match=f"locator.json is damaged.*{key}"):
        load_locator(str(stored.parent), torch.float32, CPU)


def test_a_pickled_owl_vit_gives_the_same_locator(owl, base, tmp_path):
    pickled = shutil.copytree(owl, tmp_path / "owl", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(read_tensors(owl), pickled / "pytorch_model.bin")
    keys = [f"model.path={base}", *SMALL]
    starts = [open_start(parse_config([*keys, f"locator.encoder={folder}"])) for folder in (owl, pickled)]
    assert_same_tensors(*(dict(huggingface_tensors(start)) for start in starts))


def test_an_adapter_with_its_own_base_merges_to_the_export(run, tmp_path):
    with mock.patch("megatron_patch.models.tuning.peft_export.lasting_base", return_value=None):
        api.convert(str(run), tmp_path / "adapter", adapter=True)
    api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    for part in ("", "locator"):
        assert_same_tensors(read_tensors(tmp_path / "merged" / part), read_tensors(run / "hf" / part))
