"""From annotations to exports, with the released 4B model's files around small layers."""

import json
import random
import shutil

import peft
import pytest
import torch
import transformers

from megatron_patch import api, open_loader
from megatron_patch.data.record import Record, Turn
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.demo.tiny import write_random_weights
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from tests.data.families import inputs_of
from tests.support import read_tensors, train

pytestmark = pytest.mark.slow

KEYS = "data.max_pixels=16384 data.video_max_frames=4 data.seq_length=512 train.global_batch_size=2"
KEYS += " optimizer.lr=3e-3 optimizer.schedule=constant"


@pytest.fixture(scope="module")
def release(fixtures, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("release"), fixtures / "models"
    config = json.loads((models / "Qwen3-VL-4B-Instruct/config.json").read_text())
    sizes = {"hidden_size": 32, "intermediate_size": 44}
    config["text_config"] |= sizes | {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    tower = {"out_hidden_size": 32, "num_heads": 2, "depth": 4, "deepstack_visual_indexes": [0, 1, 2]}
    config["vision_config"] |= sizes | tower
    write_random_weights(folder, config)
    vocabulary = [models / "Qwen2-VL-2B-Instruct" / name for name in ("vocab.json", "merges.txt")]
    for file in (*vocabulary, *(models / "Qwen3-VL-4B-Instruct").iterdir()):
        if file.name != "config.json":
            shutil.copyfile(file, folder / file.name)
    return folder


@pytest.fixture(scope="module")
def shards(fixtures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "shards"
    write_dataset(sorted((fixtures / "data/llama-factory").glob("*.json")), folder, workers=0, progress=False)
    return folder


def test_a_run_resumes_in_another_layout(release, shards, tmp_path):
    unbroken = train(release, shards, tmp_path / "whole", f"{KEYS} train.steps=4")
    layout = "parallel.tensor=2 parallel.sequence=true parallel.pipeline=2 parallel.stage_layers=[1,3]"
    train(release, shards, tmp_path / "run", f"{KEYS} train.steps=2 {layout}", 4)
    resumed = train(
        release, shards, tmp_path / "run", f"{KEYS} train.steps=4 parallel.tensor=2 parallel.vision=data", 2
    )
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in resumed] == pytest.approx([line[name] for line in unbroken], rel=1e-5)
    assert read_tensors(tmp_path / "run/hf").keys() == read_tensors(release).keys()


def test_an_adapter_on_every_part_equals_its_merged_model(release, shards, tmp_path):
    train(release, shards, tmp_path / "run", f"{KEYS} train.steps=2 lora.rank=4 lora.targets=[all-linear]")
    api.convert(str(tmp_path / "run"), tmp_path / "merged", dtype="float32")
    (batch,) = open_loader(shards, tmp_path / "merged", batch_size=9, repeat=False)
    arguments = batch.to_transformers() | {"labels": None, "logits_to_keep": 20}
    base, merged = (
        transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        for folder in (release, tmp_path / "merged")
    )
    with torch.no_grad():
        before, after = base(**arguments).logits, merged(**arguments).logits
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter")(**arguments).logits
    assert (after - adapted).abs().max() < 1e-5 * adapted.abs().max() < 1e-3 * (after - before).abs().max()


def test_the_instruct_template_trains_a_think_block_and_counts_separate_reasoning(release):
    inputs, block = inputs_of(release), "<think>\nhmm\n</think>\n\na"
    turns = (Turn("user", ("?",)), Turn("assistant", (block,)), Turn("user", ("?",)), Turn("assistant", ("b",), "oh"))
    record = Record("id", "test.json", 1, "chat", turns)
    (piece,) = ChatTaskEncoder(inputs, 512).tokenize("key", record, random.Random(0))
    assert inputs.tokenizer.decode(piece.ids[piece.labelled]) == f"{block}<|im_end|>b<|im_end|>"
    assert piece.ids[piece.labelled][0] == inputs.tokenizer.convert_tokens_to_ids("<think>")
    assert piece.counts == {"stripped_reasoning": 1}
