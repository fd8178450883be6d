"""`make example`, with a tiny model and made-up pictures in Fashion-MNIST's files."""

import json
import multiprocessing
import re
import struct
from types import SimpleNamespace

import numpy as np
import pytest

from examples.smolvlm import fashion, fashion_pairs
from megatron_patch.cli.main import main
from tests.inference.peers import read_lines


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    """A picture's grey level is 10 times its label, plus 1 in the test split."""
    monkeypatch.setenv("MEGATRON_PATCH_CACHE", str(tmp_path / "cache"))
    (raw := tmp_path / "cache/FashionMNIST/raw").mkdir(parents=True)
    labels = np.random.default_rng(0).permutation(np.arange(50, dtype=np.uint8) % 10)
    for split, level in (("train", 0), ("t10k", 1)):
        images = (10 * labels + level).repeat(28 * 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 50, 28, 28) + images.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 50) + labels.tobytes())


def levels_and_labels(path):
    names = list(fashion.CLASSES)
    return [(255 - image.getpixel((0, 0))[0], names.index(answer)) for image, answer in fashion.read_rows(path)]


def test_rows_are_balanced_and_held_out_pictures_come_from_the_test_split(tmp_path):
    for train, level in ((True, 0), (False, 1)):
        rows = levels_and_labels(fashion.write_rows(tmp_path, train, 20))
        assert rows == [(10 * label + level, label) for label in range(10)] * 2


def test_the_control_has_the_same_pictures_and_answers_in_other_pairs(tmp_path):
    rows = levels_and_labels(fashion.write_rows(tmp_path, True, 50, shuffle_images=True))
    assert sorted(level for level, _ in rows) == sorted(10 * label for _, label in rows)
    assert sum(level == 10 * label for level, label in rows) < 12


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        *((name, {name}) for name in fashion.CLASSES),
        ("Answer: Pants.", {"trousers"}),
        ("It is a t shirt", {"T-shirt"}),
        ("A hooded sweatshirt", {"pullover"}),
        ("Boots, or sneakers", {"ankle boot", "sneaker"}),
        ("Clothing.", set()),
    ],
)
def test_answers_are_read_leniently(answer, named):
    assert fashion.classes_named(answer) == named


def test_it_trains_and_compares_the_export_with_its_base(noisy_models, tmp_path, monkeypatch, capfd):
    def forked(command, check):
        """A new interpreter for each command would spend most of the test on imports."""
        (child := multiprocessing.get_context("fork").Process(target=main, args=(command[3:],))).start()
        child.join()
        return SimpleNamespace(returncode=child.exitcode)

    monkeypatch.setattr(fashion, "subprocess", SimpleNamespace(run=forked))
    sizes = ["--out", str(tmp_path / "out"), "--rows", "8", "--held-out", "3"]
    fashion.main([*sizes, f"model.path={noisy_models('idefics3')}", "optimizer.lr=0.1"])
    printed = capfd.readouterr().out
    report = json.loads((tmp_path / "out/report.json").read_text())
    before, after = (read_lines(tmp_path / "out" / model["predictions"]) for model in report["models"])
    assert len(after) == 3 and [line["answer"] for line in after] != [line["answer"] for line in before]
    assert [line["prompt_tokens"] for line in after] == [line["prompt_tokens"] for line in before]
    assert re.search(r"Model +Loss +Token accuracy +Right +Names a class\n.*\n.*run/hf.*\n +difference", printed)

    monkeypatch.setitem(fashion_pairs.FASHION, "run", fashion.run)
    fashion_pairs.main(["--example", str(tmp_path / "out"), "--out", str(tmp_path / "pairs")])
    assert "On 3 held-out pairs, the pair accuracy is" in capfd.readouterr().out


def test_each_round_of_pairs_rejects_every_class_once_and_never_the_true_one(tmp_path):
    rows = read_lines(fashion_pairs.write_pairs(fashion.write_rows(tmp_path, True, 30), tmp_path / "pairs.jsonl", 20))
    assert len(rows) == 20 and all(row["rejected_response"] != row["messages"][-1]["content"] for row in rows)
    assert {row["rejected_response"] for row in rows[10:]} == set(fashion.CLASSES)
