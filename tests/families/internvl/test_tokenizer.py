"""Tokenizers that ship as a sentencepiece model with code of their own, against sentencepiece itself."""

import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
from functools import cache

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2
from transformers import AutoTokenizer

from megatron_patch import api
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.tokenizer import load_tokenizer
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.verification.rows import WORDS
from tests.data.families import family_folder, inputs_of, patch
from tests.data.samples import IMAGE, chat

PICTURE_TOKENS = ["<img>", "</img>", "<IMG_CONTEXT>"]
FRAGMENTS = [*WORDS, " ", "  ", "\n", "\n\n", "\t", "猫", "🐈", "e\u0301", "12", "."]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def trained(folder, **options):
    rng, file = random.Random(0), io.BytesIO()
    sentences = (" ".join(rng.choices(WORDS, k=9)) + ".  " for _ in range(200))
    lossless = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    settings = {"model_type": "bpe", "vocab_size": 360, "minloglevel": 2, "num_threads": 1, **lossless, **options}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **settings)
    folder.mkdir()
    shutil.copy(family_folder("original") / "config.json", folder)
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    model = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())
    model.normalizer_spec.add_dummy_prefix = False  # text after a token gets no space in front
    return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())


@cache
def checkpoint(style):
    """InternLM2 renames unused pieces, and Phi-3's role tokens swallow the whitespace after them."""
    folder = family_folder("original").with_name(style)
    if style == "internlm2-chat":
        reference = trained(folder, add_dummy_prefix=False, user_defined_symbols=["[UNUSED_0]", "[UNUSED_1]", "\n\n"])
        added = {"<|im_start|>": 3, "<|im_end|>": 4} | {token: 360 + n for n, token in enumerate(PICTURE_TOKENS)}
        settings = {"tokenizer_class": "InternLM2Tokenizer", "auto_map": {"AutoTokenizer": ["custom.A", None]}}
    else:
        reference = trained(folder)
        names = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>", *PICTURE_TOKENS]
        added = {token: 360 + number for number, token in enumerate(names)}
        settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    rstrip = {token: style == "phi3-chat" and "|" in token for token in added}
    listed = {number: {"content": token, "special": True, "rstrip": rstrip[token]} for token, number in added.items()}
    patch(
        folder,
        {"config.json": {"template": style}, "tokenizer_config.json": settings | {"added_tokens_decoder": listed}},
    )
    inputs = inputs_of(folder)
    assert not (folder / "ran").exists()
    return folder, reference, added, inputs, ChatTaskEncoder(inputs, 4096)


@pytest.mark.parametrize("style", ["internlm2-chat", "phi3-chat"])
@given(texts, texts)
def test_ids_equal_sentencepieces(style, question, answer):
    _, reference, added, inputs, encoder = checkpoint(style)
    record = chat(("system", "s"), ("user", IMAGE, "\n" + question), ("assistant", answer), sizes=[(56, 56)])
    (piece,) = encoder.tokenize("key", record, random.Random(0))

    question = f"<img>{'<IMG_CONTEXT>' * 4}</img>\n{question}"
    if style == "phi3-chat":
        text = f"<|system|>s<|end|><|user|>{question}<|end|><|assistant|>{answer.lstrip()}<|end|>"
    else:
        turns = {"system": "s", "user": question.strip(), "assistant": answer.strip()}
        text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>" for role, content in turns.items())
    runs = re.split(f"({'|'.join(map(re.escape, added))})", text)
    assert piece.ids.tolist() == [
        1,
        *(i for run in runs for i in ([added[run]] if run in added else reference.encode(run))),
    ]
    assert inputs.tokenizer.decode(piece.ids[piece.labelled]).strip().removesuffix(
        text[text.rindex("<") :]
    ).strip() == (answer.strip())


@pytest.mark.parametrize("style", ["internlm2-chat", "phi3-chat"])
def test_the_saved_tokenizer_is_the_same_and_control_tokens_are_spelled_out(tmp_path, style):
    _, _, added, inputs, encoder = checkpoint(style)
    text = "the bird" + " red\n".join(added)
    inputs.tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.encode(text) == inputs.tokenizer.encode(text) and saved.encode(text)[0] == 1
    (piece,) = encoder.tokenize("key", chat(("assistant", text), kind="document"), random.Random(0))
    assert inputs.tokenizer.decode(piece.ids).replace("<s> ", "<s>") == f"<s>{text}</s>"
    assert set(piece.ids).isdisjoint(added.values())


def test_a_new_token_is_one_token_and_damaged_files_are_refused(tmp_path):
    folder = shutil.copytree(checkpoint("internlm2-chat")[0], tmp_path / "model")
    (folder / "added_tokens.json").write_text(json.dumps({"[LOC]": 363}))
    record = chat(("user", "?"), ("assistant", "[LOC]"))
    (piece,) = ChatTaskEncoder(inputs_of(folder), 999).tokenize("key", record, random.Random(0))
    assert piece.ids[piece.labelled].tolist() == [363, 4]
    with pytest.raises(UserError, match=r"lacks <\|assistant\|>"):
        inputs_of(folder, conversation_style="phi3-chat")
    with pytest.raises(UserError, match="has the id 999"):
        load_tokenizer(patch(folder, {"added_tokens.json": {"[LOC]": 999}}))
    with pytest.raises(UserError, match="not a sentencepiece model"):
        load_tokenizer(patch(folder, {"tokenizer.model": "version https://git-lfs"}))


ENCODE = """
import json, sys, transformers
encoded = []
for folder in sys.argv[1:]:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    turns = [{"role": "user", "content": [{"type": "text", "text": "the red bird"}]}]
    inputs = processor(text=processor.apply_chat_template(turns, add_generation_prompt=True), return_tensors="pt")
    transformers.AutoModelForImageTextToText.from_pretrained(folder).generate(**inputs, max_new_tokens=1)
    encoded.append(inputs["input_ids"][0].tolist())
print(json.dumps(encoded))
"""


@pytest.mark.parametrize("version", ["installed", pytest.param("4.57", marks=pytest.mark.slow)])
def test_converted_checkpoints_encode_a_prompt_as_training_does(noisy_models, tmp_path, version, monkeypatch, capsys):
    expected, folders = [], []
    for style, language in (("internlm2-chat", "internlm2"), ("phi3-chat", "phi3")):
        source, *_, encoder = checkpoint(style)
        model = noisy_models("internvl_chat", language=language, vocab_size=367, bos_token_id=1)
        shutil.copytree(source, folder := tmp_path / style)
        for name in ("config.json", "model.safetensors"):
            shutil.copy(model / name, folder)
        patch(folder, {"config.json": {"template": style}})
        api.convert(str(folder), tmp_path / f"{style}-hf", format="transformers")
        folders.append(str(tmp_path / f"{style}-hf"))
        record = chat(("user", "the red bird"), ("assistant", "sits"))
        expected.append(encoder.prompt("key", record).ids.tolist())
        assert expected[-1].count(1) == 1, "one BOS"
        assert (
            ChatTaskEncoder(inputs_of(tmp_path / f"{style}-hf"), 4096).prompt("key", record).ids.tolist()
            == expected[-1]
        )
        api.convert(folders[-1], tmp_path / f"{style}-again", format="original")
        assert load_tokenizer(tmp_path / f"{style}-again").encode("") == [1]
    if version == "installed":
        monkeypatch.setattr(sys, "argv", ["", *folders])
        exec(ENCODE, {})
        printed = capsys.readouterr().out
    else:
        older = os.environ.get("MEGATRON_PATCH_TRANSFORMERS4") or pytest.skip("`make test-slow` sets it up")
        command = [sys.executable, "-c", ENCODE, *folders]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": older}, text=True, timeout=200)
    assert json.loads(printed.splitlines()[-1]) == expected
