import json
import multiprocessing
import os
import signal

import pytest
import torch
import transformers
from PIL import Image

from megatron_patch import UserError, api, load_captioner
from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.config.parse import parse_config
from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.start import open_start
from megatron_patch.regions.task import RegionTask
from megatron_patch.training.engine import Engine
from tests.regions import building
from tests.regions.reference import Reference
from tests.support import assert_same_tensors, read_tensors

BOXES, POINTS = [[3, 4, 30, 35], [20, 2, 49, 20]], [[10, 30], [41, 7]]


def picture():
    return Image.open(building.rows().parent / "0.png")


def assert_sams_own_masks(model):
    sam = transformers.SamModel.from_pretrained(building.sam())
    processor = transformers.SamProcessor(transformers.SamImageProcessor.from_pretrained(building.sam()))
    found = load_captioner(model, "cpu").caption(picture(), BOXES, POINTS, max_new_tokens=1)
    prompts = [{"input_boxes": [BOXES]}, {"input_points": [[[point] for point in POINTS]]}]
    for regions, prompt in zip((found[:2], found[2:]), prompts, strict=True):
        inputs = processor(picture(), **prompt, return_tensors="pt")
        output = sam(inputs["pixel_values"], **{name: inputs[name].float() for name in prompt})
        (masks,) = processor.post_process_masks(
            output.pred_masks, inputs["original_sizes"], inputs["reshaped_input_sizes"]
        )
        assert 0 < masks.float().mean() < 1
        assert [region.masks.tolist() for region in regions] == masks.tolist()
        scores = torch.tensor([region.iou_scores for region in regions])
        torch.testing.assert_close(scores, output.iou_scores[0], atol=1e-6, rtol=0)


@pytest.mark.parametrize("variant", building.VARIANTS)
def test_each_variant_trains_a_step_and_reloads_from_its_export(variant, tmp_path):
    parts, start, export = building.parts("gpt2", variant), tmp_path / "start", tmp_path / "run/hf"
    smoothing = 0.0 if variant in ("sca", "direct_decoding") else 0.1
    write_huggingface(open_start(parse_config(parts.split())), start)
    (step,) = building.train(tmp_path / "run", f"{parts} train.steps=1 regions.label_smoothing={smoothing}")

    before, after = read_tensors(start), read_tensors(export)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    loss, gradients = Reference(start).gradients(building.rows(), smoothing)
    assert step["loss"] == pytest.approx(loss, rel=1e-5)
    norm = torch.cat([gradients[name].flatten() for name in changed]).norm().item()
    assert step["grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert not any(name in read_tensors(building.sam()) or name.startswith("language_model.") for name in changed)

    # An untrained model says much the same of every region, so the prefixes are compared, and not the texts.
    reference, captioner, given = Reference(export), load_captioner(export, "cpu"), []
    captioner.language_model.register_forward_pre_hook(lambda *call: given.append(call[2]), with_kwargs=True)
    points = [] if "roi_pool" in variant else POINTS
    found = captioner.caption(picture(), BOXES, points, max_new_tokens=1, task="recognition")
    prompts = [{"input_boxes": [[box]]} for box in BOXES] + [{"input_points": [[[point]]]} for point in points]
    expected = [reference.prefixes(picture(), "recognition", **prompt) for prompt in prompts]
    assert [len(region.candidates) for region in found] == list(map(len, expected))
    prefixes = torch.cat([call["inputs_embeds"] for call in given])
    torch.testing.assert_close(prefixes, torch.stack([prefix for region in expected for prefix in region]))
    if variant in ("multitask_v2", "other_encoder"):
        assert_sams_own_masks(start)
        assert_sams_own_masks(export)


def test_a_killed_run_resumes_exactly(tmp_path, monkeypatch):
    settings = (
        f"{building.parts()} train.steps=4 train.global_batch_size=2 data.shuffle=true regions.jitter=true "
        "regions.per_image=2 run.save_every=2 run.background_save=false"
    )
    unbroken = building.train(tmp_path / "unbroken", settings)
    steps, take_step = iter(range(1, 5)), Engine.forward_backward

    def die_in_the_last_step(*arguments):
        if next(steps) == 4:
            os.killpg(0, signal.SIGKILL)
        return take_step(*arguments)

    def doomed():
        os.setsid()
        monkeypatch.setattr(Engine, "forward_backward", die_in_the_last_step)
        building.train(tmp_path / "run", settings)

    (process := multiprocessing.get_context("fork").Process(target=doomed)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(saved_checkpoints(tmp_path / "run")) == [2]
    resumed = building.train(tmp_path / "run", settings)
    for key in ("step", "loss", "grad_norm", "regions"):
        assert [line[key] for line in resumed] == [line[key] for line in unbroken]
    assert_same_tensors(read_tensors(tmp_path / "run/hf"), read_tensors(tmp_path / "unbroken/hf"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [("parallel.tensor=2 parallel.sequence=true parallel.overlap=true", 4), ("parallel.pipeline=2", 4)],
)
def test_several_steps_in_a_layout_equal_one_process(layout, ranks, tmp_path):
    """Overlapped gathering could hand SAM stale weights, which no single step shows."""
    settings = f"{building.parts()} train.steps=4 model.unfreeze=[tower,sam,language_model] optimizer.eps=1e-4"
    alone, spread = (
        building.train(tmp_path / "a", settings),
        building.train(tmp_path / "b", f"{settings} {layout}", ranks),
    )
    assert [line["loss"] for line in spread] == pytest.approx([line["loss"] for line in alone], rel=1e-5)
    torch.testing.assert_close(read_tensors(tmp_path / "b/hf"), read_tensors(tmp_path / "a/hf"), atol=1e-4, rtol=0)


def test_tuning_from_a_checkpoint_with_rates_of_its_own_a_cache_and_evaluation(tmp_path):
    api.convert(str(building.captioner()), tmp_path / "megatron")
    rows = [json.loads(line) for line in building.rows().read_text().splitlines()]
    rows = [row | {"image": str(building.rows().parent / row["image"])} for row in rows]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row | {"split": "val"}) for row in rows))
    data.write_text("\n".join([data.read_text(), *map(json.dumps, rows)]))
    settings = "model.unfreeze=[language_model] optimizer.rates.language_model=1e-4 regions.cached_images=3"
    settings += f" model.path={tmp_path / 'megatron'} data.path={data} train.steps=2 optimizer.schedule=constant"
    building.train(run := tmp_path / "run", settings)

    before, after = read_tensors(building.captioner()), read_tensors(run / "hf")
    # Adam moves a weight by at most about its rate in each step.
    for name, rate in (("language_model.transformer.ln_f.bias", 1e-4), ("language_project.bias", 1e-2)):
        assert (after[name] - before[name]).abs().max() == pytest.approx(2 * rate, rel=0.05)
    evaluation = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert evaluation["eval_loss"] == pytest.approx(Reference(run / "hf").gradients(building.rows())[0], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parallel.context=2", "Set parallel.context=1"),
        ("data.max_pixels=100", "data.max_pixels does not apply"),
        ("regions.mixer_layers=3", "the model was built with 2"),
        ("regions.encoder=other", "cannot change the encoder"),
        ("regions.max_tokens=60", "exceed the model's context of 64"),
        ("regions.cached_images=1 model.unfreeze=[tower]", "cannot be cached"),
        ("regions.cached_images=1 regions.jitter=true", "none can be cached"),
        ("regions.max_scale=1.5", "Set regions.jitter=true"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        config = parse_config(f"model.path={building.captioner()} {settings}".split())
        RegionTask(open_start(config), config)
