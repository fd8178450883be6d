"""The example's recipe and blend, on a tiny model and small files in the public datasets' layouts."""

import json
import pickle
import shutil

import torch
from PIL import Image

from megatron_patch import api
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.search.searching.locating import load_locator
from tests.data.shards.sharding import picture, write_json
from tests.search.searching import SMALL, WEIGHTS
from tests.support import ROOT, read_metrics, read_tensors, run_settings

EXAMPLE = ROOT / "examples/visual_search"
POLYGON, RUNS = [[2, 1, 20, 1, 20, 15]], {"size": [20, 30], "counts": [40, 360, 200]}


def write_blend(folder):
    def coco(file, name, image=None, **fields):
        images = [{"id": 1, "file_name": "1.jpg", "width": 30, "height": 20, **(image or {})}]
        annotations = [{"id": 1, "image_id": 1, "category_id": 0, "bbox": [2, 1, 18, 14], **fields}]
        content = {"images": images, "annotations": annotations, "categories": [{"id": 0, "name": name}]}
        return write_json(folder / file, content)

    coco("instances.json", "dog", segmentation=[RUNS])
    (folder / "1.jpg").write_bytes(picture(30, 20, "JPEG"))
    references = [
        {"ref_id": number, "ann_id": 1, "image_id": 1, "split": split, "sentences": [{"sent": "left dog"}]}
        for number, split in enumerate(("train", "val"))
    ]
    (folder / "refs(unc).p").write_bytes(pickle.dumps(references))
    (folder / "chat.jsonl").write_text(json.dumps({"image": "1.jpg", "question": "Where?", "answer": "Near."}))
    phrases = coco("flickr.json", "object", {"caption": "Two dogs run"}, tokens_positive=[[0, 8]])
    files = {
        "objects365": coco("objects365.json", "cup"),
        "coco_stuff": coco("stuff.json", "grass", segmentation=RUNS),
        "paco": coco("paco.json", "mug:handle", {"neg_category_ids": []}, segmentation=POLYGON),
        **dict.fromkeys(("refclef", "refcoco", "refcoco_plus", "refcocog"), folder / "refs(unc).p"),
        **dict.fromkeys(("flickr", "mixed"), phrases),
        **dict.fromkeys(("where", "instruct"), folder / "chat.jsonl"),
    }
    for name, file in files.items():
        write_dataset([file], folder / "data" / name, workers=0, progress=False)
    return shutil.copy(EXAMPLE / "data/blend.yaml", folder / "data")


def test_the_recipe_trains_on_every_kind_of_data_and_leaves_owl_vit_as_it_was(noisy_models, owl, tmp_path):
    base, run, recipe = noisy_models("qwen2_5_vl"), tmp_path / "run", EXAMPLE / "qwen2_5_vl_7b.yaml"
    keys = f"{' '.join(SMALL)} locator.encoder={owl} train.steps=2 train.global_batch_size=40 optimizer.warmup_steps=0"
    api.train_command([str(recipe), *run_settings(base, write_blend(tmp_path), run, keys)], None)

    for line in read_metrics(run):
        assert line["skipped"] == 0 and all(line[f"loss_{term}"] > 0 for term in WEIGHTS)
    assert read_metrics(run, "eval_box_accuracy")[-1]["eval_samples"] == 1
    pretrained, trained = read_tensors(owl), read_tensors(run / "hf/locator")
    kept = {name for name, value in trained.items() if any(torch.equal(value, each) for each in pretrained.values())}
    assert kept == {name for name in trained if name.startswith(("locator.encoder.", "locator.box_head."))}
    found = load_locator(str(run / "hf"), torch.float32, torch.device("cpu")).locate(Image.new("RGB", (9, 7)), "cup")
    assert found.boxes.shape == (3 * 3, 4)
