import json

import pytest

from tests.support import run_python


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_search_finds_what_random_looks_do_not_and_its_cues_shorten_it(tmp_path):
    result = run_python("-m", "megatron_patch", "demo", "--task", "search", "--out", tmp_path / "demo", timeout=1750)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "demo/report.json").read_text())
    assert report["accuracy"] >= 0.8 and report["accuracy"] - report["control_accuracy"] >= 0.3
    assert report["patches_with_cues"] < report["patches_without_cues"]
    assert report["accuracy_given_another_name"] <= 0.2
    assert len(list((tmp_path / "demo/search").glob("*.png"))) == 1
    assert report["control_accuracy"] > 0, "a control must be able to score"
    assert "$ megatron-patch train --nproc 2" in result.stdout
