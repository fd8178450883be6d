from pathlib import Path

from megatron_patch.files import staged_folder


def test_the_working_directory_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with staged_folder(Path()) as folder:
        (folder / "result").write_text("whole")
        assert not Path("result").exists()
    assert [entry.name for entry in Path().iterdir()] == ["result"]
