"""Qwen3.5's and Qwen3.6's templates: what trains, their options, and the text that they trim."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_patch import ChatTaskEncoder, api
from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.data.record import Turn
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.exporting import learnt_patches
from megatron_patch.training import state
from tests.data.samples import IMAGE, exchange, shard
from tests.support import run_settings, train
from tests.tasks.chat.servers import (
    QWEN3_6,
    THINKING_OFF,
    THINKING_ON,
    answer,
    model_with,
    piece_of,
    record_of,
    released,
    served,
    trained,
    unexpanded,
    user,
    with_template,
)

Q = user("?")
ON, OFF = (f"template_options.enable_thinking={value}" for value in ("true", "false"))
PRESERVED = "template_options.preserve_thinking=True"


@pytest.mark.parametrize("name", [THINKING_OFF, THINKING_ON])
@pytest.mark.parametrize("keys", [(), (ON,), (OFF,)], ids=str)
def test_an_empty_block_never_trains_and_reasoning_does(fixtures, name, keys):
    inputs, encoder = with_template(released(fixtures, name), *keys)
    for turns, labels, counts in [
        ([answer("a")], "a$", {"plain_answers": 1}),
        ([answer("<think>\n\n</think>\n\na")], "a$", {"plain_answers": 1}),
        ([answer("a", reasoning="hm")], "hm\n</think>\n\na$", {"reasoned_answers": 1}),
        ([answer("<think>hm</think>a"), Q, answer("b")], "a$b$", {"plain_answers": 1, "stripped_reasoning": 1}),
    ]:
        piece = piece_of(encoder, [Q, *turns])
        assert (trained(inputs, piece), piece.counts) == (labels, counts)


def test_preserved_thinking_trains_in_every_turn(fixtures):
    inputs, encoder = with_template(released(fixtures, QWEN3_6), PRESERVED)
    piece = piece_of(encoder, [Q, answer("a", reasoning="hm"), Q, answer("b"), Q, answer("c", reasoning="oh")])
    assert trained(inputs, piece) == "hm\n</think>\n\na$b$oh\n</think>\n\nc$"


PIECES = ["<think>", "</think>", "\n", "\n\n", " ", "\t", "\u3000", "a", "猫"]
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
contents = st.tuples(texts) | st.tuples(texts, st.just(IMAGE), texts)
answers = st.builds(Turn, st.just("assistant"), contents) | st.builds(
    answer, texts.filter(lambda text: "</think>" not in text), reasoning=texts
)
exchanges = st.lists(st.tuples(contents.map(lambda parts: user(*parts)), answers), min_size=1, max_size=3)


def is_kept_whole(turn):
    """The template would drop an image within reasoning."""
    return IMAGE not in turn.parts or "</think>" not in turn.parts[-1]


@pytest.mark.parametrize(
    ("name", "keys", "options"),
    [
        (THINKING_OFF, (ON, "template_options.add_vision_id=yes"), {"enable_thinking": True, "add_vision_id": True}),
        (THINKING_ON, (), {}),
        (QWEN3_6, (PRESERVED, OFF), {"preserve_thinking": True, "enable_thinking": False}),
    ],
    ids=range(3),
)
@given(st.none() | texts, exchanges.filter(lambda pairs: all(is_kept_whole(turn) for _, turn in pairs)))
def test_ids_equal_a_servers_whatever_white_space_the_texts_have(fixtures, name, keys, options, system, pairs):
    inputs, encoder = with_template(template := released(fixtures, name), *keys)
    turns = [Turn("system", (system,))] * (system is not None) + [turn for pair in pairs for turn in pair]
    piece, prompt = piece_of(encoder, turns), encoder.prompt("key", record_of(turns))
    assert unexpanded(inputs, piece) == served(inputs, template, turns, **options)
    assert unexpanded(inputs, prompt) == served(inputs, template, turns[:-1], add_generation_prompt=True, **options)
    assert trained(inputs, piece).count("$") == len(pairs)


def test_a_result_that_is_typed_as_a_question_keeps_the_reasoning_before_it(fixtures):
    inputs, encoder = with_template(template := released(fixtures, THINKING_ON))
    turns = [Q, answer("a", reasoning="hm"), user(" <tool_response>", IMAGE, "</tool_response>\n"), answer("b")]
    piece = piece_of(encoder, turns)
    assert unexpanded(inputs, piece) == served(inputs, template, turns) and "hm" in trained(inputs, piece)


@pytest.mark.parametrize(
    ("turns", "detail"),
    [
        ([Turn("system", ("s",)), answer("a")], "No user query"),
        ([Q, Turn("system", ("s",)), answer("a")], "must be at the beginning"),
        ([Turn("system", (IMAGE,)), Q, answer("a")], "cannot contain images"),
    ],
)
def test_a_refused_conversation_is_skipped_in_the_templates_words(fixtures, turns, detail):
    with pytest.raises(Skip, match=detail) as raised:
        piece_of(with_template(released(fixtures, THINKING_ON))[1], turns)
    assert raised.value.reason == "refused_by_template"


def test_an_option_that_would_do_nothing_is_refused(fixtures, tmp_path):
    model = model_with(released(fixtures, THINKING_ON), tmp_path / "model")
    for options, message in [
        ({"preserve_thinking": True}, "preserve_thinking has no effect.*never reads it"),
        ({"enable_thinkng": True}, "Did you mean enable_thinking"),
        ({"content": "x"}, r"It reads add_vision_id, enable_thinking\.$"),
        ({"enable_thinking": "maybe"}, "enable_thinking=maybe is not valid"),
    ]:
        with pytest.raises(UserError, match=message):
            ChatTaskEncoder.from_pretrained(model, template_options=options)
    encoder = ChatTaskEncoder.from_pretrained(model, template_options={"Enable_Thinking": 0})
    assert encoder.generation_prompt.endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("name", "keys", "seen", "default"),
    [
        (THINKING_ON, (), ["plain"], False),
        (THINKING_ON, (), ["reasoned"], None),
        (THINKING_ON, (), ["plain", "reasoned"], None),
        (THINKING_ON, (ON,), ["plain"], True),
        (THINKING_OFF, (), ["plain"], None),
        (THINKING_OFF, (), ["reasoned"], True),
    ],
)
def test_an_exports_default_follows_the_user_or_else_the_answers(fixtures, name, keys, seen, default):
    inputs, _ = with_template(released(fixtures, name), *keys)
    stored = {"generation_config.json": {"default_chat_template_kwargs": {"enable_thinking": default}}}
    assert learnt_patches(inputs, {f"{kind}_answers": 1 for kind in seen}) == ({} if default is None else stored)


def test_a_run_keeps_its_options_and_its_export_is_asked_as_it_trained(fixtures, tmp_path, command):
    model, run = model_with(template := released(fixtures, QWEN3_6), tmp_path / "model"), tmp_path / "run"
    shards = shard(tmp_path, [exchange("?", "a")] * 2)
    train(model, shards, run, f"train.steps=1 data.{PRESERVED}")
    assert (run / "hf/chat_template.jinja").read_text() == template
    with pytest.raises(
        UserError, match=r"only resume as it started, with data.template_options.preserve_thinking=true"
    ):
        api.dry_run([str(run), "train.steps=2", "data.template_options.preserve_thinking=false"])

    def prompt_tokens(folder, *keys):
        command("generate", folder, "--prompt", "?", "--max-new-tokens", 1, "--out", "a.jsonl", "--overwrite", *keys)
        return json.loads((tmp_path / "a.jsonl").read_text())["prompt_tokens"]

    assert prompt_tokens(run / "hf") - len("\n</think>\n\n") == prompt_tokens(model) == prompt_tokens(run, f"data.{ON}")
    printed = command("evaluate", model, run, "--data", shards, "--split", "train", f"data.{ON}")
    assert f"data.{PRESERVED.lower()}" in printed  # which the run lends to its base
    command("convert", run, "converted")
    options = json.loads((tmp_path / "converted/generation_config.json").read_text())["default_chat_template_kwargs"]
    assert options == {"preserve_thinking": True, "enable_thinking": False}


def test_a_packed_run_from_before_trimming_resumes_with_the_rows_that_it_had(fixtures, tmp_path, monkeypatch):
    model, run = model_with(released(fixtures, THINKING_ON), tmp_path / "model"), tmp_path / "run"
    shards = shard(tmp_path, [exchange(f"{number}?  ", "a  ") for number in range(8)])
    train(model, shards, run, "data.packing=true data.keep_whitespace=true train.global_batch_size=1 train.steps=1")
    manifest = Manifest.read(checkpoint := run / "checkpoints/step_0000001")
    del manifest.training["keys"]["data.keep_whitespace"], manifest.training["counts"]
    manifest.write(checkpoint)
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("  keep_whitespace: true\n", ""))
    again = run_settings(model, shards, run, "train.steps=2")
    assert "Would resume at step 1" in api.dry_run(again)
    monkeypatch.setattr(state, "_BEFORE_THE_KEY", {})
    with pytest.raises(UserError, match="now form other rows"):
        api.dry_run(again)


def test_a_tokenizer_that_lost_its_vocabulary_is_refused(fixtures, tmp_path):
    """Qwen3.5's class does not read vocab.json."""
    folder = shutil.copytree(fixtures / "models" / THINKING_OFF, tmp_path / "model", copy_function=shutil.copyfile)
    with pytest.raises(UserError, match=r"only its 33 special tokens.*Copy tokenizer.json"):
        ChatTaskEncoder.from_pretrained(folder)
