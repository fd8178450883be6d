"""Turns that are only context, rows that a template cannot hold, and templates that can hold none."""

import random
import shutil
from dataclasses import replace

import pytest

from megatron_patch import ChatTaskEncoder, api, open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.data.loader import BatchLoader
from megatron_patch.data.record import Turn
from megatron_patch.data.rows import RowJobs
from megatron_patch.data.skips import Skip
from megatron_patch.demo.tiny import CHAT_TEMPLATE
from megatron_patch.errors import UserError
from megatron_patch.models.start import open_start
from megatron_patch.tasks.chat import encoder as encoder_module
from megatron_patch.tasks.chat import energon
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.inputs import compare_inputs
from megatron_patch.verification.rows import StoredRow
from tests.data.families import family, patch
from tests.data.samples import (
    IMAGE,
    ListDataset,
    chat,
    encoded,
    exchange,
    picture,
    shard,
    tiny_folder,
    tiny_inputs,
)
from tests.support import run_settings
from tests.tasks.chat.routes import MARKS, both_routes, train_loader

pytestmark = MARKS

NO_ROLES = "{% for part in messages %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
TEXT_ONLY = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>' }}{% endfor %}"
)
NO_MEDIA = CHAT_TEMPLATE.replace("<|vision_start|><|{{ part.type }}_pad|><|vision_end|>", "")
FIRST_SYSTEM = CHAT_TEMPLATE.replace("in messages", "in messages if turn.role != 'system' or turn == messages[0]")
ALTERNATING = CHAT_TEMPLATE.replace(
    "<|im_start|>{{",
    "{% if not loop.first and loop.previtem.role == turn.role %}{{ raise_exception('roles must alternate') }}"
    "{% endif %}<|im_start|>{{",
)
USERS_MEDIA = CHAT_TEMPLATE.replace("{% else %}<|vision_start|>", "{% elif turn.role == 'user' %}<|vision_start|>")
BLAME = r"(template is at fault|has no chat template).*model\.chat_template"
ASKED = (("user", "?"), ("assistant", "a"))


def with_history(*earlier):
    record = chat(("user", IMAGE, "Which?"), ("user", "Now?"), ("assistant", "Red."), sizes=[(56, 56)])
    first, *rest = record.turns
    return replace(record, turns=(first, Turn("assistant", earlier, context=True), *rest))


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "native", "original", "smolvlm"])
def test_context_is_shown_but_not_trained(name):
    (inputs, encoder), record = family(name), with_history("Green.")
    trained = replace(record, turns=tuple(replace(turn, context=False) for turn in record.turns))
    (piece,), (whole,) = (encoder.tokenize("", each, random.Random(0)) for each in (record, trained))
    assert piece.ids.tolist() == whole.ids.tolist()
    end = inputs.tokenizer.decode(encoder.stop_ids[:1])
    assert inputs.tokenizer.decode(piece.ids[piece.labelled]).strip() == f"Red.{end}"
    with pytest.raises(Skip, match="only context"):
        encoder.tokenize("", replace(record, turns=record.turns[:2]), random.Random(0))


def test_verify_expects_no_labels_on_context():
    config = parse_config([f"model.path={tiny_folder()}"])
    members = {"image0": encoded(picture(56, 56))}
    record = with_history("Green.", IMAGE)
    rows = [StoredRow("", replace(record, images=record.images * 2), members)]
    report = compare_inputs(ChatTask(open_start(config), config), rows)
    assert (report.compared, report.differences, report.notes) == (1, [], {})


def encoder_with(template):
    inputs = tiny_inputs()
    inputs.chat_template = template
    return ChatTaskEncoder(inputs, 99)


@pytest.mark.parametrize(
    ("template", "turns", "reason", "detail"),
    [
        (FIRST_SYSTEM, [*ASKED, ("system", "s"), *ASKED], "dropped_by_template", "reorders text"),
        (USERS_MEDIA, [("system", IMAGE), *ASKED], "dropped_by_template", "0 placeholders for the 1 in system"),
        (USERS_MEDIA, [("user", "?"), ("assistant", IMAGE)], "dropped_by_template", "in assistant turns"),
        (ALTERNATING, [("user", "!"), *ASKED], "refused_by_template", "roles must alternate"),
        ("{% set _ = 1 / (messages | length - 4) %}" + CHAT_TEMPLATE, ASKED * 2, "refused_by_template", "by zero"),
        (NO_MEDIA, [("user", IMAGE), ("assistant", "a")], "bad_template", "about an image.*" + BLAME),
        (NO_ROLES, ASKED, "bad_template", BLAME),
        (TEXT_ONLY, ASKED, "bad_template", BLAME),
        (None, ASKED, "bad_template", BLAME),
        ("{% for", ASKED, "bad_template", BLAME),
        (CHAT_TEMPLATE.replace("<|im_end|>", ""), ASKED * 2, "bad_template", "without a special token"),
        ("{{ ''.__class__.__mro__ }}" + CHAT_TEMPLATE, ASKED, "bad_template", "unsafe"),
    ],
    ids=range(12),
)
def test_the_row_or_the_template_is_blamed(template, turns, reason, detail):
    record = chat(*turns, sizes=[(56, 56) for turn in turns if IMAGE in turn])
    with pytest.raises(Skip, match=detail) as raised:
        encoder_with(template).tokenize("key", record, random.Random(0))
    assert raised.value.reason == reason


def model_with(folder, template):
    return patch(shutil.copytree(tiny_folder(), folder / "model"), {"chat_template.json": {"chat_template": template}})


def test_a_late_system_turn_costs_only_its_row(tmp_path):
    late = {"messages": [*exchange("?", "a")["messages"], {"role": "system", "content": "s"}]}
    late["messages"] += exchange("?", "b")["messages"]
    shards, model = shard(tmp_path, [exchange("?", "a"), late, exchange("?", "c")]), model_with(tmp_path, FIRST_SYSTEM)
    batches, encoder = both_routes(shards, model)
    assert (len(batches), encoder.skipped) == (2, {"dropped_by_template/text": 1})
    with pytest.raises(UserError, match=r"rows.json row 2 .*Put the system turn first"):
        list(open_loader(shards, model, repeat=False, max_skipped=0))


class Failing(ChatTaskEncoder):
    error = KeyError("x")

    def tokenize(self, key, record, rng):
        if record.row == 1:
            raise self.error
        return [replace(piece, shrunk=record.row == 2) for piece in super().tokenize(key, record, rng)]

    def add_pixels(self, piece, members):
        if piece.shrunk:
            raise UserError("Not this one.")
        return super().add_pixels(piece, members)


def test_an_encoders_failure_costs_only_its_row_unless_it_is_the_machines(tmp_path):
    encoder = Failing(tiny_inputs(), 99)
    assert len(list(train_loader(shard(tmp_path, [exchange("?", "a")] * 3), encoder, repeat=False))) == 1
    jobs = RowJobs(ListDataset([replace(chat(*ASKED), row=row) for row in (1, 2, 3)]), encoder, seed=0, shuffle=False)
    ours = BatchLoader(jobs, batch_size=1, workers=0, repeat=False, max_skipped=0.05)
    assert len(list(ours)) == 1
    assert ours.skipped == encoder.skipped == {"encoding_failed/text": 2}
    encoder.error = MemoryError()
    with pytest.raises(MemoryError):
        list(ours)


def test_a_faulty_template_stops_only_the_runs_that_need_it(tmp_path, monkeypatch):
    model, documents = model_with(tmp_path, NO_ROLES), [{"text": "Some words."}] * 40
    mixed = shard(tmp_path / "mixed", [*documents, exchange("?", "a")])
    with pytest.raises(UserError, match=BLAME):
        api.dry_run(run_settings(model, mixed, tmp_path / "run"))
    with pytest.raises(UserError, match=BLAME):
        open_loader(mixed, model)
    assert "skip 0 samples" in api.dry_run(run_settings(model, shard(tmp_path, documents), tmp_path / "run"))

    for module in (encoder_module, energon):  # so that the conversation comes too late to be tried
        monkeypatch.setattr(module, "MIN_SAMPLES_JUDGED", 0)
    assert both_routes(mixed, model)[1].skipped == {"bad_template/text": 1}


def test_a_template_without_media_still_serves_text():
    encoder, text = encoder_with(NO_MEDIA), chat(*ASKED)
    encoder.check_template(lambda: ListDataset([text]))
    assert encoder.tokenize("", text, random.Random(0))[0].labelled.sum() == 2
    with pytest.raises(UserError, match=BLAME):
        encoder.check_template(lambda: ListDataset([text, with_history("Green.")]))
