"""A chat model as transformers runs it."""

import copy
from typing import Any

import torch
import transformers

from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.models.conversion import huggingface_tensors, in_format, rules_of
from megatron_patch.models.source import ModelSource
from megatron_patch.models.weights import StoredWeights


def load_pretrained(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    """With any adapter merged, and without a task's attachment. transformers reads the files itself where it can."""
    model = _load(in_format(source, "transformers", in_memory=True), dtype)
    return source.location.family.adapt(model).to(device)


def own_files(source: ModelSource) -> SafetensorsFolder | None:
    """The tensor files that hold the model just as it is, if there are any."""
    folder = source.weights.folder if isinstance(source.weights, StoredWeights) else None
    return folder if isinstance(folder, SafetensorsFolder) and folder.path == source.location.folder else None


def _load(source: ModelSource, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(source.config)]
    options = {"config": copy.deepcopy(source.config), "dtype": dtype}
    if (folder := own_files(source)) and not folder.lacks_index:
        return model_class.from_pretrained(folder.path, **options)
    state = dict(huggingface_tensors(source, str(dtype).removeprefix("torch."), rules_of(source, attached=False)))
    model, report = model_class.from_pretrained(None, state_dict=state, output_loading_info=True, **options)
    assert not report["missing_keys"], f"transformers found no value for {report['missing_keys']}"
    if (source.location.files / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.location.files)
    return model
