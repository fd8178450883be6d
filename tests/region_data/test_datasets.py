"""The public region datasets, in their published layouts."""

import io
import json
import pickle
import tarfile
from fractions import Fraction

import pytest
from pycocotools.coco import COCO

from megatron_patch.data.datasets.opening import open_dataset, require_dataset
from megatron_patch.errors import UserError
from megatron_patch.region_data.masks import decode_mask
from tests.data.shards.sharding import picture, read_records, read_rejections, shard_files, write_json

BOX, CORNERS = [2.9, 1.9, 10.9, 5.9], (2, 1, 12, 6)
RUNS = {"size": [20, 30], "counts": [20, 40, 540]}


def add_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture(30, 20, "JPEG"))


def image(number, name=None, **fields):
    return {"id": number, "file_name": name, "width": 30, "height": 20, **fields}


def annotation(number, on, **fields):
    return {"id": number, "image_id": on, "bbox": BOX, **fields}


def categories(*names, **fields):
    return [{"id": number, "name": name, **fields} for number, name in enumerate(names)]


def phrases(out, split="train"):
    return {record.id: [region.phrases for region in record.payload.regions] for record in read_records(out, split)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_instances_equal_pycocotools(fixtures, tmp_path):
    path = fixtures / "data/coco/test_coco.json"
    coco = COCO(path)
    for entry in coco.dataset["images"][1:]:  # stand-ins for the photographs that the fixture lacks
        (tmp_path / entry["file_name"]).write_bytes(picture(entry["width"], entry["height"], "JPEG"))
    out, report = shard_files(tmp_path, path, media_roots=[tmp_path], split="train")
    assert (report.train, report.payloads["regions"]) == (4, len(coco.anns))
    assert "annotations.keypoints (4)" in report.summary()
    for record in read_records(out):
        assert (record.payload.task, record.payload.phrasing) == ("recognition", "instances")
        for region, expected in zip(record.payload.regions, coco.imgToAnns[int(record.id)], strict=True):
            x, y, width, height = map(int, expected["bbox"])
            assert (region.id, region.phrases) == (str(expected["id"]), ("person",))
            assert region.box == (x, y, x + width, y + height)
            assert (decode_mask(region.mask, record.images[0]) == coco.annToMask(expected)).all()


@pytest.mark.parametrize(
    ("name", "listed", "stored", "split"),
    [
        ("annotations/instances_val2017.json", "1.jpg", "val2017/1.jpg", "val"),
        ("objects365v2_train_fixann.json", "images/v1/patch0/1.jpg", "train/patch0/1.jpg", "train"),
        ("annotations/v3det_2023_v1_val.json", "images/a01/1.jpg", "images/a01/1.jpg", "val"),
        ("latest.json", "1.jpg", "images/1.jpg", "train"),
    ],
)
def test_instances_find_their_images_and_split(tmp_path, name, listed, stored, split):
    add_images(tmp_path, stored)
    names = [f"thing_{number}" for number in range(12)]
    annotations = [
        annotation(5, 1, category_id=0, iscrowd=1, segmentation=RUNS),
        annotation(6, 9, category_id=0),
        annotation(7, 3, category_id=99),
        annotation(8, 1, category_id=1, segmentation=[[1, 1, 2, 2]]),
    ]
    images = [image(number, listed) for number in (1, 2, 3)]
    path = write_json(tmp_path / name, {"annotations": annotations, "images": images, "categories": categories(*names)})
    out, report = shard_files(tmp_path, path, max_rejected=1)
    (record,) = read_records(out, split)
    crowd, single = record.payload.regions
    assert (crowd.box, crowd.crowd, decode_mask(crowd.mask, record.images[0]).sum()) == (CORNERS, True, 40)
    assert (single.phrases, single.crowd, single.mask) == (("thing_1",), False, None)
    assert len(set(record.payload.absent) & set(names[2:])) == len(record.payload.absent) == 8
    assert [(r["id"], r["cause"]) for r in read_rejections(out)] == [("3", "unknown category"), ("9", "missing media")]
    assert report.changes == {"images left out (no annotations)": 1, "polygons left out (under three corners)": 1}
    if split == "val":
        with pytest.raises(UserError, match="--split train"):
            require_dataset(out, "train")


def test_lvis_and_paco_name_their_parts_and_what_is_absent(tmp_path):
    add_images(tmp_path, "train2017/1.jpg")
    content = {
        "images": [image(1, coco_url="http://images.example/train2017/1.jpg", neg_category_ids=[2])],
        "annotations": [annotation(1, 1, category_id=0), annotation(2, 1, category_id=1)],
        "categories": categories("trash_can", "trash_can:inner_body", "tea_cup", "unchecked", synset="x.n.01"),
    }
    (record,) = read_records(shard_files(tmp_path, write_json(tmp_path / "paco/paco_lvis_v1_train.json", content))[0])
    assert [(region.category, region.part, region.phrases) for region in record.payload.regions] == [
        ("trash can", None, ("trash can",)),
        ("trash can", "inner body", ("trash can inner body", "the inner body of the trash can")),
    ]
    assert record.payload.absent == ("tea cup",)


def test_visual_genome_with_densecaps_splits(tmp_path):
    add_images(tmp_path, "VG_100K/1.jpg", "VG_100K_2/2.jpg", "images/3.jpg", "VG_100K/4.jpg")
    region = {"region_id": 70, "x": 2, "y": 1, "width": 10, "height": 5}
    rows = [{"regions": [region | {"image_id": n, "phrase": f"P{n} "}], "id": n} for n in (1, 2, 3, 4)]
    path = write_json(tmp_path / "region_descriptions.json", [*rows, {"regions": [], "id": 5}])
    assert list(phrases(shard_files(tmp_path, path)[0])) == ["1", "2", "3", "4"]
    folders = {1: "VG_100K", 2: "VG_100K_2", 3: "VG_100K", 4: "VG_100K"}
    images = [{"image_id": n, "url": f"https://vg.example/{folder}/{n}.jpg"} for n, folder in folders.items()]
    beside = write_json(tmp_path / "image_data.json", images)
    splits = write_json(tmp_path / "other/densecap_splits.json", {"train": [1, 5], "val": [2], "test": [3]})
    out, report = shard_files(tmp_path, beside, splits, path)
    assert [phrases(out, split) for split in ("train", "val", "test")] == [{f"{n}": [(f"P{n} ",)]} for n in (1, 2, 3)]
    assert [(region.id, region.box) for region in read_records(out)[0].payload.regions] == [("70", CORNERS)]
    assert report.changes == {"images left out (in no split)": 1, "images left out (no annotations)": 1}
    assert not report.remarks.unused_fields


def test_visual_genome_with_grits_splits(tmp_path):
    add_images(tmp_path, "VG_100K_2/1.jpg")
    content = {"images": [image(1, "1.jpg")], "annotations": [annotation(1, 1, category_id=1, caption="a cat")]}
    out, _ = shard_files(tmp_path, *(write_json(tmp_path / f"grit/{name}.json", content) for name in ("train", "test")))
    assert phrases(out) == phrases(out, "test") == {"1": [("a cat",)]}
    assert read_records(out)[0].payload.task == "caption"


def test_coco_captions_are_documents_unless_regions_are_asked_for(tmp_path):
    add_images(tmp_path, "val2017/1.jpg")
    captions = [{"id": number, "image_id": 1, "caption": f"C{number}"} for number in (4, 5)]
    path = write_json(tmp_path / "captions_val2017.json", {"images": [image(1, "1.jpg")], "annotations": captions})
    assert [record.kind for record in read_records(shard_files(tmp_path, path)[0], "val")] == ["document"] * 2
    (record,) = read_records(shard_files(tmp_path, path, as_kind="regions")[0], "val")
    assert [(r.id, r.box, r.phrases) for r in record.payload.regions] == [
        (f"{n}", (0, 0, 30, 20), (f"C{n}",)) for n in (4, 5)
    ]


def test_mdetr_gives_each_box_the_words_that_name_it(tmp_path):
    add_images(tmp_path, "flickr30k-images/1.jpg")
    spans = ([[4, 8], [0, 3]], [[0, 8]], [[15, 21], [26, 28]], [])
    content = {
        "images": [image(1, "1.jpg", width="30", height="20", caption="Two dogs chase a ball for it")],
        "annotations": [annotation(n, 1, category_id=1, tokens_positive=each) for n, each in enumerate(spans)],
    }
    out, report = shard_files(tmp_path, write_json(tmp_path / "final_flickr_separateGT_train.json", content))
    assert phrases(out) == {"1": [("Two dogs",), ("Two dogs",), ("a ball", "it")]}
    assert (read_records(out)[0].payload.phrasing, report.changes) == ("grounding", {"regions left out (no phrase)": 1})


@pytest.fixture
def refcoco(tmp_path):
    add_images(tmp_path, "images/mscoco/images/train2014/1.jpg", "images/saiapr_tc-12/00/images/2.jpg")
    annotations = [annotation(10 + n, 1 + n % 2, category_id=0, segmentation=[RUNS]) for n in range(6)]
    images = [image(1, "1.jpg"), image(2, "00/images/2.jpg")]
    content = {"images": images, "annotations": annotations, "categories": categories("dog")}
    return write_json(tmp_path / "refcoco/instances.json", content)


def test_refcoco_keeps_its_test_sets_apart(tmp_path, refcoco):
    references = [
        {"ref_id": n, "ann_id": 10 + n, "image_id": 1 + n % 2, "split": split}
        | {"sentences": [{"raw": "Left!", "sent": f"left {n}"}, {"sent": "that"}]}
        for n, split in enumerate(("train", "testA", "train", "testB", "testA", "val", "val"))
    ]
    path = refcoco.with_name("refs(unc).p")
    path.write_bytes(pickle.dumps(references, protocol=0))
    for inputs in ([path], [refcoco, path]):
        out, _ = shard_files(tmp_path, *inputs, max_rejected=0.2)
        assert phrases(out) == {"1": [("left 0", "that"), ("left 2", "that")]}
        (record,) = read_records(out, "val")
        assert (record.payload.phrasing, record.payload.regions[0].category, record.payload.regions[0].box) == (
            "expressions",
            "dog",
            CORNERS,
        )
        assert decode_mask(record.payload.regions[0].mask, record.images[0]).sum() == 40
        parts = open_dataset(out, "test").parts()
        ids = {
            name: [part.record(n)[1].payload.regions[0].id for n in range(len(part))] for name, part in parts.items()
        }
        assert ids == {"refcoco testA": ["1", "4"], "refcoco testB": ["3"]}
        assert [rejection["cause"] for rejection in read_rejections(out)] == ["missing entry"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([Fraction(1)]), "names fractions.Fraction"),
        (pickle.dumps([{"ref_id": 1}]), "entry 1"),
        (pickle.dumps([1, 2])[:-3], "not a whole pickle"),
    ],
    ids=["class", "fields", "cut"],
)
def test_a_pickle_is_plain_references_or_refused(tmp_path, refcoco, content, message):
    refcoco.with_name("refs(umd).p").write_bytes(content)
    with pytest.raises(UserError, match=message):
        shard_files(tmp_path, refcoco.with_name("refs(umd).p"))


def test_captioned_sa1b_is_filtered_and_joined_with_its_tars(tmp_path):
    # image, area of 600, confidence, CLIP score
    regions = [(1, 40, 0.012, 0.21), (1, 0.1, 1, 1), (1, 40, 0.011, 1), (2, 40, 1, 0.2), (3, 40, 1, 1)]
    files = {name: tmp_path / f"{name}.tsv" for name in ("scores", "captions", "boxes")}
    for number, (on, area, confidence, score) in enumerate(regions):
        values = {
            "boxes": {"id": number, "bbox": BOX, "segmentation": RUNS, "area": area, "image_size": [20, 30]},
            "captions": [{"caption": f"C{number}", "conf": confidence}],
            "scores": [{"clip_score": score}],
        }
        for name, path in files.items():
            with path.open("a") as file:
                file.write(f"{on}-{number}-{number}\t{json.dumps(values[name])}\n")
    with tarfile.open(tar := tmp_path / "sa_000000.tar", "w:gz") as archive:
        for name in ("./sa_2.jpg", "./sa_1.json", "./sa_1.jpg"):
            member = tarfile.TarInfo(name)
            member.size = len(data := picture(30, 20, "JPEG"))
            archive.addfile(member, io.BytesIO(data))
    out, report = shard_files(tmp_path, tar, *files.values())
    assert phrases(out) == {"1": [("C0",)]}
    assert sorted(report.changes.values()) == [1, 1, 1, 2]
    add_images(tmp_path, "sa_1.jpg", "sa_2.jpg", "sa_3.jpg")
    out, _ = shard_files(tmp_path, files["boxes"], files["captions"])
    assert phrases(out) == {"1": [("C0",)], "2": [("C3",)], "3": [("C4",)]}
    files["captions"].write_text(files["captions"].read_text().split("\n", 1)[1])
    with pytest.raises(UserError, match=r"not aligned: .*boxes.tsv, line 1 has 1-0-0"):
        shard_files(tmp_path, tar, *files.values())
