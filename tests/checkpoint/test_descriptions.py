import json
import shutil

import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer

from megatron_patch import UserError, api
from megatron_patch.checkpoint.descriptions import copy_descriptions, left_out, overlay_descriptions
from tests.support import edit_json, rewrite_tensors

STRAYS = ("README.md", "args.json", "license_plates.txt", "my_tokens.json", "rows.jsonl", "search.json", "train.py")


@pytest.fixture
def base(noisy_models, tmp_path):
    return shutil.copytree(noisy_models("qwen2_5_vl"), tmp_path / "base")


def names(folder):
    return {file.name for file in folder.iterdir()}


def saved_anew(folder):
    """As transformers 5 saves a processor, with nothing left of the earlier files."""
    processor = AutoProcessor.from_pretrained(folder)
    for file in (*folder.glob("*processor*"), *folder.glob("chat_template.*")):
        file.unlink()
    processor.save_pretrained(folder)


def test_only_what_the_model_needs_is_copied(base, tmp_path):
    code = {"modeling.py": "from .layers import A", "layers.py": "from .modeling import B\nfrom .gone import C"}
    for name, text in (code | {"words.py": "", "LICENSE": "Apache", "NOTICE.txt": "Ours"}).items():
        (base / name).write_text(text)
    edit_json(base / "config.json", llm_config={"auto_map": {"AutoModel": "some/repository--modeling.Model"}})
    edit_json(base / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Tokenizer", None]})
    needed = names(base) - {"model.safetensors"}
    for name in (*STRAYS, ".env"):
        (base / name).write_text("{}")
    (base / "wandb").mkdir()
    copy_descriptions(base, tmp_path / "copy", {})
    assert names(tmp_path / "copy") == needed
    assert all((tmp_path / "copy" / name).read_bytes() == (base / name).read_bytes() for name in needed)
    assert left_out(base) == [*STRAYS, "wandb/"]


@pytest.mark.parametrize("new_base", [False, True])
@pytest.mark.parametrize("holder", ["processor", "chat_template.json", "tokenizer_config.json"])
def test_an_adapters_template_replaces_the_bases_in_every_file(base, tmp_path, holder, new_base):
    if new_base:
        saved_anew(base)
    (adapter := tmp_path / "adapter").mkdir()
    processor = AutoProcessor.from_pretrained(base)
    processor.chat_template = template = "Changed. " + processor.chat_template
    if holder == "processor":
        processor.save_pretrained(adapter)
    else:
        stored = json.loads((base / holder).read_text()) if (base / holder).exists() else {}
        (adapter / holder).write_text(json.dumps(stored | {"chat_template": template}))
    overlay_descriptions(base, adapter, both := tmp_path / "both")
    assert AutoProcessor.from_pretrained(both).chat_template == template
    assert AutoTokenizer.from_pretrained(both).chat_template in (template, None)


def test_a_tokenizer_saved_unchanged_leaves_the_processors_template(base, tmp_path):
    edit_json(base / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "adapter")
    overlay_descriptions(base, tmp_path / "adapter", both := tmp_path / "both")
    assert AutoProcessor.from_pretrained(both).chat_template == AutoProcessor.from_pretrained(base).chat_template


@pytest.mark.parametrize("newer", ["base", "adapter"])
def test_an_adapters_processor_replaces_the_bases_in_every_file(base, tmp_path, newer):
    adapter = shutil.copytree(base, tmp_path / "adapter")
    edit_json(adapter / "preprocessor_config.json", max_pixels=12544)
    saved_anew(tmp_path / newer)
    overlay_descriptions(base, adapter, both := tmp_path / "both")
    for _ in range(2):  # the second time, from the files that the nested one outranks
        assert AutoProcessor.from_pretrained(both).image_processor.size["longest_edge"] == 12544
        (both / "processor_config.json").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (torch.nan, {}, "k_proj.weight .*NaN or infinite"),
        (-torch.inf, {"format": "transformers"}, "k_proj.weight holds NaN or infinite"),
        (1e5, {"format": "transformers", "dtype": "float16"}, "k_proj.weight .* float16 cannot hold"),
    ],
)
def test_nothing_that_is_not_finite_is_written(base, tmp_path, value, options, message):
    def spoil(tensors):
        tensors["model.layers.2.self_attn.k_proj.weight"][3, 5] = value
        return tensors

    rewrite_tensors(base, spoil)
    with pytest.raises(UserError, match=message):
        api.convert(str(base), tmp_path / "out", **options)
    assert names(tmp_path) == {"base"}
