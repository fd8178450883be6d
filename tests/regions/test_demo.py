import json

import pytest

from tests.support import run_python


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_demo_describes_the_prompted_shape_from_the_image(tmp_path):
    result = run_python("-m", "megatron_patch", "demo", "--task", "regions", "--out", tmp_path / "demo", timeout=1750)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "demo/report.json").read_text())
    assert report["accuracy"] >= 0.9 and report["accuracy"] - report["control_accuracy"] >= 0.4
    assert report["control_accuracy"] > 0, "a control must be able to score"
    assert "$ megatron-patch train --nproc 2" in result.stdout and "DP2" in result.stdout
