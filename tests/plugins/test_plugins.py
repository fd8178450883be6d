import json
import multiprocessing
import shutil

import pytest

import megatron_patch
from megatron_patch import UserError, registry
from megatron_patch.cli.options import keys_and_defaults
from megatron_patch.config.parse import parse_config
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.models.locate import locate
from megatron_patch.runtime.launch import Launch, run_ranks
from tests.support import edit_json, read_metrics, run_settings, train

KEYS = """
from dataclasses import dataclass
from megatron_patch import Keys, key, register_task

@dataclass
class ScaledKeys(Keys):
    section = "scaled"
    factor: float = key(1.0, "Multiplies the loss.", affects="rows")
"""
TASK = f"""{KEYS}
from megatron_patch import ChatTask

class Scaled(ChatTask):
    def loss(self, cross_entropy, share):
        return ScaledKeys.of(self.config).factor * cross_entropy

register_task("scaled", Scaled, keys=[ScaledKeys])
"""
DIALECT = """
from megatron_patch import Dialect, register_dialect

def read(row, media):
    turns = {"user": row.take("text"), "assistant": row.take("reply")}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}

register_dialect("replies", Dialect(lambda names, row: "reply" in names, read))
"""


def plugin(folder, code):
    (path := folder / "plugin.py").write_text(code)
    return str(path)


def assert_one_line(shown, *words):
    assert shown.startswith("error: ") and "\n" not in shown and all(word in shown for word in words), shown


def test_a_task_with_its_own_loss_and_key(command, noisy_models, chat_shards, tmp_path):
    model, run, named = noisy_models("qwen2_vl"), tmp_path / "scaled", ("--plugin", plugin(tmp_path, TASK))
    common = "train.steps=1 parallel.pipeline=2"
    (plain,) = train(model, chat_shards, tmp_path / "plain", common)
    settings = run_settings(model, chat_shards, run, f"{common} scaled.factor=3")
    assert_one_line(command("train", *named, *settings), "scaled.factor has no effect on the chat task")
    command("train", *named, *settings, "train.task=scaled")
    (scaled,) = read_metrics(run)
    assert [scaled["loss"], scaled["grad_norm"]] == pytest.approx([3 * plain["loss"], 3 * plain["grad_norm"]], rel=1e-5)
    assert locate(str(run), weights=False).task == "scaled"
    assert_one_line(command("train", run, "train.steps=2", "scaled.factor=4"), "only resume", "scaled.factor=3")
    assert_one_line(command("train", run, "train.steps=2", "train.task=chat", "scaled.factor=1"), "only resume")

    del registry.TASKS._entries["scaled"]
    assert_one_line(command("train", run, "train.steps=2"), "scaled, which is not installed", "--plugin")
    assert_one_line(command("convert", run, "export"), "scaled, which is not installed", "--plugin")


def test_a_family_is_needed_for_its_checkpoints(command, noisy_models, tmp_path):
    model = shutil.copytree(noisy_models("qwen2_vl"), tmp_path / "model")
    edit_json(model / "config.json", model_type="mine")
    assert_one_line(command("convert", model, "out"), "model_type mine, which is not installed", "--plugin")
    code = "from megatron_patch import *\nclass Mine(Family): pass\nregister_family('mine', Mine)"
    assert_one_line(command("convert", model, "out", "--plugin", plugin(tmp_path, code)), "mine lacks build_inputs")


def test_a_dialect_comes_before_the_built_in_ones_in_sharding_workers(command, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "Who?", "reply": "Me."}) + "\n")
    command("shard", "rows.jsonl", "--out", "shards", "--workers", 1, f"--plugin={plugin(tmp_path, DIALECT)}")
    _, record = open_dataset(tmp_path / "shards", "train").record(0)
    assert [(turn.role, turn.parts) for turn in record.turns] == [("user", ("Who?",)), ("assistant", ("Me.",))]


def test_a_command(command, tmp_path):
    code = "from megatron_patch import register_command\nregister_command('greet', lambda name: print('Hello', name))"
    assert command("greet", "you", "--plugin", plugin(tmp_path, code)) == "Hello you\n"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\n1 / 0", "plugin.py, line 2"),
        ("def (", "SyntaxError"),
        ("import not_installed", "No module named 'not_installed'"),
        ("raise ValueError('two\\nlines')", "two lines"),
        ("import megatron_patch as m; m.register_task('chat', object)", "task chat is registered twice"),
        ("import megatron_patch as m; m.register_family('qwen2_vl', object)", "family qwen2_vl is registered twice"),
        ("import megatron_patch as m; m.register_task('a', object, extends='b')", "b, which is not registered"),
        (None, "no such Python file"),
    ],
)
def test_a_broken_plugin_gets_one_line(command, tmp_path, code, message):
    path = plugin(tmp_path, code) if code else tmp_path / "plugin.py"
    assert_one_line(command("index", "tars", "--plugin", path), "Cannot load the plugin", message)


def test_a_key_that_exists_cannot_be_added(tmp_path):
    code = KEYS.replace('"scaled"', '"train"').replace("factor", "seed")
    registry.load_plugins([plugin(tmp_path, code + "register_task('a', object, keys=[ScaledKeys])")])
    with pytest.raises(UserError, match=r"train\.seed is registered twice"):
        parse_config(["train.steps=1"])


def test_only_the_option_itself_loads_a_plugin(command, tmp_path):
    path = plugin(tmp_path, "open('loaded', 'w').close()")
    (tmp_path / "recipe.yaml").write_text(f"plugin: {path}\n")
    assert_one_line(command("train", "recipe.yaml"), "Unknown key plugin")
    assert_one_line(command("generate", "model", "--prompt", f"--plugin={path}", "--limit", 1), "--limit")
    assert not (tmp_path / "loaded").exists()


def test_an_installed_plugin_is_found(tmp_path, monkeypatch):
    (tmp_path / "_plugin_installed.py").write_text(KEYS + "register_task('scaled', object, keys=[ScaledKeys])")
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[megatron_patch.plugins]\nmine = _plugin_installed\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry._load_installed.cache_clear()
    assert parse_config(["train.task=scaled", "scaled.factor=2"])["scaled.factor"] == 2


def test_a_spawned_rank_has_the_plugins(tmp_path, monkeypatch):
    """Ranks are spawned on GPUs."""
    registry.load_plugins([plugin(tmp_path, KEYS + "register_task('scaled', object, keys=[ScaledKeys])")])
    spawning = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: spawning)
    assert "factor=1.0" in run_ranks(Launch("cpu", 1, False), keys_and_defaults)


def test_the_version_and_the_public_names(command):
    assert command("--version") == f"megatron-patch {megatron_patch.__version__}\n"
    assert all(getattr(megatron_patch, name) for name in megatron_patch.__all__)
