"""The locator's tensors, added to those of its chat model."""

from dataclasses import replace
from pathlib import Path

import torch

from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.mapping import Mapping, module_rules
from megatron_patch.models.locator.module import Locator
from megatron_patch.models.locator.shape import FILE, read_shape

NAME = "locator"  #: of the module in the last stage, and the start of its tensors' names


def extend(mapping: Mapping, architecture: Architecture, files: Path) -> Mapping:
    shape = read_shape(files)
    if shape.hidden != architecture.decoder.hidden:
        raise UserError(
            f"{files / FILE} is for a decoder of width {shape.hidden}, but config.json has "
            f"{architecture.decoder.hidden}. Keep a locator with the model that it was trained on."
        )
    with torch.device("meta"):
        rules = list(module_rules(NAME, NAME, Locator(shape)))
    parts = {f"{NAME}.": "locator", f"{NAME}.box_head.": "box_head"}
    frozen: tuple[str, ...] = ()
    if shape.encoder_config:
        parts[f"{NAME}.encoder."] = "owl"
        frozen = ("owl", "box_head")
    return replace(
        mapping, rules=[*mapping.rules, *rules], parts=mapping.parts | parts, frozen=(*mapping.frozen, *frozen)
    )
