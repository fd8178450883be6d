import os
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.energon import WorkerConfig, load_dataset

from megatron_patch.data.datasets.base import WeightedBlend
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.errors import UserError
from tests.data.datasets.building import keys_in_order, metadataset, read_with_energon, texts
from tests.data.samples import ListDataset


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("blends")
    for name, count in (("s", 4), ("m", 20), ("l", 100)):
        texts(root / name, count)
    return root


def blend(root, key="blend", **amounts):
    measure = "weight" if key == "blend" else "repetitions"
    entries = [{"path": name, measure: amount} for name, amount in amounts.items()]
    return open_dataset(metadataset(root / "blend.yaml", train={key: entries}), "train")


@pytest.mark.parametrize("start", [0, 64 * 10**13])
def test_weights_hold_with_a_set_of_four_samples(root, start):
    counts = Counter(keys_in_order(blend(root, s=1, l=1), 640, seed=3, start=start))
    assert [counts[f"s00{n}"] for n in range(4)] == [80] * 4
    assert {count for key, count in counts.items() if key[0] == "l"} == {3, 4}


def test_no_cursor_is_left_with_one_dataset(root):
    every_other = keys_in_order(blend(root, s=1, l=1), 640, seed=3)[::2]
    assert 130 < sum(key[0] == "s" for key in every_other) < 190


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=8), st.integers(1, 400))
def test_any_weights_hold_from_the_start_and_no_sample_is_passed_over(weights, count):
    parts = {str(number): ListDataset(range(400)) for number in range(len(weights))}
    dataset = WeightedBlend("blend", parts, weights)
    drawn = [divmod(dataset.index_at(position, None), 400) for position in range(count)]
    for part, weight in enumerate(weights):
        own = [index for number, index in drawn if number == part]
        assert own == list(range(len(own)))
        assert abs(len(own) - count * Fraction(weight, sum(weights))) <= 1.5


def test_repetitions_are_exact_and_a_fraction_goes_on(root):
    dataset = blend(root, "blend_epochized", s=3, m=0.5, l=0)
    assert len(dataset) == 22
    first, second = (keys_in_order(dataset, seed=1, start=start) for start in (0, 22))
    assert [first.count(f"s00{n}") for n in range(4)] == [3] * 4
    assert sorted(key for key in first + second if key[0] == "m") == [f"m{n:03d}" for n in range(20)]
    assert first != keys_in_order(dataset, seed=2)


def test_nested_weights_subsets_and_splits_equal_energons(root):
    inner = [
        {"path": "../m", "weight": 3, "subset": {"range": [5, "end"]}},
        {"path": "../l", "subset": {"range": ["29%", "83%"]}},
    ]
    (root / "sub").mkdir()
    metadataset(root / "sub/inner.yaml", train={"blend": inner})
    outer = [
        {"path": "sub/inner.yaml", "weight": 0.5, "subset": {"range": ["25%", "100%"]}},
        {"path": "s", "weight": 2, "split_part": "val"},
    ]
    path = metadataset(root / "outer.yaml", train={"blend": outer})
    dataset = open_dataset(path, "train")
    config = WorkerConfig(rank=0, world_size=1, num_workers=0)
    theirs = load_dataset(path).get_datasets(training=True, split_part="train", worker_config=config).datasets
    assert list(dataset.shares().values()) == pytest.approx([each.weight for each in theirs])
    ours = [key for part in dataset.parts().values() for key in keys_in_order(part)]
    assert ours == [sample.__key__ for sample in read_with_energon(path)]


def test_validation_is_by_dataset_with_each_sample_once(root):
    entries = [{"path": "s", "weight": 9}, {"path": "m"}, {"path": "m", "split_part": "train"}]
    path = metadataset(root / "val.yaml", train={"path": "l"}, val={"blend": entries})
    parts = open_dataset(path, "val").parts()
    assert {name: len(part) for name, part in parts.items()} == {"s": 2, "m": 2, "m (2)": 20}
    assert open_dataset(path, "test") is None


def test_fingerprints_tell_blends_apart(root):
    blends = [blend(root, s=1, m=2), blend(root, s=1, m=3), blend(root, s=1, l=2), blend(root, m=2, s=1)]
    blends += [blend(root, "blend_epochized", s=1, m=1), blend(root, "blend_epochized", s=2, m=2)]
    for bounds in ([0, 2], [2, 4]):
        blends.append(
            open_dataset(metadataset(root / "x.yaml", train={"path": "s", "subset": {"range": bounds}}), "train")
        )
    assert len({each.fingerprint() for each in blends}) == len(blends)
    assert blend(root, s="1e-1", m=0.2).fingerprint() == blends[0].fingerprint()


def test_a_large_blend_keeps_few_files_open(root):
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    dataset = open_dataset(
        metadataset(root / "many.yaml", train={"blend": [{"path": "s"} for _ in range(40)]}), "train"
    )
    keys_in_order(dataset, seed=0)
    assert len(os.listdir("/dev/fd")) - before < 60  # noqa: PTH208


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("blend: [{path: s, weight: -1}]", "entry 1: weight is '-1'"),
        ("blend: [{path: s, weight: 0}]", "every entry has weight 0"),
        ("blend: [{path: s, wieght: 2}]", "Did you mean weight"),
        ("blend: [{path: s, weight: 1, weight: 2}]", "weight is given twice"),
        ("blend: [{path: s, weight: 0,5}]", "`5` cannot be honoured"),
        ("blend: [{path: s, repetitions: 2}]", "`repetitions` cannot be honoured"),
        ("blend: [{weight: 2}]", "`path` must be a name"),
        ("blend: [{path: m}, {path: gone}]", "entry 2: The dataset .*gone does not exist"),
        ("blend_epochized: [{path: s, repetitions: 0.1}]", "give none"),
        ("blend_epochized: [{path: weighted.yaml}]", "by weight cannot be part of one by repetitions"),
        ("path: bad.yaml", "includes itself"),
        ("{path: weighted.yaml, subset: {range: [0, 2]}}", "Use percentages"),
        ("{path: weighted.yaml, split_part: val}", "has no split `val`"),
        ("{path: s, split_part: test}", "no samples in its test split"),
        ("{path: s, subset: {range: [0, 5]}}", "beyond the 4 samples"),
        ("{path: s, subset: {range: [0, 0.5]}}", r"Write `range: \[10%"),
        ("{path: s, aux: {media: m}}", "`aux` cannot be honoured"),
        ("{path: s, shuffle_over_epochs_multiplier: -1}", "`shuffle_over_epochs_multiplier` cannot"),
        ("path: s3://bucket/data", "msc://PROFILE/PATH"),
    ],
)
def test_what_cannot_be_honoured_is_named(root, train, message):
    metadataset(root / "weighted.yaml", train={"blend": [{"path": "s"}]})
    (root / "bad.yaml").write_text(f"splits:\n  train:\n    {train}\n")
    with pytest.raises(UserError, match=message):
        open_dataset(root / "bad.yaml", "train")
