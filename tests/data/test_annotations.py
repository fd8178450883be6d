import re
import tempfile
from pathlib import Path

import pytest

from megatron_patch.config.data import DataConfig
from megatron_patch.data.temporary_shards import temporary_data
from megatron_patch.errors import UserError
from tests.data.shards.sharding import GOOD_ROW, write_rows

BAD_ROW = GOOD_ROW | {"image": "gone.png"}


def test_rejected_rows_are_reported_and_the_shards_are_removed(tmp_path, caplog):
    with temporary_data(DataConfig(str(write_rows(tmp_path / "rows.jsonl", [GOOD_ROW] * 30 + [BAD_ROW])))) as data:
        assert Path(shards := data.members[0].path).is_dir()
    assert "31 read, 30 written, 1 rejected" in caplog.text
    assert "gone.png" in caplog.text
    assert not Path(shards).parent.exists()


def test_the_list_that_a_failure_names_exists(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (
        pytest.raises(UserError) as caught,
        temporary_data(DataConfig(str(write_rows(tmp_path / "rows.jsonl", [BAD_ROW])))),
    ):
        pass
    assert "gone.png" in Path(re.search(r"\S+rejected\.jsonl", str(caught.value))[0]).read_text()
