import pytest

from tests.data.shards.sharding import GOOD_ROW, add_pictures, picture, read_records, shard_files, write_rows


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Beside the working folder's a.png, b.png and c.png."""
    add_pictures(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/own.png").write_bytes(picture(40))
    return tmp_path / "data"


def rows_of(folder, *names):
    return write_rows(folder / "rows.jsonl", [{"image": name, **GOOD_ROW} for name in names])


@pytest.mark.parametrize("names", [("a.png", "b.png", "own.png"), ("own.png", "a.png", "b.png")])
def test_a_missing_image_is_not_replaced_by_one_in_the_working_folder(folder, names):
    out, report = shard_files(folder, rows_of(folder, *names), max_rejected=1)
    assert [record.images[0].width for record in read_records(out)] == [40]
    assert report.causes == {"missing media": 2}


def test_a_file_whose_paths_all_start_from_the_working_folder_is_read_and_reported(folder):
    path = rows_of(folder, "a.png", "data/own.png", str(folder / "own.png"), "b.png")
    out, report = shard_files(folder, path, workers=2)
    assert [record.images[0].width for record in read_records(out)] == [10, 40, 40, 20]
    assert f"Media taken from the current folder, {folder.parent}: 2." in report.summary()
