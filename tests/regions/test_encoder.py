import json
import random
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import ExifTags, Image

from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.data.skips import Skip
from megatron_patch.regions.encoder import RegionEncoder
from megatron_patch.regions.keys import RegionsConfig
from tests.regions import building

SIDE = 128
OBJECTS = {"red": (10, 20, 50, 50), "green": (70, 5, 115, 40), "blue": (60, 55, 90, 80)}  #: in channel order
#: From an upright picture to what a camera stores with this EXIF orientation.
STORED = {1: None, 2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}


def encoder(training=True, **keys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(building.language())
    return RegionEncoder(tokenizer, SIDE, RegionsConfig(**keys), training=training)


def sharded(folder, regions, orientation=1):
    image = Image.new("RGB", (120, 80))
    for channel, box in enumerate(OBJECTS.values()):
        image.paste(tuple(255 * (channel == each) for each in range(3)), box)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image = image.transpose(Image.Transpose[STORED[orientation]]) if STORED[orientation] else image
    image.save(folder / "a.jpg", exif=exif, quality=100, subsampling=0)
    (folder / "rows.jsonl").write_text(json.dumps({"image": "a.jpg", "regions": regions}))
    report = write_dataset([folder / "rows.jsonl"], folder / "shards", workers=0, progress=False)
    dataset = require_dataset(folder / "shards", "train")
    return dataset.record(0)[1], dataset.members(0), report


@pytest.mark.parametrize("orientation", STORED)
def test_a_box_stays_on_its_object_through_jitter_flips_and_exif_rotation(orientation, tmp_path):
    record, members, _ = sharded(tmp_path, [{"box": box, "phrase": name} for name, box in OBJECTS.items()], orientation)
    plain, jittering, samples = encoder(), encoder(jitter=True, min_scale=0.3, max_scale=3.0), []
    for seed in range(24):
        own = jittering if seed else plain
        samples += own.tokenize("a", record, random.Random(seed))
        (image,) = own.collate([[own.add_pixels(samples[-1], members)]]).images
        shown = {region.phrase: region.box for region in samples[-1].regions}
        for name, channel in zip(OBJECTS, image, strict=True):
            rows, columns = (channel > 127).nonzero(as_tuple=True)
            if len(rows):
                extent = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert shown[name] == pytest.approx(extent.tolist(), abs=1)
            elif box := shown.get(name):
                assert min(box[2] - box[0], box[3] - box[1]) < 1
        assert samples[-1].counts.get("boxes_dropped", 0) == len(OBJECTS) - len(shown)
    assert {sample.view.flipped for sample in samples} == {False, True}
    assert all(any(key in sample.counts for sample in samples) for key in ("boxes_clipped", "boxes_dropped"))


def test_empty_and_outside_boxes_are_rejected_or_clipped_and_counted(tmp_path):
    boxes = [[5, 5, 5, 30], [200, 5, 230, 30], [100, 60, 130, 90], [1, 2, 30, 40]]
    record, _, report = sharded(tmp_path, [{"box": box, "phrase": "dog"} for box in boxes])
    assert [region.box for region in record.payload.regions] == [(100, 60, 120, 80), (1, 2, 30, 40)]
    assert report.changes == {
        "regions left out (empty box)": 1,
        "regions left out (box outside its image)": 1,
        "boxes clipped to their image": 1,
    }

    # Shards that another tool wrote may still hold them.
    record = replace(
        record,
        payload=replace(
            record.payload, regions=tuple(replace(record.payload.regions[0], box=tuple(box)) for box in boxes)
        ),
    )
    (sample,) = encoder(training=False).tokenize("a", record, random.Random(0))
    assert sample.counts == {"regions": 2, "boxes_clipped": 1, "boxes_dropped": 2}
    assert sample.regions[0].box[2:] == sample.view.size[::-1]
    with pytest.raises(Skip, match="none of its boxes"):
        encoder().tokenize(
            "a", replace(record, payload=replace(record.payload, regions=record.payload.regions[:2])), random.Random(0)
        )


def test_training_samples_regions_and_phrases_and_evaluation_takes_all_in_order(tmp_path):
    regions = [{"box": box, "phrases": [name, f"{name} <|endoftext|>"]} for name, box in OBJECTS.items()]
    record = sharded(tmp_path, regions)[0]
    sampling = encoder(per_image=2, task="recognition")
    samples = [sampling.tokenize("a", record, random.Random(seed))[0] for seed in range(30)]
    assert {(len(sample.regions), sample.task) for sample in samples} == {(2, "recognition")}
    shown = {region.phrase: region.ids for sample in samples for region in sample.regions}
    assert shown.keys() == {phrase for region in regions for phrase in region["phrases"]}
    assert all(ids.index(sampling.tokenizer.eos_token_id) == len(ids) - 1 for ids in shown.values())

    (sample,) = encoder(False, per_image=2, jitter=True, max_tokens=4).tokenize("a", record, random.Random(0))
    assert [region.phrase for region in sample.regions] == list(OBJECTS)
    assert sample.view.resized == (85, SIDE) and sample.task == "caption"
    assert sample.counts == {"regions": 3, "captions_cut": 1}  # the tokenizer spells out green
    end = sampling.tokenizer.eos_token_id
    assert [(region.cut, end in region.ids) for region in sample.regions] == [(0, 1), (1, 0), (0, 1)]
    assert len(sample.regions[1].ids) == 4


def test_a_caption_is_whole_by_default_and_a_huge_one_is_cut_like_any_other(tmp_path):
    phrases = ["green " * 10, "green " * 20_000]
    record = sharded(tmp_path, [{"box": OBJECTS["red"], "phrases": [phrase]} for phrase in phrases])[0]
    whole, cutting = encoder(False), encoder(False, max_tokens=18)
    wanted = [
        whole.tokenizer(phrase)["input_ids"] for phrase in (region.phrases[0] for region in record.payload.regions)
    ]
    assert len(wanted[0]) > 18
    for each, end in ((whole, [whole.tokenizer.eos_token_id]), (cutting, [])):
        (sample,) = each.tokenize("a", record, random.Random(0))
        assert [list(region.ids) for region in sample.regions] == [
            ids[: each.config.max_tokens] + end for ids in wanted
        ]
