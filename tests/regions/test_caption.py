import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pycocotools import mask as coco_masks

from megatron_patch import UserError, load_captioner
from megatron_patch.cli.main import main
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.inference.metrics import score
from megatron_patch.regions.captioning.baseline import Baseline
from megatron_patch.regions.captioning.regions import Segmenter
from tests.regions import building
from tests.regions.reference import Reference
from tests.storage import full_disk

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools
BOXES = [[x, y, x + 12 + y, y + 9 + x / 2] for x in (0, 9, 20) for y in (1, 16)]
POINTS = [[4, 5], [40, 30], [25, 3]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Trained a little, since a random model says the same of every region, and never ends."""
    settings = "regions.mixer_layers=1 model.unfreeze=[language_model] train.steps=70 train.micro_batch_size=4"
    building.train(run := tmp_path_factory.mktemp("run"), f"{building.parts('llama')} {settings} run.save_every=0")
    return run / "hf"


@pytest.fixture(scope="module")
def captioner(model):
    return load_captioner(model, "cpu")


@pytest.fixture(scope="module")
def image():
    return building.rows().parent / "2.png"


def caption(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["caption", *map(str, arguments)])
    return stopped.value.code


def entries(folder):
    (path,) = folder.glob("infer-*.json")
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"prompt": "random_point_in_mask"}], ids=str)
def test_captions_do_not_depend_on_the_chunk_size(options, captioner, image):
    alone, *others = (captioner.caption(image, BOXES, POINTS, chunk=chunk, **options) for chunk in (1, 4, 10**18))
    assert len({len(region.text.split()) for region in alone}) > 1, "the texts of a chunk must end at different times"
    for regions in others:
        assert [(each.candidates, each.point) for each in regions] == [(each.candidates, each.point) for each in alone]
        np.testing.assert_allclose([r.iou_scores for r in regions], [r.iou_scores for r in alone], atol=1e-5)


def test_a_rotated_photograph_with_boxes_and_points(model, captioner, image, tmp_path, capsys):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.open(image).transpose(Image.Transpose.ROTATE_90).save(photo := tmp_path / "photo.png", exif=exif)
    prompts = ("--box", "0,1,13,10", "--box", "20,16,90,35", "--point", "40,30")
    assert caption(model, photo, *prompts, "--max-new-tokens", 19, "--out", tmp_path / "out") == 0

    boxes, found = [[0, 1, 13, 10], [20, 16, 50, 35]], entries(tmp_path / "out")
    reference, upright = Reference(model), Image.open(image)
    expected = [reference.greedy(upright, 19, input_boxes=[[box]]) for box in boxes]
    expected += [reference.greedy(upright, 19, input_points=[[[[40, 30]]]])]
    assert [entry["candidates"] for entry in found] == expected
    assert [entry["metadata"]["metadata_input_boxes"] for entry in found] == [*boxes, None]
    for entry, region in zip(found, captioner.caption(upright, boxes, [[40, 30]]), strict=True):
        assert np.array_equal(coco_masks.decode(entry["masks"]).transpose(2, 0, 1), region.masks)
        assert entry["logits"]["iou_scores"] == region.iou_scores
    printed = capsys.readouterr().out
    assert f"3. {expected[2][0]}\n" in printed and "Boxes clipped to the image: 1." in printed
    assert Image.open(tmp_path / "out/photo.png").width == 768


def test_a_dataset_is_captioned_with_its_tasks_and_scored(model, captioner, tmp_path):
    assert caption(model.parent, building.rows(), "--out", tmp_path / "out", "--no-masks", "--pictures", 1) == 0
    rows, found = list(map(json.loads, building.rows().read_text().splitlines())), entries(tmp_path / "out")
    texts = [
        region.text
        for row in rows
        for region in captioner.caption(
            building.rows().parent / row["image"], [each["box"] for each in row["regions"]], task=row["task"]
        )
    ]
    references = [[region["phrase"]] for row in rows for region in row["regions"]]
    assert [(entry["caption"], entry["references"]) for entry in found] == list(zip(texts, references, strict=True))
    assert [entry["_id"] for entry in found] == list(range(11)) and "masks" not in found[0]
    (summary,) = json.loads((tmp_path / "out/summary.json").read_text()).values()
    assert summary["scores"] == score(texts, references) and summary["scores"]["CIDEr-D"] > 0
    assert len(list(tmp_path.glob("out/*.png"))) == 1


def test_a_datasets_bad_boxes_are_clipped_or_dropped_and_counted(model, tmp_path, monkeypatch, capsys):
    """`shard` removes them, but another writer of shards may not."""
    (part,) = require_dataset(building.shards(), "train").parts().values()
    key, record = part.record(0)
    boxes = [(5, 5, 5, 30), (60, 5, 70, 30), (40, 20, 60, 30), (1, 2, 30, 31)]
    record = replace(
        record,
        payload=replace(record.payload, regions=tuple(replace(record.payload.regions[0], box=box) for box in boxes)),
    )
    monkeypatch.setattr(type(part), "record", lambda *_: (key, record))
    assert caption(model, building.shards(), "--split", "train", "--limit", 1, "--out", tmp_path) == 0
    found = [entry["metadata"]["metadata_input_boxes"] for entry in entries(tmp_path)]
    assert found == [[40, 20, 50, 30], [1, 2, 30, 31]]
    assert "2 regions of 1 images, 1 boxes clipped, 2 boxes dropped." in capsys.readouterr().out


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.png"), "\U00020000" * 62 + ".png"], ids=["latin-1", "long"])
def test_an_image_may_have_any_name(name, model, image, tmp_path):
    assert caption(model, shutil.copy(image, tmp_path / name), "--point", "1,2", "--out", tmp_path / "out") == 0
    assert entries(tmp_path / "out")[0]["metadata"]["metadata_image_id"] == name


def test_a_full_or_missing_gpu_is_named(model, image, tmp_path, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Segmenter, "segment", run_out)
    assert "Lower --chunk" in caption(model, image, "--point", "1,2", "--out", tmp_path / "out")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="sees no GPU"):
        load_captioner(model, "cuda")


def test_a_full_disk_is_named_and_leaves_nothing(model, image, tmp_path):
    with full_disk(5000):
        assert "out: File too large" in caption(model, image, "--point", "1,2", "--out", tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_points_stand_in_for_boxes(captioner, image):
    def regions(prompt, seed=0):
        return captioner.caption(image, BOXES, prompt=prompt, seed=seed, max_new_tokens=3)

    centres = [((left + right) / 2, (top + bottom) / 2) for left, top, right, bottom in BOXES]
    found, direct = regions("center_point_in_box"), captioner.caption(image, points=centres, max_new_tokens=3)
    assert [(r.point, r.text, r.iou_scores) for r in found] == [(r.point, r.text, r.iou_scores) for r in direct]
    points = [[region.point for region in regions("random_point_in_box", seed)] for seed in (0, 0, 1)]
    assert points[0] == points[1] != points[2]
    assert all(box[0] <= x <= box[2] and box[1] <= y <= box[3] for box, (x, y) in zip(BOXES, points[0], strict=True))
    for boxed, pointed in zip(regions("box"), regions("random_point_in_mask"), strict=True):
        assert boxed.mask[int(pointed.point[1]), int(pointed.point[0])]


def test_the_baseline_gives_a_text_for_each_of_sams_masks(captioner, image, noisy_models, tmp_path):
    chat = noisy_models("qwen2_vl")
    options = ("--baseline", chat, "--two-pass", "--max-new-tokens", 3, "--out", tmp_path / "out")
    assert caption(building.sam(), image, "--box", "0,1,13,10", "--box", "20,16,48,35", *options) == 0
    baseline = Baseline(str(chat), "cpu", two_pass=True)
    regions = captioner.caption(image, [[0, 1, 13, 10], [20, 16, 48, 35]])
    for entry, region in zip(entries(tmp_path / "out"), regions, strict=True):
        assert entry["candidates"] == baseline.describe(Image.open(image), region.masks, max_new_tokens=3)
        assert entry["caption"] == entry["candidates"][np.argmax(region.iou_scores)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{model} {image}", "Say what to caption"),
        ("{model} {image} --box 9,9,9,20", "is empty"),
        ("{model} {image} --box 60,1,70,9", "outside the image of 50x37"),
        ("{model} {image} --box 1,2,3", "is not a box"),
        ("{model} {image} --point 1,nan", "is not a point"),
        ("{model} {image} --point 1,38", "outside the image"),
        ("{model} {image} --point 1,2 --max-new-tokens 99", "room for 59 new tokens"),
        ("{model} {image} --point 1,2 --two-pass", "Add --baseline"),
        ("{sam} {image} --point 1,2 --baseline missing", "The model folder missing does not exist"),
        ("{model} missing.png --point 1,2", "Cannot read missing.png"),
        ("{model} {shards}", "add --split train"),
        ("{pooling} {image} --point 1,2", "cannot caption a point"),
        ("{sam} {image} --point 1,2", "Add --baseline"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(arguments, message, model, image, tmp_path):
    others = {"shards": building.shards(), "pooling": building.captioner("gpt2", "roi_pool"), "sam": building.sam()}
    assert message in caption(*arguments.format(model=model, image=image, **others).split(), "--out", tmp_path / "out")
    assert not any(tmp_path.iterdir())
