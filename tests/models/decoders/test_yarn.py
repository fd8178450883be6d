"""YaRN in whole models, in each way that a config.json can ask for it."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.families.internvl.styles import chat_template
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.start import open_model
from tests.support import read_tensors, train

YARN = {"factor": 4.0, "original_max_position_embeddings": 16}  # the probe's rows are several times as long


def with_yarn(source, folder, key="rope_scaling", spelling="type", nest=False):
    shutil.copytree(source, folder)
    if nest:
        AutoConfig.from_pretrained(folder).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config") or config.get("llm_config") or config
    own = (text.pop("rope_scaling", None) or {}) | (text.pop("rope_parameters", None) or {})
    text[key] = {name: value for name, value in own.items() if "type" not in name} | YARN | {spelling: "yarn"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def scaling_of(folder):
    return as_exported(open_model(str(folder))).architecture.decoder.rope_scaling


@pytest.mark.parametrize(
    ("family", "context", "spelling"),
    [
        ("qwen2_vl", 1, {}),
        ("qwen2_5_vl", 2, {"key": "rope_parameters", "spelling": "rope_type", "nest": True}),
        ("qwen3_vl", 2, {"spelling": "rope_type"}),
    ],
)
def test_loss_and_gradients_match_with_three_position_axes(noisy_models, tmp_path, family, context, spelling):
    model = with_yarn(noisy_models(family), tmp_path / "model", **spelling)
    assert scaling_of(model).kind == "yarn"
    config = parse_config([f"model.path={model}", "runtime.device=cpu", f"parallel.context={context}"])
    errors = api.verify(config, context).errors
    assert errors.gradients.keys() == read_tensors(model).keys()
    assert errors.worst < 1e-5, errors


@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl", "internvl_chat", "smolvlm"])
def test_every_spelling_means_the_same(noisy_models, tmp_path, family):
    old = scaling_of(with_yarn(noisy_models(family), tmp_path / "old"))
    assert old.kind == "yarn" and old.magnitude == pytest.approx(1 + 0.1 * torch.tensor(4.0).log().item())
    assert scaling_of(with_yarn(noisy_models(family), tmp_path / "new", "rope_parameters", "rope_type")) == old


def test_exports_keep_it(noisy_models, chat_shards, tmp_path):
    qwen = with_yarn(noisy_models("qwen2_vl"), tmp_path / "qwen")
    train(qwen, chat_shards, tmp_path / "run", "train.steps=1 train.global_batch_size=2")
    assert scaling_of(tmp_path / "run/hf") == scaling_of(qwen)

    internvl = with_yarn(noisy_models("internvl"), tmp_path / "internvl")
    (internvl / "chat_template.jinja").write_text(chat_template("internvl2_5"))  # one that the other format has
    api.convert(str(internvl), tmp_path / "original", format="original")
    api.convert(str(tmp_path / "original"), tmp_path / "back", format="transformers")
    assert scaling_of(tmp_path / "original") == scaling_of(tmp_path / "back") == scaling_of(internvl)
