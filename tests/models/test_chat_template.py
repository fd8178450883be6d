"""`model.chat_template`, from the file that a user names to the export."""

import json
import shutil

import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer

from megatron_patch import api, open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.demo.tiny import CHAT_TEMPLATE
from megatron_patch.errors import UserError
from megatron_patch.inference.chat_model import open_chat_model
from megatron_patch.models.chat_template import read_named_template
from megatron_patch.models.locate import locate_start
from tests.data.families import family_folder, patch
from tests.data.samples import tiny_folder
from tests.support import run_settings, train

BRIEF = "Be brief.\n" + CHAT_TEMPLATE
STALE = "{{ 'Stale' + messages[0].content }}"


def as_windows_saves(path, text):
    path.write_text(text, "utf-8-sig", newline="\r\n")
    return str(path)


def test_every_form_gives_the_same_template(tmp_path):
    listed = [{"name": "tools", "template": STALE}, {"name": "default", "template": BRIEF}]
    (tmp_path / "other").mkdir()
    as_windows_saves(tmp_path / "other/chat_template.jinja", BRIEF)
    forms = [
        as_windows_saves(tmp_path / "Mine.JINJA", BRIEF),
        as_windows_saves(tmp_path / "chat_template.JSON", json.dumps({"chat_template": BRIEF}, indent=1)),
        as_windows_saves(tmp_path / "tokenizer_config.json", json.dumps({"chat_template": listed})),
        str(tmp_path / "other"),
    ]
    assert list(map(read_named_template, forms)) == [BRIEF] * 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("templates/absent.jinja", None, "No such file"),
        ("blank.jinja", b"\r\n", "holds no chat template"),
        ("wide.jinja", BRIEF.encode("utf-16"), "UTF-8"),
        ("config.json", b"{}", "holds no chat template"),
        ("cut.json", b'{"chat', "not valid JSON"),
        ("odd.json", b'{"chat_template": [1]}', "damaged"),
    ],
    ids=range(6),
)
def test_a_file_without_a_template_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"model.chat_template={name} .*{message}"):
        read_named_template(name)


def test_a_model_that_would_not_follow_the_key_refuses_it():
    with pytest.raises(UserError, match="can only name a style"):
        locate_start(parse_config([f"model.path={family_folder('original')}", f"model.chat_template={tiny_folder()}"]))


def test_the_named_template_trains_and_outlives_its_file(chat_shards, tmp_path, capsys):
    holders = {name: {"chat_template": STALE} for name in ("chat_template.json", "tokenizer_config.json")}
    model, run = patch(shutil.copytree(tiny_folder(), tmp_path / "model"), holders), tmp_path / "run"
    key = f"model.chat_template={(file := tmp_path / 'mine.jinja')}"
    file.write_text("{% for")
    with pytest.raises(UserError, match=r"mine\.jinja cannot be used"):
        api.dry_run(run_settings(model, chat_shards, run, key))

    as_windows_saves(file, BRIEF)
    chat = open_chat_model(str(model), torch.float32, torch.device("cpu"), settings=[key])
    assert chat.inputs.chat_template == BRIEF
    batch = next(iter(open_loader(chat_shards, model, chat_template=file)))
    assert chat.inputs.tokenizer.decode(batch.text[0]).startswith("Be brief.\n<|im_start|>user")

    keys = f"{key} lora.rank=2 train.global_batch_size=1 optimizer.warmup_steps=0"
    train(model, chat_shards, run, f"{keys} train.steps=1")
    file.unlink()
    assert "Would resume" in api.dry_run(run_settings(model, chat_shards, run, f"{keys} train.steps=2"))
    api.convert(str(run), tmp_path / "adapter", adapter=True)
    assert "the chat template, which a server takes from the base" in capsys.readouterr().out
    api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    assert read_named_template(str(run)) == BRIEF
    for folder in (run / "hf", tmp_path / "adapter", tmp_path / "merged"):
        assert {kind.from_pretrained(folder).chat_template for kind in (AutoProcessor, AutoTokenizer)} == {BRIEF}
        assert not [each for each in folder.iterdir() if b"Stale" in each.read_bytes()]
