"""The released models' files around small layers."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models

from megatron_patch.demo.tiny import write_random_weights
from tests.verification.test_parity import verify

pytestmark = pytest.mark.slow


def test_verify_passes_with_the_released_template_processor_and_head_sizes(fixtures, tmp_path):
    release, qwen2 = fixtures / "models/Qwen3.5-0.8B", fixtures / "models/Qwen2-VL-2B-Instruct"
    config = json.loads((release / "config.json").read_text())
    sizes, text = {"hidden_size": 16, "intermediate_size": 24}, config["text_config"]
    text |= sizes | {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4], "num_attention_heads": 2}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config["vision_config"] |= sizes | {"out_hidden_size": 16, "num_heads": 2, "depth": 1}
    write_random_weights(tmp_path, config)
    for file in release.iterdir():
        if file.name != "config.json":
            shutil.copyfile(file, tmp_path / file.name)
    # Qwen2's vocabulary, filled up so that the added tokens keep their ids.
    vocabulary, merges = models.BPE.read_file(str(qwen2 / "vocab.json"), str(qwen2 / "merges.txt"))
    vocabulary |= {f"unused{index}": index for index in range(len(vocabulary), text["eos_token_id"])}
    Tokenizer(models.BPE(vocabulary, merges)).save(str(tmp_path / "tokenizer.json"))
    verdict = verify(tmp_path, "data.max_pixels=65536", 1)
    assert verdict.passed and verdict.inputs.compared == 8, str(verdict)
