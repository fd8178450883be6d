import pytest

from tests.data.shards.sharding import add_pictures


@pytest.fixture
def folder(tmp_path):
    add_pictures(tmp_path)
    return tmp_path
