"""From a pair's record to what the model computes."""

import json
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.attention.bias

from megatron_patch import UserError
from megatron_patch.config.parse import parse_config
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.data.skips import Skip
from megatron_patch.models.common import attention
from megatron_patch.models.common.frames import RepeatedFrames
from megatron_patch.models.start import open_start
from megatron_patch.preference.keys import PreferenceKeys
from megatron_patch.preference.losses import Answers, PairLoss
from megatron_patch.preference.records import Branch, Pair
from megatron_patch.tasks.base import make_task
from tests.preference import peers
from tests.support import gradients

MEMBERS = {name: torch.full((3, 280, 280), level, dtype=torch.uint8) for level, name in enumerate("ab")}


def record(chosen="yes", rejected="no", rejected_image=0, margin=None):
    branches = (Branch((Turn("assistant", (text,)),), (n,)) for text, n in ((chosen, 0), (rejected, rejected_image)))
    images = tuple(ImageEntry(name, 280, 280) for name in MEMBERS)
    question = Turn("user", (Slot("image"), "Is it?"))
    return Record("1", "file", 1, "pair", (question,), images, payload=Pair(*branches, margin))


@pytest.fixture(scope="module")
def task_for(noisy_models):
    def build(settings="", family="qwen2_5_vl"):
        config = parse_config([f"model.path={noisy_models(family)}", "train.task=preference", *settings.split()])
        return make_task(open_start(config), config)

    return build


def encode(task, record):
    encoder = task.encoder(training=True)
    (pair,) = encoder.tokenize("", record, random.Random(0))
    rows = [encoder.pack_selected_samples(some) for some in ([], [encoder.add_pixels(pair, MEMBERS)])]
    return pair, task.micro_batch(encoder.collate(rows))  # after the filler of a row that failed to decode


@pytest.mark.parametrize(
    ("settings", "family", "shares"),
    [("", "qwen2_5_vl", True), ("parallel.context=2", "qwen2_5_vl", False), ("", "qwen3_5", False)],
)
def test_an_image_is_sent_once_and_a_prompt_where_it_can_be(task_for, settings, family, shares):
    pair, micro_batch = encode(task_for(settings, family), record())
    assert len(micro_batch.description.grids["images"]) == 1 and micro_batch.owners == (-1, 0, 0)
    assert micro_batch.tokens - 1 == (pair.length if shares else pair.chosen.length + pair.rejected.length)
    assert pair.length - pair.chosen.length == len("no") + 3  # a copy of the prompt's last token, the end, a newline
    assert micro_batch.description.lengths.tolist() == [[len("yes") + 1, len("no") + 1]]


def test_a_rejected_image_of_the_same_size_is_not_taken_for_the_chosen_one(task_for):
    pair, micro_batch = encode(task_for(), record(rejected="yes", rejected_image=1))
    assert micro_batch.pixels["images"].unique().tolist() == [0, 1]
    assert micro_batch.description.run.prefixes[-1] == pair.shared == pair.chosen.spans[0][0]
    assert micro_batch.description.run.feature_rows.unique().tolist() == list(range(-1, 200))


def test_a_pair_that_does_not_fit_is_shrunk_or_skipped_whole(task_for):
    task, long = task_for("data.seq_length=200"), "n" * 90
    roomy, (tight, micro_batch) = encode(task, record())[0], encode(task, record(rejected=long))
    assert tight.shrunk and not roomy.shrunk and tight.length <= 200
    assert tight.chosen.spans == tight.rejected.spans and tight.media_tokens < roomy.media_tokens
    run = micro_batch.description.run
    assert task.inputs.tokenizer.decode(run.targets[run.targets >= 0]) == f"yes<|im_end|>{long}<|im_end|>"
    assert (run.feature_rows >= 0).sum() * 4 == len(micro_batch.pixels["images"])
    with pytest.raises(Skip, match=r"data\.seq_length is 200"):  # though each conversation would fit by itself
        encode(task, record("y" * 80, "n" * 80))


def test_every_setting_reaches_the_loss_or_is_refused(task_for):
    answers = Answers(torch.tensor([[-2.0, -7]]), torch.tensor([[-3.0, -5]]), torch.tensor([[2, 3]]), torch.zeros(1))
    values = []
    for loss in ("dpo", "hinge", "ipo", "mpo", "simpo", "orpo"):
        own = {
            "mpo": ["mpo_weights=[1,0.2,1]", "mpo_weights=[0.8,1,1]", "mpo_weights=[0.8,0.2,2]"],
            "simpo": ["gamma=0"],
        }
        for setting in (f"loss={loss}", "beta=0.25", *own.get(loss, [])):
            keys = PreferenceKeys.of(parse_config([f"preference.loss={loss}", f"preference.{setting}"]))
            given = answers if keys.has_reference else replace(answers, reference=None)
            values.append(float(sum(PairLoss(keys).sums(given).values())))
        if keys.takes_margins:
            assert PairLoss(keys).of_pairs(replace(given, margins=torch.ones(1))) > PairLoss(keys).of_pairs(given)
    assert len(set(values)) == len(values) == 16
    assert encode(task_for(), record(margin=0.5))[1].description.margins.tolist() == [0.5]
    with pytest.raises(Skip, match="has a margin"):
        encode(task_for("preference.loss=ipo"), record(margin=0.5))
    for setting in ("gamma=1", "mpo_weights=[1,1,1]"):
        with pytest.raises(UserError, match=r"has no effect on preference\.loss=dpo"):
            task_for(f"preference.{setting}")
    with pytest.raises(UserError, match=r"Set train\.task=preference"):
        task_for("train.task=chat preference.beta=0.2")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    write_dataset([peers.write_pairs(folder, rows=4)], folder / "shards", workers=0, progress=False)
    return folder / "shards"


def test_a_frozen_tower_sees_each_image_once_for_reference_and_policy(noisy_models, shards, tmp_path, monkeypatch):
    def noting(self, media, compute, features=RepeatedFrames.features):
        def noted(unseen):
            with (tmp_path / "frames").open("a") as file:
                file.write("." * sum(len(frames.grids) for frames in unseen))
            return compute(unseen)

        return features(self, media, noted)

    monkeypatch.setattr(RepeatedFrames, "features", noting)
    model, keys = noisy_models("qwen2_5_vl"), "train.task=preference model.freeze=[tower] train.global_batch_size=4"
    gradients([f"model.path={model}", f"data.path={shards}", *keys.split()], reference=model)
    assert (tmp_path / "frames").read_text() == "...."


@pytest.mark.slow
def test_the_balance_loss_counts_a_shared_prompt_twice(noisy_models, shards):
    """So that it is the same under context parallelism, which computes both."""
    keys = "train.task=preference preference.loss=simpo train.balance_loss=1 train.global_batch_size=4"
    keys = [f"model.path={noisy_models('qwen3_vl_moe')}", f"data.path={shards}", *keys.split()]
    torch.testing.assert_close(gradients(keys), gradients([*keys, "parallel.context=2"], 2), rtol=1e-4, atol=1e-6)


def test_flash_attention_is_given_each_branchs_keys(monkeypatch):
    def flash(query, key, value, queries, keys, causal):
        spans = zip(query.split(queries.lengths), key.split(keys.lengths), value.split(keys.lengths), strict=True)
        mask = torch.nn.attention.bias.causal_lower_right
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs = [attend(*(each.transpose(0, 1) for each in qkv), mask(*map(len, qkv[:2]))) for qkv in spans]
        return [torch.cat(outputs, dim=1).transpose(0, 1)]

    heads, segments = torch.randn(3, 14, 2, 8), attention.Segments([5, 2, 4, 3], torch.device("cpu"), [0, 3, 0, 1])
    expected = attention.attend(*heads, segments, causal=True)
    monkeypatch.setattr(attention, "can_flash", lambda _: True)
    monkeypatch.setattr(attention, "flash", flash)
    torch.testing.assert_close(attention.attend(*heads, segments, causal=True), expected)


def test_inspect_shows_the_answers_side_by_side(inspect, tmp_path):
    path = peers.write_pairs(tmp_path, rows=1)
    assert "it is a pair, which needs train.task=preference" in inspect(path, "--out chat.html")
    assert "1 sample" in inspect(path, "train.task=preference --out page.html")
    prompt, chosen, rejected = (tmp_path / "page.html").read_text().split("<article>")[1].split("<section>")
    row = json.loads(path.read_text())
    assert prompt.count("<img") == 1 and "Row 0" in prompt and "<mark" not in prompt
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        assert name.title() in side and f">{row[name][0]['content'][0]['text']}</mark>" in side and "<img" not in side
