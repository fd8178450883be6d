"""Each folder gives the model that transformers and PEFT make of it, or a refusal that names the cause."""

import os

import peft
import pytest
import torch

import megatron_patch
from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.conversion import load_pretrained
from megatron_patch.models.start import open_model, open_start
from tests.models.tuning.folders import REFUSED, SOUND, SOUND_ADAPTERS, SOUND_MODELS, stored_as
from tests.models.tuning.peers import load, logits, relative_error
from tests.support import assert_same_tensors, read_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie|embedding)")


@pytest.fixture(scope="module")
def batch_for(chat_shards):
    batches = {}

    def batch(model):
        if (kind := model.config.model_type) not in batches:
            loader = megatron_patch.open_loader(chat_shards, model.config.name_or_path, batch_size=2, shuffle=False)
            batches[kind] = next(iter(loader))
        return batches[kind]

    return batch


@pytest.mark.parametrize("name", SOUND_ADAPTERS)
def test_our_merge_equals_pefts(noisy_models, batch_for, tmp_path, name):
    theirs = SOUND[name](noisy_models, tmp_path / "adapter")
    api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    ours = load(tmp_path / "merged")
    assert relative_error(logits(ours, batch_for(ours)), logits(theirs, batch_for(ours))) < 1e-5


@pytest.mark.parametrize("name", ["within its base", "vit.safetensors", "rsLoRA with patterns"])
def test_peft_loads_what_we_write_back_on_the_base_that_it_names(noisy_models, batch_for, tmp_path, name, recwarn):
    theirs = SOUND[name](noisy_models, tmp_path / "adapter")
    api.convert(str(tmp_path / "adapter"), tmp_path / "again", adapter=True)
    recwarn.clear()
    base = load(peft.PeftConfig.from_pretrained(tmp_path / "again").base_model_name_or_path)
    ours = peft.PeftModel.from_pretrained(base, tmp_path / "again")
    assert not [warning for warning in recwarn if "peft" in warning.filename]
    assert relative_error(logits(ours, batch_for(base)), logits(theirs, batch_for(base))) < 1e-5


@pytest.mark.parametrize("name", SOUND_MODELS)
def test_weights_are_read_however_they_are_stored(noisy_models, tmp_path, name):
    theirs = SOUND[name](noisy_models, tmp_path / "model")
    api.convert(str(tmp_path / "model"), tmp_path / "again", format="transformers")
    assert_same_tensors(read_tensors(tmp_path / "again"), read_tensors(noisy_models("qwen2_5_vl")))
    served = load_pretrained(as_exported(open_model(str(tmp_path / "model"))), torch.float32, torch.device("cpu"))
    assert_same_tensors(served.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsound_adapter_is_refused_by_name(noisy_models, tmp_path, name):
    build, message = REFUSED[name]
    build(noisy_models, tmp_path / "adapter")
    with pytest.raises(UserError, match=message):
        api.convert(str(tmp_path / "adapter"), tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_verify_and_train_see_an_adapter_within_its_base(noisy_models, tmp_path):
    SOUND["within its base"](noisy_models, folder := tmp_path / "model")
    errors = api.verify(parse_config([f"model.path={folder}", "runtime.device=cpu"]), 1).errors
    assert errors.worst < 1e-5 and len(errors.gradients) == 16
    with pytest.raises(UserError, match=r"model\.language=.* has an adapter_config\.json"):
        open_start(parse_config([f"model.vision={noisy_models('internvl')}", f"model.language={folder}"]))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_unsound_weight_files_are_refused_and_run_no_code(noisy_models, tmp_path):
    stored_as("pytorch_model.bin", shards=2, index=False)(noisy_models, folder := tmp_path / "model")
    last = folder / "pytorch_model-00002-of-00002.bin"
    for spoil, message in [
        (lambda: os.truncate(last, 5000), "Cannot read .*00002.bin"),
        (lambda: torch.save({"weight": MakesFolder(tmp_path / "ran")}, last), "could run code"),
        (lambda: torch.save({"state_dict": {}}, last), "state_dict is no named tensor"),
        (last.unlink, "lacks 1 of the 2 weight files .*00002-of-00002.bin"),
        ((folder / "pytorch_model-00001-of-00003.bin").touch, r"no pytorch_model\.bin\.index\.json"),
    ]:
        spoil()
        with pytest.raises(UserError, match=message):
            as_exported(open_model(str(folder)))
    assert not (tmp_path / "ran").exists()
