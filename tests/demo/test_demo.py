import json
import shutil
import zipfile

import pytest

from tests.support import ROOT, run_python


@pytest.mark.timeout(600)
def test_the_demo_learns_to_see_when_run_from_a_wheel(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each command compiles the package anew
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "runs", "build"))
    assert run_python("-m", "build", "--wheel", "--no-isolation", cwd=checkout).returncode == 0
    (wheel,) = checkout.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(installed := tmp_path / "installed")
    packaged = {file.relative_to(installed) for file in installed.glob("megatron_patch/**/*.*")}
    assert packaged == {f.relative_to(ROOT) for f in ROOT.glob("megatron_patch/**/*.*") if f.suffix != ".pyc"}

    result = run_python("-m", "megatron_patch", "demo", "--out", tmp_path / "demo", cwd=installed, timeout=550)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "demo/report.json").read_text())
    assert report["accuracy"] >= 0.9 and report["accuracy"] - report["control_accuracy"] >= 0.4
    assert "$ megatron-patch train --nproc 2" in result.stdout and "TP2" in result.stdout
