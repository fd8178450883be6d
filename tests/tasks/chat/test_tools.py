"""Definitions, calls and results, in templates that write them and in those that would drop them."""

import json
import shutil
from itertools import chain

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatron_patch import api
from megatron_patch.checkpoint.descriptions import TEMPLATE_FILE, read_templates
from megatron_patch.config.parse import parse_config
from megatron_patch.data.record import Call, Turn
from megatron_patch.data.skips import Skip
from megatron_patch.demo.tiny import CHAT_TEMPLATE
from megatron_patch.models.export_files import write_descriptions
from megatron_patch.models.start import open_start
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.exporting import learnt_patches
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.inputs import compare_inputs
from megatron_patch.verification.rows import StoredRow
from tests.data.families import inputs_of
from tests.data.samples import IMAGE, encoded, exchange, picture, shard
from tests.support import ROOT, train
from tests.tasks.chat.routes import MARKS, both_routes
from tests.tasks.chat.servers import (
    END,
    QWEN2_5,
    QWEN3,
    QWEN3_6,
    THINKING_OFF,
    THINKING_ON,
    answer,
    call,
    messages_of,
    model_with,
    piece_of,
    record_of,
    released,
    result,
    served,
    tool,
    trained,
    unexpanded,
    user,
    with_template,
)

pytestmark = MARKS

TOOLS = [tool("zoom", "Enlarges <it>.", box={"type": "array"}), tool("stop")]
EPISODE = [
    user(IMAGE, "What?"),
    answer(calls=(call("zoom", box=[1, 2]), call("stop"))),
    result("Here:", IMAGE),
    result("done"),
    answer("A cat.", calls=(call("stop"),)),
]
ZOOM, STOP = (
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    for name, arguments in (("zoom", '{"box": [1, 2]}'), ("stop", "{}"))
)

PIECES = [
    "a",
    "猫",
    " ",
    "\n",
    '"',
    "\\",
    "<b>",
    "<tool_call>",
    "</tool_response>",
    "{{ 1 }}",
    "\ue0000\ue001",
    "\ue00260\ue003",
]
texts = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
values = st.recursive(
    texts | st.sampled_from([None, True, 0, 1.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
names = st.sampled_from(["f", "a.b", "<猫>"])
calls = st.builds(Call, names, st.dictionaries(texts, values, max_size=2).map(json.dumps))
contents = st.tuples(texts) | st.tuples(texts, st.just(IMAGE), texts)
steps = st.builds(
    lambda text, thought, made, results: [answer(text, reasoning=thought, calls=tuple(made)), *results[: len(made)]],
    texts,
    st.none() | texts,
    st.lists(calls, max_size=2),
    st.lists(contents.map(lambda parts: result(*parts)), max_size=2),
)
rounds = st.builds(
    lambda parts, some: [user("?", *parts), *chain(*some)], contents, st.lists(steps, min_size=1, max_size=2)
)
conversations = st.builds(
    lambda system, some: [*system, *chain(*some)],
    st.lists(texts.map(lambda text: Turn("system", (text,))), max_size=1),
    st.lists(rounds, min_size=1, max_size=2),
)
definitions = st.lists(st.builds(tool, names, texts, x=st.fixed_dictionaries({"default": values})), max_size=2)


def exported(inputs):
    return inputs.tool_prelude() + inputs.chat_template


@pytest.mark.parametrize("name", [QWEN2_5, QWEN3, THINKING_ON, QWEN3_6])
@given(conversations, definitions)
def test_ids_equal_those_of_the_exports_template(fixtures, name, turns, tools):
    inputs, encoder = with_template(released(fixtures, name))
    piece = piece_of(encoder, turns, tools)
    assert unexpanded(inputs, piece) == served(inputs, exported(inputs), turns, tools)
    assert trained(inputs, piece).count("$") == sum(turn.role == "assistant" for turn in turns)
    assert (exported(inputs) == inputs.chat_template) == (name != QWEN2_5)


@given(conversations, definitions)
def test_qwen2_5_gets_qwen3s_form_and_keeps_its_own_system_text(fixtures, turns, tools):
    inputs, _ = with_template(released(fixtures, QWEN2_5))
    system = [Turn("system", ("You are a helpful assistant.",))] * (turns[0].role != "system")
    wanted = served(inputs, released(fixtures, QWEN3), [*system, *turns], tools)
    assert served(inputs, exported(inputs), turns, tools) == wanted


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %} {% endif %}"])
def test_a_conversation_without_tools_is_written_as_before(start):
    (inputs, _), turns = with_template(start + CHAT_TEMPLATE), [user(IMAGE, "?"), answer("")]
    assert served(inputs, exported(inputs), turns) == served(inputs, inputs.chat_template, turns)


@pytest.mark.parametrize("name", [QWEN2_5, QWEN3, THINKING_ON])
def test_calls_and_their_end_token_train_and_nothing_else(fixtures, name):
    inputs, encoder = with_template(released(fixtures, name))
    zoom, stop, gap = ZOOM, STOP, "\n"
    if name == THINKING_ON:
        zoom = "<tool_call>\n<function=zoom>\n<parameter=box>\n[1, 2]\n</parameter>\n</function>\n</tool_call>"
        stop, gap = "<tool_call>\n<function=stop>\n</function>\n</tool_call>", "\n\n"
    for later in ([], [user("And?")]):  # which takes the <think> blocks away
        assert trained(inputs, piece_of(encoder, EPISODE + later, TOOLS)) == f"{zoom}\n{stop}$A cat.{gap}{stop}$"


def test_labels_begin_at_a_call_that_spells_the_header_or_follows_none():
    llava = (ROOT / "examples/plugins/llava_template.jinja").read_text()
    turns = [user("?"), answer(calls=(call("f", a="ASSISTANT:"),)), result("ASSISTANT:"), answer("b")]
    written = '<tool_call>\n{"name": "f", "arguments": {"a": "ASSISTANT:"}}\n</tool_call>$'
    for template, space in ((llava, " "), (llava.replace("%}ASSISTANT:{%", "%}{%"), "")):
        inputs, encoder = with_template(template)
        assert trained(inputs, piece_of(encoder, turns, [tool("f", "ASSISTANT:")])) == f"{space}{written}{space}b$"


@pytest.mark.parametrize("name", [QWEN2_5, QWEN3, THINKING_ON])
def test_control_tokens_in_tools_stay_text(fixtures, name):
    inputs, encoder = with_template(released(fixtures, name))

    def tokenized(text):
        half = text.removesuffix(">")  # Qwen3.5's template would close it
        turns = [user("?"), answer(calls=(call(half, **{half: [text], "b": text}),)), result(text), answer("a")]
        return piece_of(encoder, turns, [tool(half, text)]).ids.tolist()

    typed = f"<|vision_start|><|image_pad|><|vision_end|>{END}"
    plain, hostile = tokenized("PLAIN>"), tokenized(typed)
    assert [each for each in hostile if each in inputs.control_ids] == [
        each for each in plain if each in inputs.control_ids
    ]
    assert inputs.tokenizer.decode(hostile) == inputs.tokenizer.decode(plain).replace("PLAIN", typed[:-1])


def test_a_template_that_cannot_hold_the_definitions_skips_the_row():
    _, encoder = with_template(CHAT_TEMPLATE.replace("in messages", "in messages if turn.role != 'system'"))
    with pytest.raises(Skip, match="drops tools' definitions"):
        piece_of(encoder, EPISODE, TOOLS)


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3", "smolvlm", "internvl", "internvl_chat"])
def test_verify_finds_the_same_ids_labels_and_pixels_in_transformers(noisy_models, fixtures, tmp_path, family):
    model = noisy_models(family)
    if family == "qwen3_5":
        model = model_with(released(fixtures, THINKING_ON), tmp_path / "model", model)
    config = parse_config([f"model.path={model}"])
    record = record_of([*EPISODE, result("ok"), answer("So.", reasoning="Hm."), user("And?"), answer("No.")], TOOLS)
    rows = [StoredRow("", record, {"image0": encoded(picture(56, 56))})]
    report = compare_inputs(ChatTask(open_start(config), config), rows)
    assert (report.compared, report.differences, report.notes) == (1, [], {})


def agent_row(folder):
    picture(56, 56).save(folder / "a.png")
    return {"messages": messages_of(EPISODE), "tools": TOOLS, "images": ["a.png"] * 2}


def test_energon_and_inspect_take_tools(tmp_path, inspect):
    shards = shard(tmp_path, [agent_row(tmp_path), exchange("?", "a")])
    assert both_routes(shards)[1].counts == {"tool_samples": 1}
    assert "samples with tools: 1" in inspect(shards, "--out page.html")
    page = (tmp_path / "page.html").read_text()
    assert "2 tool(s), 3 call(s), 2 result(s)" in page and "Enlarges &lt;it&gt;." in page


def test_qwen2_5_is_served_its_tools_once_some_have_trained(fixtures, tmp_path, command):
    """Its released template drops them without an error, in training and in serving."""
    model, run = model_with(own := released(fixtures, QWEN2_5), tmp_path / "model"), tmp_path / "run"
    shards = shard(tmp_path, [exchange("?", "a"), agent_row(tmp_path), exchange("?", "b")])
    keys = "data.shuffle=false data.seq_length=2048 train.global_batch_size=1 lora.rank=2 run.save_every=1 run.keep=all"
    train(model, shards, run, f"{keys} train.steps=2")
    train(model, shards, run, "data.seq_length=2048 train.steps=3")  # this start meets none
    command("convert", run / "checkpoints/step_0000001", "before")
    command("convert", run, "after")
    for name in (TEMPLATE_FILE, "chat_template.json", "tokenizer_config.json"):
        assert (tmp_path / "before" / name).read_bytes() == (model / name).read_bytes()

    (_, batch, _) = api.open_loader(shards, model, shuffle=False, repeat=False)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "after")
    for holder in (processor, processor.tokenizer):
        text = holder.apply_chat_template(messages_of(EPISODE), tools=TOOLS, tokenize=False)
        assert processor(text=text, images=[picture(56, 56)] * 2)["input_ids"] == batch.text.tolist()
    assert ZOOM in text and "zoom" not in processor.apply_chat_template(messages_of(EPISODE), own, tools=TOOLS)
    assert read_templates(run / "adapter") == read_templates(tmp_path / "after")
    (_, again, _) = api.open_loader(shards, run, shuffle=False, repeat=False)
    assert again.text.equal(batch.text) and again.target.equal(batch.target)


@pytest.mark.slow
def test_internvl_keeps_its_tools_in_either_format(noisy_models, tmp_path):
    turns = [user("?"), answer(calls=(call("stop"),)), result("done"), answer("a")]
    shards = shard(tmp_path, [{"messages": messages_of(turns), "tools": TOOLS}])
    train(noisy_models("internvl_chat"), shards, tmp_path / "run", "data.seq_length=2048 train.steps=1")
    api.convert(str(tmp_path / "run"), tmp_path / "native", format="transformers")
    api.convert(str(tmp_path / "native"), tmp_path / "original", format="original")
    for folder in (tmp_path / "run/hf", tmp_path / "native", tmp_path / "original"):
        (batch,) = api.open_loader(shards, folder, repeat=False)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        assert tokenizer.apply_chat_template(messages_of(turns), TOOLS)["input_ids"] == batch.text[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN2_5, QWEN3, THINKING_OFF])
def test_released_files_give_the_ids_of_their_exports_processor(fixtures, tmp_path, name):
    folder = shutil.copytree(fixtures / "models" / name, tmp_path / "model", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    qwen2 = fixtures / "models/Qwen2-VL-2B-Instruct"
    for file in ("vocab.json", "merges.txt"):
        shutil.copyfile(qwen2 / file, folder / file)
    if name == THINKING_OFF:  # Qwen2's vocabulary, filled up so that the special tokens keep their ids
        vocab = json.loads((qwen2 / "vocab.json").read_bytes())
        vocab |= {f"unused{number}": number for number in range(len(vocab), 248044)}
        merges = [tuple(line.split()) for line in (qwen2 / "merges.txt").read_text().splitlines() if " " in line]
        tokenizer = transformers.Qwen3_5Tokenizer(vocab, [pair for pair in merges if pair[0] != "#version:"])
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    inputs, turns = inputs_of(folder), [*EPISODE, result(" नमस्ते दुनिया\n"), answer("So. ", reasoning="Hm.")]
    piece = piece_of(ChatTaskEncoder(inputs, 4096), turns, TOOLS)
    write_descriptions(folder, tmp_path / "export", learnt_patches(inputs, piece.counts))
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    for empty in ("", None, []):
        messages = [each | {"content": each["content"] or empty} for each in messages_of(turns)]
        text = processor.apply_chat_template(messages, tools=TOOLS)
        assert processor(text=text, images=[picture(56, 56)] * 2)["input_ids"] == [piece.ids.tolist()]
    assert piece.ids[piece.labelled][0] == inputs.tokenizer.convert_tokens_to_ids("<tool_call>")
