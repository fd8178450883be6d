"""Long texts get the ids that the tokenizer gives them whole, without it ever seeing them whole."""

import random
import time

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from megatron_patch.data.skips import Skip
from megatron_patch.tasks.chat import tokens
from tests.data.samples import chat, tiny_encoder, tiny_inputs

PIECES = [
    *["the", "a", "of", "tokens", "isn't", "...", "12", "7", "猫", "図書館", "🦜", "é", "한", "<think>"],
    " ",
    " ",
    "\n",
    "\r\n",
]


def mixed_text(seed):
    """Words and runs of one piece, some of which are longer than a window."""
    chance = random.Random(seed)
    runs = [chance.choice(PIECES) * chance.choices([1, 3, 90, 2500], [300, 30, 3, 1])[0] for _ in range(2000)]
    return "".join(runs) + " ".join(chance.choices(PIECES, k=20_000)) + "x\n" + " " * 5000 + "\nx"


def trained(model, trainer, **parts):
    tokenizer = Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    chance = random.Random(0)
    tokenizer.train_from_iterator(["".join(chance.choices(PIECES, k=30)) for _ in range(200)], trainer)
    return tokenizer


@pytest.fixture(scope="module", params=["qwen", "no words", "unigram"])
def tokenizer(request):
    if request.param == "qwen":
        folder = request.getfixturevalue("fixtures") / "models/Qwen2-VL-2B-Instruct"
        return AutoTokenizer.from_pretrained(folder).backend_tokenizer
    if request.param == "no words":  # as Llama 2's, which also puts a space before whatever it is given
        spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        return trained(models.BPE(), trainers.BpeTrainer(vocab_size=300, show_progress=False), normalizer=spaces)
    trainer = trainers.UnigramTrainer(vocab_size=100, special_tokens=["<unk>"], unk_token="<unk>", show_progress=False)
    return trained(models.Unigram(), trainer, pre_tokenizer=pre_tokenizers.Metaspace())


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(tokens, "WINDOW", 2048)
    monkeypatch.setattr(tokens, "OVERLAP", 768)


@pytest.mark.parametrize("seed", range(3))
def test_windows_give_the_ids_and_offsets_of_the_whole_text(tokenizer, small_windows, seed):
    text = mixed_text(seed)
    whole = tokenizer.encode(text, add_special_tokens=False)
    parts = list(tokens.encode_in_windows(tokenizer, tokenizer, text))
    assert len(parts) > 3
    assert [token for ids, _ in parts for token in ids] == whole.ids
    assert [span for _, offsets in parts for span in offsets] == whole.offsets


def test_a_long_answer_that_fits_keeps_its_labels(small_windows):
    question, answer = "Why? " * 1000, "Because. " * 1000
    record = chat(("user", question), ("assistant", answer))
    (piece,) = tiny_encoder(2**14).tokenize("key", record, random.Random(0))
    decode = tiny_inputs().tokenizer.decode
    assert decode(piece.ids[piece.labelled]) == answer + "<|im_end|>" and question in decode(piece.ids)


def test_a_huge_answer_is_skipped_before_most_of_it_is_read(monkeypatch):
    sizes, begin = [], tokens._Window.__init__
    monkeypatch.setattr(tokens._Window, "__init__", lambda *given: sizes.append(given[-1]) or begin(*given))
    with pytest.raises(Skip, match="it needs at least") as caught:
        tiny_encoder().tokenize("key", chat(("user", "Q"), ("assistant", "word " * 2**21)), random.Random(0))
    assert caught.value.reason == "too_long" and sum(sizes) < 2**20


def test_turns_cost_linear_time():
    def seconds_per_turn(turns):
        record, began = chat(*[("user", "Q"), ("assistant", "A")] * (turns // 2)), time.process_time()
        tiny_encoder(2**20).tokenize("key", record, random.Random(0))
        return (time.process_time() - began) / turns

    seconds_per_turn(2)
    assert seconds_per_turn(12_000) < 3 * seconds_per_turn(600)
