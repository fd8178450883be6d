"""The command, with a real but untrained locator."""

import json
import shutil

import pytest
import torch
from PIL import Image

from megatron_patch.search.searching.locating import LocatorModel
from megatron_patch.search.searching.settings import SearchSettings
from tests.data.samples import picture
from tests.inference.peers import read_lines
from tests.search.scripted import write_case
from tests.search.searching import write_locator
from tests.storage import full_disk

#: An untrained locator is never sure, and its guesses never count.
DOUBTING = SearchSettings(confidence_high=1, confidence_low=1, cues="target", smallest_side=64, max_patches=6)


@pytest.fixture(scope="module")
def locator(request, noisy_models, tmp_path_factory):
    base = noisy_models(getattr(request, "param", "qwen2_5_vl"), num_hidden_layers=2, initializer_range=0.3)
    DOUBTING.write(folder := write_locator(base, tmp_path_factory.mktemp("locator")))
    return folder


@pytest.fixture
def search(command, locator, tmp_path):
    def run(*arguments, size=(160, 120)):
        shutil.rmtree(tmp_path / "search", ignore_errors=True)
        picture(*size).save(tmp_path / "a.png")
        printed = command("search", locator, "a.png", *arguments)
        assert printed.endswith("Wrote search.\n"), printed
        return printed, json.loads((tmp_path / "search/result.json").read_text())

    return run


@pytest.mark.parametrize("locator", ["qwen3_vl", "internvl_chat"], indirect=True)
@pytest.mark.parametrize(("size", "visited"), [((1, 1), 1), ((5000, 2), 1), ((70, 2500), 6), ((160, 120), 5)])
def test_an_object_that_is_not_there_in_a_tiny_image_a_strip_or_any_other(search, tmp_path, size, visited):
    printed, result = search("--object", "Red/cup", size=size)
    (found,) = result["searches"]
    assert printed.startswith(f"red/cup: not found in {visited} patch") and not found["success"]
    left, top, right, bottom = found["box"]
    assert 0 <= left <= right <= size[0] and 0 <= top <= bottom <= size[1]
    Image.open(tmp_path / "search/1-red-cup.png").verify()


def test_options_replace_the_models_settings(search):
    printed, _ = search("--object", "cup", "--confidence-high", 0)
    assert printed.startswith("cup: found at") and "in 1 patch." in printed
    _, result = search("--object", "cup", "--cues", "both", "--cue-minimum", 1e9, "--max-patches", 1)
    assert isinstance(result["searches"][0]["steps"][0]["cue"]["answer"], str)


@pytest.mark.parametrize("locator", ["qwen3_vl", "internvl_chat"], indirect=True)
@pytest.mark.parametrize("size", [(1, 1), (5000, 2)])
def test_a_question_with_options(search, size):
    printed, result = search(
        "--question", "Which?", "--option", "red", "--option", "blue", "--object", "cup", size=size
    )
    assert f"Answer: {min(zip(result['losses'], result['options'], strict=True))[1]}\n" in printed
    assert [each["name"] for each in result["searches"]] == ["cup"]


def test_another_model_answers(search, noisy_models):
    question = ("--question", "Which?", "--max-new-tokens", 5)
    printed, own = search(*question)
    assert "asked for no search" in printed and own["answer"] == own["first_reply"]
    _, other = search(*question, "--answerer", noisy_models("qwen2_5_vl"), "data.max_pixels=4000")
    assert other["answer"] != own["answer"]


def test_running_out_of_memory_is_no_traceback(command, locator, monkeypatch, tmp_path):
    def locate(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(LocatorModel, "locate", locate)
    picture(9, 9).save(tmp_path / "a.png")
    assert "ran out of memory" in command("search", locator, "a.png", "--object", "cup")


@pytest.mark.parametrize("arguments", ["bench/a.png --object cup", "bench --given-objects"])
def test_a_full_disk_is_named(command, locator, tmp_path, arguments):
    write_case(tmp_path / "bench", "a", picture(160, 120), bbox=[[5, 5, 20, 20]])
    with full_disk(10_000):
        assert "search: File too large" in command("search", locator, *arguments.split(), "--max-patches", 1)
    assert not list(tmp_path.rglob(".*"))


def test_huge_settings_end_at_once(search):
    flags = ("--smallest-side", "--max-zoom", "--max-patches", "--cue-threshold", "--cue-minimum", "--pictures")
    _, result = search("--object", "cup", *(word for flag in flags for word in (flag, 10**18)))
    assert result["searches"][0]["visited"] == 1


def test_a_benchmark(command, locator, tmp_path):
    for stem in "ab":
        write_case(tmp_path / "bench/direct_attributes", stem, picture(160, 120), bbox=[[5, 5, 20, 20]])
    printed = command("search", locator, "bench", "--given-objects", "--limit", 1, "--out", "out")
    (line,) = read_lines(tmp_path / "out/results.jsonl")
    assert line["losses"] != line["losses_without_search"] and line["targets"][0]["visited"] == 5
    assert "direct_attributes" in printed and (tmp_path / "out/question-1-1-cup.png").exists()
    assert "already exists" in command("search", locator, "bench", "--out", "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.png", "--object"),
        ("a.png --object cup --question=", "--question is empty"),
        pytest.param(f"a.png --object cup --out {'x' * 300}", "Cannot write", id="long name"),
        ("gone.png --object cup", "Cannot read gone.png"),
        ("a.png --object cup --option red", "need a --question"),
        ("a.png --object cup --confidence-low 30", "from 0 to 1"),
        ("a.png --object cup", "train.task=search"),
        (".", "holds no question"),
    ],
)
def test_refusals(command, noisy_models, tmp_path, arguments, message):
    picture(9, 9).save(tmp_path / "a.png")
    printed = command("search", noisy_models("qwen2_5_vl"), *arguments.split())
    assert printed.startswith("error: ") and message in printed
    assert not (tmp_path / "search").exists()
