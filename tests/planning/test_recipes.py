"""Each recipe fits the GPUs that its first lines name, and each row of a README's table those that it names."""

import re

import pytest

from megatron_patch import api
from megatron_patch.config.keys import as_typed
from megatron_patch.config.parse import parse_config, read_keys
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_model
from megatron_patch.planning.keys import TRIED_KEYS
from tests.planning.releases import release
from tests.support import ROOT

NUMBERS = {"one": 1, "two": 2, "four": 4, "eight": 8}
MODEL_KEYS = ("model.path", "model.vision", "model.language", "locator.encoder")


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
    models = {key: release(fixtures, given[key], tmp_path) for key in MODEL_KEYS if key in given}
    if not (models and all(models.values())):
        pytest.skip("its sizes are not known here")
    keys = [str(recipe), *keys, *(f"{key}={folder}" for key, folder in models.items()), f"run.dir={tmp_path / 'run'}"]
    if any(key.startswith("parallel.") for key in given):  # `train` then takes the others' defaults
        config = parse_config(keys)
        keys += [f"{key}={as_typed(config[key])}" for key in TRIED_KEYS]
        if config.parallel.pipeline > 1:
            layout = plan_layout(config, open_model(config.model.path, random_seed=0).architecture, "cuda", gpus)
            keys[keys.index("parallel.stage_layers=null")] = f"parallel.stage_layers={list(layout.stage_layers)}"
    assert api.plan_command(keys, gpus, {24: "RTX 4090", 80: "H100"}[gb], None, False).fits


def test_no_two_recipes_of_a_folder_differ_only_by_size_and_layout():
    def learnt(recipe):
        keys = read_keys([str(recipe)])
        kept = [key for key in sorted(keys) if key not in ("model.path", "run.dir", *TRIED_KEYS)]
        return recipe.parent, repr([(key, keys[key]) for key in kept])

    recipes = [recipe for recipe in ROOT.glob("examples/*/*.yaml") if recipe.parent.name.startswith("qwen")]
    assert len(set(map(learnt, recipes))) == len(recipes)
