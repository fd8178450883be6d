"""The one list of what is built in. It makes the same calls as a plugin, and imports nothing heavy."""

from importlib import import_module

from megatron_patch.families.internvl.keys import InternVLKeys, TileKeys
from megatron_patch.registry import (
    REFUSED_TYPES,
    register_callback,
    register_dialect,
    register_family,
    register_metric,
    register_task,
)

register_task(
    "chat",
    "megatron_patch.tasks.chat.task:ChatTask",
    extends=None,
    viewer="megatron_patch.inspection.chat:ChatViewer",
    demo="megatron_patch.demo.chat:run_demo",
)

register_family("qwen2_vl", "megatron_patch.families.qwen2_vl.family:Qwen2VL")
register_family("qwen2_5_vl", "megatron_patch.families.qwen2_vl.family:Qwen25VL")
register_family("qwen3_vl", "megatron_patch.families.qwen3_vl.family:Qwen3VL")
register_family("qwen3_vl_moe", "megatron_patch.families.qwen3_vl.family:Qwen3VLMoe")
register_family("qwen3_5", "megatron_patch.families.qwen3_5.family:Qwen35")
register_family("qwen3_5_moe", "megatron_patch.families.qwen3_5.family:Qwen35Moe")
register_family("internvl", "megatron_patch.families.internvl.family:InternVL", keys=[InternVLKeys, TileKeys])
register_family("internvl_chat", "megatron_patch.families.internvl.family:InternVL", keys=[InternVLKeys, TileKeys])
register_family("idefics3", "megatron_patch.families.smolvlm.family:SmolVLM")
register_family("smolvlm", "megatron_patch.families.smolvlm.family:SmolVLM")
for name in ("qwen4", "qwen4_moe", "qwen4_exp"):
    REFUSED_TYPES[name] = (
        "its layers mix four residual streams, and its attention reads only the tokens that an indexer picks. "
        "megatron-patch has neither. Use a model of type qwen3_5 or qwen3_5_moe, such as Qwen3.5 or Qwen3.6."
    )

import_module("megatron_patch.region_data.plugin")  # the next two train on its records
import_module("megatron_patch.regions.plugin")
import_module("megatron_patch.search.plugin")

# The last is asked first.
for name in ("text", "parallel_lists", "matched_sentences", "captions", "instruction", "vqa", "conversation"):
    register_dialect(name, f"megatron_patch.data.sources.dialects:{name.upper()}")
import_module("megatron_patch.preference.plugin")  # its rows have the fields of those too

for name, function, title in (
    ("exact_match", "matching:exact_match", "Exact match"),
    ("normalized_match", "matching:normalized_match", "Normalized match"),
    ("vqa_accuracy", "matching:challenge_accuracy", "VQA accuracy"),
    ("anls", "matching:anls", "ANLS"),
    ("relaxed_accuracy", "matching:relaxed_accuracy", "Relaxed accuracy"),
    ("choice", "choices:choice_accuracy", "Choice accuracy"),
    ("box_iou", "scoring:box_iou", "Box IoU"),
    ("box_accuracy", "scoring:box_accuracy", "Boxes above IoU 0.5"),
    ("call_match", "scoring:call_match", "Same tool calls"),
    ("cider_d", "metrics:CIDER_D", "CIDEr-D"),
    *((f"bleu_{order}", f"metrics:BLEU_{order}", f"BLEU-{order}") for order in (1, 2, 3, 4)),
    ("rouge_l", "metrics:ROUGE_L", "ROUGE-L"),
):
    register_metric(name, f"megatron_patch.inference.{function}", title=title)

register_callback("patience", "megatron_patch.training.patience:Patience")
register_callback("tensorboard", "megatron_patch.training.callbacks:TensorBoard")
register_callback("wandb", "megatron_patch.training.callbacks:WeightsAndBiases")
