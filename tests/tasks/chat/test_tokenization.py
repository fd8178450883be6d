"""Labels, control tokens and documents. The tiny tokenizer has one token per byte."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from megatron_patch.data.record import VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from tests.data.samples import IMAGE, VIDEO, batch_of, chat, encoded, picture, tiny_encoder, tiny_inputs

CONTROL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>"]
FRAGMENTS = [*CONTROL, "<|im_", "end|>", "assistant\n", " ", "\n", "word", "猫", "\ue0000\ue001", "{{ x }}", "<image>"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
parts = st.lists(texts | st.sampled_from([IMAGE, VIDEO]), max_size=4)
sides = st.integers(5, 150)


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_inputs().tokenizer


def spelled(tokenizer, text):
    return tokenizer.encode(text, split_special_tokens=True)


def labels(batch):
    return batch.target[batch.target != -100].tolist()


def with_media(draw, turns, kind="chat"):
    slots = [part for turn in turns for part in turn[1:]]
    sizes = [(draw(sides), draw(sides)) for _ in range(slots.count(IMAGE))]
    counts = [draw(st.integers(1, 5)) for _ in range(slots.count(VIDEO))]
    videos = tuple(VideoEntry(("frame",) * count, False, 60, 90, count, None) for count in counts)
    record = chat(*turns, kind=kind, sizes=sizes, videos=videos)
    members = {image.member: encoded(picture(image.width, image.height)) for image in record.images}
    return record, members | {"frame": encoded(picture(60, 90))}


def assert_placeholders_match_grids(batch, record):
    for mask, grids, patches, entries in (
        (batch.image_input_mask, batch.image_thw_grids, batch.imgs, record.images),
        (batch.video_input_mask, batch.video_thw_grids, batch.videos, record.videos),
    ):
        values, runs = torch.unique_consecutive(mask.flatten(), return_counts=True)
        assert runs[values].tolist() == (grids.prod(1) // 4).tolist()
        assert (len(grids), len(patches)) == (len(entries), 4 * mask.sum())


@given(st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), parts), max_size=4), parts, st.data())
def test_labels_are_the_answers_and_their_end_tokens(tokenizer, earlier, last, data):
    turns = [(role, *content) for role, content in [*earlier, ("assistant", last)]]
    record, members = with_media(data.draw, turns)
    batch = batch_of(tiny_encoder(), record, members)
    answers = ["".join(part for part in turn[1:] if isinstance(part, str)) for turn in turns if turn[0] == "assistant"]
    assert labels(batch) == [i for answer in answers for i in (*spelled(tokenizer, answer), tokenizer.eos_token_id)]
    assert ((batch.target[0, :-1] == batch.text[0, 1:]) | (batch.target[0, :-1] == -100)).all()
    counts = Counter(tokenizer.convert_ids_to_tokens(batch.text[0].tolist()))
    assert (counts["<|im_start|>"], counts["<|im_end|>"], counts["<|endoftext|>"]) == (len(turns), len(turns), 0)
    assert_placeholders_match_grids(batch, record)


@given(st.lists(texts | st.sampled_from([IMAGE, IMAGE, VIDEO]), max_size=10), st.integers(24, 90), st.data())
def test_documents_are_split_without_losing_text_or_cutting_media(tokenizer, content, seq_length, data):
    record, members = with_media(data.draw, [("assistant", "^", *content)], kind="document")
    batch = batch_of(tiny_encoder(seq_length), record, members)
    text = "".join(part for part in content if isinstance(part, str))
    assert labels(batch) == [*spelled(tokenizer, text), tokenizer.convert_tokens_to_ids("<|endoftext|>")]
    assert batch.text.shape[1] <= seq_length
    assert_placeholders_match_grids(batch, record)
    start, end = tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|vision_end|>"])
    assert torch.equal((batch.text == start).sum(1), (batch.text == end).sum(1))


def test_a_caption_stays_with_its_image(tokenizer):
    record = chat(("assistant", IMAGE, "a" * 20, IMAGE, "b" * 20), kind="document", sizes=[(56, 56), (448, 448)])
    batch = batch_of(tiny_encoder(48), record)
    rows = [tokenizer.decode(row[row >= 0]) for row in batch.target]
    assert rows == ["a" * 20, "b" * 20 + "<|endoftext|>"]
    assert batch.image_input_mask.any(1).all()


def test_box_and_added_tokens_stay_tokens_and_the_end_token_may_be_the_padding():
    inputs = tiny_inputs()
    inputs.tokenizer.add_tokens([AddedToken("<plain>"), AddedToken("<|mine|>", special=True)])
    inputs.tokenizer.pad_token = "<|im_end|>"
    tokens = ["<|box_start|>", "<|object_ref_end|>", "<plain>", "<|mine|>"]
    batch = batch_of(ChatTaskEncoder(inputs, 99), chat(("user", "?"), ("assistant", "".join(tokens))))
    assert inputs.tokenizer.convert_ids_to_tokens(labels(batch)) == [*tokens, "<|im_end|>"]


def test_answers_are_drawn_by_weight(tokenizer):
    record = chat(("user", "?"), kind="vqa", answers=("a", "b", "c"), answer_weights=(3, 1, 0))

    def drawn(record):
        pieces = (tiny_encoder().tokenize("key", record, random.Random(seed))[0] for seed in range(400))
        return Counter(tokenizer.decode(piece.ids[piece.labelled][0]) for piece in pieces)

    assert drawn(record) == pytest.approx({"a": 300, "b": 100}, abs=30)
    assert drawn(replace(record, answer_weights=())) == pytest.approx(dict.fromkeys("abc", 133), abs=30)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (chat(("user", "?")), "no_labels"),
        (chat(("user", "?"), kind="vqa"), "no_labels"),
        (chat(("assistant", ""), kind="document"), "no_labels"),
        (chat(("user", "?"), kind="vqa", answers=("a",), answer_weights=(0,)), "bad_record"),
        (chat(("user", IMAGE, IMAGE), ("assistant", "a"), sizes=[(56, 56)]), "media_mismatch"),
        (chat(("user", "\ud83d"), ("assistant", "a")), "bad_text"),
        (chat(("user", IMAGE), ("assistant", "a" * 4090), sizes=[(56, 56)]), "too_long"),
    ],
)
def test_skip_reasons(record, reason):
    with pytest.raises(Skip) as raised:
        tiny_encoder().tokenize("key", record, random.Random(0))
    assert raised.value.reason == reason
