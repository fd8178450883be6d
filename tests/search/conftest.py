import functools
import shutil

import pytest

from tests.search.searching import write_locator, write_owl, write_search_shards
from tests.support import edit_json

BASES = {"qwen": "qwen2_5_vl", "qwen3": "qwen3_vl", "internvl": "internvl", "internvl_v1": "internvl_chat"}


@pytest.fixture(scope="session")
def search_shards(tmp_path_factory):
    return write_search_shards(tmp_path_factory.mktemp("search"))


@pytest.fixture(scope="session")
def owl(tmp_path_factory):
    return write_owl(tmp_path_factory.mktemp("owl"))


@pytest.fixture(scope="session")
def locators(noisy_models, owl, tmp_path_factory):
    """A function from "owl" or a key of BASES to a shared, read-only model with a locator."""

    @functools.cache
    def build(kind):
        base = noisy_models(BASES.get(kind, "qwen2_5_vl"))
        if kind == "internvl_v1":  # the pixel shuffle that gives a tile's tokens column by column
            base = shutil.copytree(base, tmp_path_factory.mktemp("v1") / "model")
            edit_json(base / "config.json", ps_version="v1")
        grid = f"locator.encoder={owl}" if kind == "owl" else "locator.query_size=12"
        return write_locator(base, tmp_path_factory.mktemp(kind), grid)

    return build
