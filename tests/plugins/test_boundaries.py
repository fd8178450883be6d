"""Shared code knows no family and no extra task. The layers in pyproject.toml hold its imports to that."""

import re
import shutil
import subprocess
import sys

import pytest

from megatron_patch import UserError, api, registry
from tests.support import ROOT, read_metrics, train

PACKAGE = ROOT / "megatron_patch"
EXTRAS = ("regions", "search", "region_data", "preference")
#: The two lists of names, and the chat demo, which builds a tiny model of one family.
NOT_SHARED = (*EXTRAS, "families", "built_in.py", "__init__.py", "demo")
#: As code would spell them. Prose may say where a format comes from, such as "InternVL's meta file".
NAMES = re.compile(
    r"internvl|InternVL\w|smolvlm|SmolVLM\w|idefics|[qQ]wen[\d_]+(vl|VL)|(?<![a-z])locator|Locator|LOCATOR"
    r"|region_(captioner|data)|[\"'](regions|search)[\"'.]|\.(regions|search)\b(?!\()"
)


def test_shared_code_names_none():
    shared = [file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0] not in NOT_SHARED]
    assert len(shared) > 50 and NAMES.search((PACKAGE / "built_in.py").read_text())
    assert [(file.name, found[0]) for file in shared for found in NAMES.finditer(file.read_text())] == []


@pytest.mark.parametrize(
    ("folder", "gone", "kept"), [("regions", "caption", "search"), ("search", "search", "caption")]
)
def test_a_folder_can_be_deleted_with_its_line(tmp_path, folder, gone, kept):
    copy = shutil.copytree(PACKAGE, tmp_path / "megatron_patch", ignore=shutil.ignore_patterns(folder))
    lines = (copy / "built_in.py").read_text().splitlines(keepends=True)
    (copy / "built_in.py").write_text("".join(line for line in lines if f".{folder}." not in line))
    shown = subprocess.check_output([sys.executable, "-m", "megatron_patch", "--help"], cwd=tmp_path, text=True)
    assert f"\n  {kept} " in shown and f"\n  {gone} " not in shown


def test_a_chat_run_resumes_without_the_tasks_whose_sections_it_stored(
    noisy_models, chat_shards, tmp_path, monkeypatch
):
    train(noisy_models("qwen2_vl"), chat_shards, run := tmp_path / "run", "train.steps=1")
    recipe = (run / "config.yaml").read_text()
    assert "\nlocator:" in recipe and "\nregions:" in recipe

    del registry.TASKS._entries["search"], registry.TASKS._entries["regions"]
    del registry.FAMILIES._entries["region_captioner"]
    del registry.DIALECTS._entries["regions"], registry.PAYLOADS._entries["regions"]
    prefixes = tuple(f"megatron_patch.{folder}." for folder in EXTRAS)
    for name in [name for name in sys.modules if f"{name}.".startswith(prefixes)]:
        monkeypatch.setitem(sys.modules, name, None)  # importing it now fails

    (run / "config.yaml").write_text(recipe.replace("optimizer:", "optimiser:"))
    with pytest.raises(UserError, match="Unknown key optimiser"):
        api.train_command([str(run), "train.steps=2"])
    (run / "config.yaml").write_text(recipe)
    api.train_command([str(run), "train.steps=2"])
    assert [line["step"] for line in read_metrics(run)] == [1, 2]
