"""A tiny GPT-2 and a tiny SAM. There is no pretrained SAM offline, so the demo teaches its own to segment."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, GPT2Config, GPT2Tokenizer, SamConfig, SamImageProcessor, SamModel

from megatron_patch.demo.regions_scenes import Scene

PATCH = 8
LEARNING_RATE, SCENES_PER_STEP = 3e-3, 8


def write_language_model(folder: Path, corpus: Iterable[str], config_class: Any = GPT2Config, **keys: Any) -> Path:
    """Random, with a tokenizer that has the bytes and the words of `corpus`."""
    tokenizer = GPT2Tokenizer().train_new_from_iterator([list(corpus)], vocab_size=1000, show_progress=False)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    # Narrow layers want larger weights.
    config = config_class(vocab_size=len(tokenizer), initializer_range=0.15, **ends, **(sizes | keys))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_sam(side: int, width: int, encoder_layers: int, seed: int = 0) -> Any:
    grid = {"image_size": side, "patch_size": PATCH}
    stack = {"hidden_size": width, "mlp_dim": 2 * width, "num_attention_heads": 2}
    windows = {"window_size": 3, "global_attn_indexes": [encoder_layers - 1]}
    outputs = {"output_channels": width, "num_pos_feats": width // 2}
    config = SamConfig(
        vision_config={**grid, **stack, **windows, **outputs, "num_hidden_layers": encoder_layers},
        prompt_encoder_config={**grid, "hidden_size": width},
        mask_decoder_config={
            **stack,
            "num_hidden_layers": 1,
            "attention_downsample_rate": 1,
            "iou_head_hidden_dim": width,
        },
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        sam = SamModel(config)
        # transformers' own values only wait to be overwritten: some have a spread of 1e-10.
        for module in sam.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        sam.shared_image_embedding.positional_embedding.normal_(std=0.7).requires_grad_(False)
        # Small labels leave the positions in a prompt visible, and a neck without blur keeps each patch's colour.
        for label in (*sam.prompt_encoder.point_embed, sam.prompt_encoder.no_mask_embed):
            label.weight.mul_(0.1)
        torch.nn.init.dirac_(sam.vision_encoder.neck.conv2.weight)
    return sam


def write_sam(sam: Any, folder: Path) -> Path:
    sam.save_pretrained(folder)
    _processor(sam).save_pretrained(folder)
    return folder


def teach_masks(sam: Any, scenes: list[Scene], steps: int, seed: int = 0) -> None:
    """All three masks learn the prompted shape, and the scores learn the masks' IoU.

    Masks alone would teach the encoder to forget colours. So, like the real one, it also learns to restore its input.
    """
    pixels = _processor(sam)([scene.image for scene in scenes], return_tensors="pt")["pixel_values"]
    boxes = torch.tensor([[shape.box for shape in scene.shapes] for scene in scenes], dtype=torch.float32)
    masks = torch.from_numpy(np.array([[shape.mask for shape in scene.shapes] for scene in scenes]))
    generator = torch.Generator().manual_seed(seed)
    to_colours = 0.1 * torch.randn(3, sam.config.vision_config.output_channels, 1, 1, generator=generator)
    weights = [weight for weight in sam.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 10, 1, 3 * (1 - step / steps))
        chosen = torch.randint(len(scenes), (SCENES_PER_STEP,), generator=generator)
        features = sam.vision_encoder(pixels[chosen]).last_hidden_state
        restoring = F.mse_loss(F.conv2d(features, to_colours), F.avg_pool2d(pixels[chosen], PATCH))
        output = sam(image_embeddings=features, input_boxes=boxes[chosen])
        wanted = F.adaptive_avg_pool2d(masks[chosen].float(), output.pred_masks.shape[-1])[:, :, None]
        found, true = output.pred_masks > 0, wanted > 0.5
        iou = (found & true).sum((3, 4)) / (found | true).sum((3, 4)).clamp(min=1)
        loss = F.binary_cross_entropy_with_logits(output.pred_masks, wanted.expand_as(found))
        (loss + 0.1 * (restoring + F.mse_loss(output.iou_scores, iou))).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _processor(sam: Any) -> Any:
    side = sam.config.vision_config.image_size
    return SamImageProcessor(size={"longest_edge": side}, pad_size={"height": side, "width": side})
