"""`generate --data` goes on where it was stopped, and takes no answer from another job."""

import shutil
from pathlib import Path

import pytest

from megatron_patch.inference.chat_model import ChatModel
from tests.data.samples import exchange, picture, tiny_folder
from tests.inference.peers import read_lines
from tests.inspection.pages import write_rows
from tests.support import edit_json, rewrite_tensors

WORDS = ("generate", "model", "--data=rows.jsonl", "--max-new-tokens=3", "--batch-size=1", "--temperature=1")
ROWS = [exchange("<image>What?", "A", images=["a.png"]), exchange("Why?", "A"), exchange("Who?", "A")]
PARTIAL = Path("answers.partial.jsonl")


@pytest.fixture
def asked(command, monkeypatch):
    """Stops a command after two rows. Gives the keys of the prompts that are generated from then on."""
    shutil.copytree(tiny_folder(), "model")
    picture(56, 56).save("a.png")
    write_rows(Path("rows.jsonl"), ROWS)
    generate, keys, stops = ChatModel.generate, [], [True, False, False]

    def noting(model, prompts, decoding):
        if stops and stops.pop():
            raise KeyboardInterrupt
        keys.extend(int(prompt.__key__.split()[-1]) for prompt in prompts)
        return generate(model, prompts, decoding)

    monkeypatch.setattr(ChatModel, "generate", noting)
    assert command(*WORDS) == 130 and len(read_lines(PARTIAL)) == 2
    keys.clear()
    return keys


def test_a_torn_line_is_answered_again_and_other_ranks_give_the_same_file(asked, command):
    torn = PARTIAL.read_bytes()[:-9]
    PARTIAL.write_bytes(torn)
    assert "ANLS" in command(*WORDS, "--metric", "anls", "--batch-size", 2)
    assert asked == [2, 3] and not PARTIAL.exists()
    Path("shared.partial.jsonl").write_bytes(torn)
    command(*WORDS, "--metric", "anls", "--nproc", 2, "--out", "shared.jsonl")
    command(*WORDS, "--metric", "anls", "--out", "anew.jsonl")
    assert len({Path(f"{name}.jsonl").read_bytes() for name in ("answers", "shared", "anew")}) == 1
    assert not list(Path().glob("*partial*"))


def test_a_changed_row_is_answered_again(asked, command):
    picture(56, 56, seed=1).save("a.png")
    write_rows(Path("rows.jsonl"), [ROWS[0], exchange("Why?", "Corrected"), ROWS[2]])
    command(*WORDS)
    assert asked == [1, 3] and read_lines(Path("answers.jsonl"))[1]["references"] == ["Corrected"]


def test_no_answer_comes_from_other_settings_or_weights(asked, command):
    before = PARTIAL.read_bytes()
    command(*WORDS, "--seed", 1, "--overwrite")
    command(*WORDS, "--dtype", "bfloat16", "--overwrite")
    settings = Path("model/preprocessor_config.json").read_bytes()
    edit_json(Path("model/preprocessor_config.json"), image_mean=[0, 0, 0])
    command(*WORDS, "--overwrite")
    Path("model/preprocessor_config.json").write_bytes(settings)
    rewrite_tensors(Path("model"), lambda tensors: {name: 2 * value for name, value in tensors.items()})
    command(*WORDS, "--overwrite")
    assert asked == [1, 2, 3] * 4 and PARTIAL.read_bytes() == before
