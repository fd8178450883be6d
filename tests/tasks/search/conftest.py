import functools

import pytest

from tests.tasks.search.searching import write_locator, write_owl, write_search_shards


@pytest.fixture(scope="session")
def search_shards(tmp_path_factory):
    return write_search_shards(tmp_path_factory.mktemp("search"))


@pytest.fixture(scope="session")
def owl(tmp_path_factory):
    return write_owl(tmp_path_factory.mktemp("owl"))


@pytest.fixture(scope="session")
def locators(noisy_models, owl, tmp_path_factory):
    """A function from "qwen", "internvl" or "owl" to a shared, read-only model with a locator."""

    @functools.cache
    def build(kind):
        base = noisy_models("qwen2_5_vl")
        grid = f"locator.encoder={owl}" if kind == "owl" else "locator.query_size=12"
        return write_locator(base, tmp_path_factory.mktemp(kind), grid)

    return build
