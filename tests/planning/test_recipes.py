"""Each recipe fits the GPUs that its first lines name, and each row of a README's table those that it names."""

import re

import pytest

from megatron_patch import api
from megatron_patch.config.parse import read_keys
from tests.planning.releases import release
from tests.support import ROOT

NUMBERS = {"one": 1, "two": 2, "four": 4, "eight": 8}


def claims():
    for recipe in sorted(ROOT.glob("examples/*/*.yaml")):
        if found := re.search(r"For (\w+)(?: to \w+)? GPUs? of (\d+) GB", recipe.read_text()):
            yield recipe, "", NUMBERS.get(found[1]) or int(found[1]), int(found[2])
    for page in sorted(ROOT.glob("examples/*/README.md")):
        for model, recipe, keys, gpus in re.findall(
            r"\| `(\S+/\S+)` \| `(\S+\.yaml) ?(.*)` \| (\d+) \|", page.read_text()
        ):
            yield page.parent / recipe, f"model.path={model} {keys}", int(gpus), 80


def as_case(recipe, keys, gpus, gb):
    name = f"{recipe.parent.name}/{recipe.stem}" + keys.partition(" ")[0].removeprefix("model.path")
    return pytest.param(recipe, keys.split(), gpus, gb, id=name, marks=[pytest.mark.slow] * (gpus > 8 or bool(keys)))


@pytest.mark.parametrize(("recipe", "keys", "gpus", "gb"), [as_case(*claim) for claim in claims()])
def test_it_fits(fixtures, tmp_path, recipe, keys, gpus, gb):
    given = read_keys([str(recipe), *keys])
    named = given.get("model.path", "").replace("runs/aligned", "Qwen2.5-VL-3B-Instruct")
    if given.get("train.task") == "search" or not (model := release(fixtures, named, tmp_path)):
        pytest.skip("its sizes are not known here")
    keys = [str(recipe), *keys, f"model.path={model}", f"run.dir={tmp_path / 'run'}"]
    assert api.plan_command(keys, gpus, {24: "RTX 4090", 80: "H100"}[gb], None, False).fits


def test_no_recipe_holds_a_layout():
    assert [
        each.name for each in ROOT.glob("examples/*/*.yaml") if re.search("^parallel", each.read_text(), re.M)
    ] == []
