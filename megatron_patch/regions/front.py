"""Everything before the language model, in plain torch: SAM, any other image encoder, the mixer and the projection."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn
from torchvision.ops import roi_align
from transformers import AutoConfig, AutoImageProcessor, AutoModel, SamModel, SamVisionConfig, logging
from transformers.initialization import no_init_weights
from transformers.models.sam.modeling_sam import SamTwoWayTransformer, SamVisionNeck

from megatron_patch.errors import UserError
from megatron_patch.regions.config import CaptionerConfig
from megatron_patch.regions.keys import ROI_SIDE, TASKS, Design

TASK_TOKEN_STD = 0.02  #: about that of a language model's embeddings


class Front(nn.Module):
    def __init__(self, config: CaptionerConfig, pretrained_on: str | torch.device = "cpu") -> None:
        """The pretrained modules, `sam` and `encoder`, start without values. The others start random."""
        super().__init__()
        self.settings, self.design = config, config.design
        design, width = config.design, config.sam_config.mask_decoder_config.hidden_size
        with no_init_weights(), torch.device(pretrained_on):
            self.sam: Any = _build_sam(config.sam_config)
            self.encoder = build_encoder(config.encoder_config) if config.encoder_config else None
        self.neck = build_neck(config.encoder_config, width) if config.encoder_config else None
        if design.mixer != "roi_pool":
            sizes = copy.deepcopy(self.sam.mask_decoder.config)
            sizes.num_hidden_layers = design.mixer_layers
            self.mixer = SamTwoWayTransformer(sizes)
            if not design.direct_decoding:
                self.caption_tokens = nn.Embedding(design.caption_heads * design.caption_tokens, width)
        self.projector = _build_projector(design, width, config.text_config.hidden_size)
        if design.task_tokens:
            self.task_tokens = nn.Embedding(len(TASKS) * design.task_tokens, config.text_config.hidden_size)
            nn.init.normal_(self.task_tokens.weight, std=TASK_TOKEN_STD)
        self.eval()

    def train(self, mode: bool = True) -> "Front":
        return super().train(False)  # a pretrained encoder's dropout stays off

    @property
    def backbone(self) -> nn.Module:
        return self.encoder or self.sam.vision_encoder

    def encoding_parameters(self) -> Iterator[nn.Parameter]:
        yield from self.backbone.parameters()
        yield from self.neck.parameters() if self.neck else ()

    def normalise(self, images: Tensor, sizes: list[tuple[int, int]]) -> Tensor:
        """uint8 squares, each with its picture's height and width -> SAM's input, which is zero beyond the picture."""
        pixels, own = images.float() / 255, self.settings.processor
        pixels = (pixels - per_channel(own.image_mean, pixels)) / per_channel(own.image_std, pixels)
        for image, (height, width) in zip(pixels, sizes, strict=True):
            image[:, height:], image[:, :, width:] = 0, 0
        return pixels

    def run_backbone(self, pixels: Tensor) -> Tensor:
        if self.encoder is None:
            return self.sam.vision_encoder(pixels.to(self.sam.vision_encoder.dtype)).last_hidden_state
        settings, own = self.settings, self.settings.processor
        colours = pixels * per_channel(own.image_std, pixels) + per_channel(own.image_mean, pixels)
        colours = (colours - per_channel(settings.encoder_mean, pixels)) / per_channel(settings.encoder_std, pixels)
        return patch_features(self.encoder, colours)

    def run_neck(self, encoded: Tensor) -> Tensor:
        """What `run_backbone` gave -> [images, channels, side, side]"""
        if self.neck is None:
            return encoded
        return F.interpolate(self.neck(encoded), self.sam.prompt_encoder.image_embedding_size, mode="nearest")

    def prefixes(self, features: Tensor, image_of: Tensor, prompts: Tensor, tasks: Tensor) -> Tensor:
        """-> [regions, heads, prefix length, the language model's width]

        `prompts` are boxes [regions, 4] or points [regions, 2], in the pixels of SAM's input.
        """
        if self.design.mixer == "roi_pool":
            tokens = self._pool(features, image_of, prompts)
        else:
            tokens = self._mix(features.index_select(0, image_of), prompts)
        projected = self.projector(tokens)
        if not self.design.task_tokens:
            return projected
        task_tokens = self.task_tokens.weight.unflatten(0, (len(TASKS), -1)).index_select(0, tasks)
        return torch.cat([task_tokens[:, None].expand(-1, projected.shape[1], -1, -1), projected], dim=2)

    def _pool(self, features: Tensor, image_of: Tensor, boxes: Tensor) -> Tensor:
        scale = features.shape[-1] / self.settings.image_size
        rois = torch.cat([image_of[:, None].float(), boxes], dim=1)
        pooled = roi_align(features.float(), rois, ROI_SIDE, spatial_scale=scale, sampling_ratio=-1, aligned=True)
        return pooled.to(features.dtype).flatten(2).transpose(1, 2)[:, None]

    def _mix(self, features: Tensor, prompts: Tensor) -> Tensor:
        """Each region is a batch entry with one prompt, so tokens are [regions, 1, tokens, channels]."""
        design, decoder, regions = self.design, self.sam.mask_decoder, len(prompts)
        tokens, dense = self.sam.prompt_encoder(**sam_prompts(prompts[:, None]), input_masks=None)
        tokens, keys = tokens.to(features.dtype), features + dense
        positions = self.sam.get_image_wide_positional_embeddings().to(features.dtype)
        if design.mixer == "sam":
            own = torch.cat([decoder.iou_token.weight, decoder.mask_tokens.weight])
            inputs = torch.cat([own.expand(regions, 1, -1, -1), tokens], dim=2)
            outputs, updated = decoder.transformer(inputs, keys, positions, None)
            tokens = outputs if design.sam_tokens == "output" else inputs
            keys = updated[:, 0].transpose(1, 2).unflatten(2, features.shape[2:])
        if design.direct_decoding:
            queries = outputs[:, :, 1 : 1 + decoder.num_mask_tokens]
        else:
            queries = self.caption_tokens.weight.expand(regions, 1, -1, -1)
        mixed = self.mixer(torch.cat([queries, tokens], dim=2), keys, positions, None)[0][:, 0, : queries.shape[2]]
        if design.direct_decoding:  # the first mask token is for SAM's single-mask mode
            return mixed[:, 1:, None]
        return mixed.unflatten(1, (design.caption_heads, design.caption_tokens))


def sam_prompts(prompts: Tensor) -> dict[str, Tensor | None]:
    """Boxes [images, regions, 4] or positive points [images, regions, 2], as SAM's keyword arguments."""
    if prompts.shape[-1] == 4:
        return {"input_points": None, "input_labels": None, "input_boxes": prompts}
    labels = torch.ones_like(prompts[:, :, :1], dtype=torch.long)
    return {"input_points": prompts[:, :, None], "input_labels": labels, "input_boxes": None}


def _build_sam(config: Any) -> SamModel:
    sam = SamModel(copy.deepcopy(config))
    if config.tie_word_embeddings:
        # The prompt encoder uses the image's frequencies. Set this way, they have one name in every state dict.
        del sam.prompt_encoder.shared_embedding
        object.__setattr__(sam.prompt_encoder, "shared_embedding", sam.shared_image_embedding)
    return sam


def _build_projector(design: Design, inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (inputs, outputs, outputs) if design.projector == "mlp" else (inputs,):
        if layers:
            layers.append(nn.GELU())
        if design.projector_norm == "pre_norm":
            layers.append(nn.LayerNorm(width))
        layers.append(nn.Linear(width, outputs))
        if design.projector_norm == "post_norm":
            layers.append(nn.LayerNorm(outputs))
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers)


ENCODER_TYPES = ("clip_vision_model", "siglip_vision_model", "dinov2", "vit", "vit_mae")


def load_encoder(folder: Path, reads_weights: bool = True) -> tuple[Any, list[float], list[float]]:
    """With the mean and the spread of its colours. Of a model of images and text, only the half that sees."""
    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
        if config.model_type not in ENCODER_TYPES:
            raise UserError(
                f"regions.encoder has model_type {config.model_type}. Supported: {', '.join(ENCODER_TYPES)}."
            )
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        colours = list(processor.image_mean), list(processor.image_std)
        if not reads_weights:
            with torch.device("meta"):
                return build_encoder(config), *colours
        encoder, report = AutoModel.from_pretrained(folder, config=config, output_loading_info=True, **_options(config))
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise UserError(f"Cannot load regions.encoder from {folder}: {str(error).strip().splitlines()[0]}") from None
    if report["missing_keys"]:
        raise UserError(f"{folder} lacks tensors such as {min(report['missing_keys'])}. Download it again.")
    return encoder, *colours


def build_encoder(config: Any) -> nn.Module:
    return AutoModel.from_config(copy.deepcopy(config), dtype=torch.float32, **_options(config))


def _options(config: Any) -> dict[str, Any]:
    return {"add_pooling_layer": False} if config.model_type == "vit" else {}


def build_neck(config: Any, channels: int) -> nn.Module:
    return SamVisionNeck(SamVisionConfig(hidden_size=config.hidden_size, output_channels=channels))


def patch_features(encoder: Any, pixels: Tensor) -> Tensor:
    """Normalised [images, 3, any, any] -> [images, side, side, hidden], without class or register tokens."""
    config = encoder.config
    side = config.image_size // config.patch_size
    pixels = F.interpolate(pixels, (config.image_size,) * 2, mode="bilinear", antialias=True).to(encoder.dtype)
    options = {}
    if config.model_type == "vit_mae":  # it shuffles the patches by this noise, even when it masks none
        options["noise"] = torch.arange(side**2, device=pixels.device).expand(len(pixels), -1)
    return encoder(pixels, **options).last_hidden_state[:, -(side**2) :].unflatten(1, (side, side))


def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(values)[:, None, None]
