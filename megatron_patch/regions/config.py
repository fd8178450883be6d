"""A region captioner's files: the configs of its pretrained parts, SAM's processor and the tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, SamConfig, SamImageProcessor

from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.common.architecture import Architecture, TowerShape
from megatron_patch.models.decoders import decoder_for
from megatron_patch.regions.keys import Design, RegionsConfig

MODEL_TYPE = "region_captioner"


@dataclass
class CaptionerConfig:
    design: Design
    sam_config: Any
    text_config: Any
    processor: Any  #: SAM's image processor
    tie_word_embeddings: bool
    max_caption_tokens: int  #: the longest text that it was trained on, without the end token
    dtype: str | None = None
    encoder_config: Any = None
    encoder_mean: tuple[float, ...] = ()
    encoder_std: tuple[float, ...] = ()

    @property
    def image_size(self) -> int:
        return self.sam_config.vision_config.image_size

    @property
    def tower_config(self) -> Any:
        """Of the encoder whose features are captioned."""
        return self.encoder_config or self.sam_config.vision_config

    @property
    def heads(self) -> int:
        """The texts that a region gets."""
        return self.design.heads(self.sam_config.mask_decoder_config.num_multimask_outputs)


@dataclass(frozen=True, kw_only=True)
class CaptionerArchitecture(Architecture):
    config: CaptionerConfig

    def flops(self, images: int, lengths: list[int]) -> float:
        """Of a step in which only the mixer trains, with texts of these lengths after their prefixes."""
        design, sizes = self.config.design, self.config.sam_config.mask_decoder_config
        side = self.config.sam_config.prompt_encoder_config.image_embedding_size
        # A two-way layer's work is nearly all in its four projections of the image's features.
        layer = 8 * side**2 * sizes.hidden_size**2 / sizes.attention_downsample_rate
        layers = {"sam": sizes.num_hidden_layers + 3 * design.mixer_layers, "split": 3 * design.mixer_layers}
        mixing = len(lengths) * layer * layers.get(design.mixer, 0)
        whole = [design.prefix_length + length - 1 for length in lengths]
        decoding = self.config.heads * self.training_flops(whole, sum(lengths), [], frozen=True, adapted=True)
        patches = self.config.tower_config.image_size // self.tower.patch
        return images * self.tower.frame_flops(patches, patches) + mixing + decoding

    def encoding_values(self) -> int:
        """What a frozen encoder needs of one image at once: SAM's bias for each pair of patches, and an MLP's rows."""
        tower = self.tower
        patches = (self.config.tower_config.image_size // tower.patch) ** 2
        return patches * (tower.heads * patches + 4 * tower.hidden + 2 * tower.ffn)

    def kept_values(self) -> int:
        """What the mixer keeps of one region for the backward pass, as counted with autograd's hooks."""
        design, sizes = self.config.design, self.config.sam_config.prompt_encoder_config
        copies = 0 if design.mixer == "roi_pool" else 6 * design.mixer_layers + 3
        return copies * sizes.image_embedding_size**2 * sizes.hidden_size


def read_config(files: Path) -> CaptionerConfig:
    stored = read_json(files / "config.json")
    try:
        encoder, sam = stored.get("encoder_config"), SamConfig.from_dict(stored["sam_config"])
        return CaptionerConfig(
            design=Design(**stored["design"]),
            sam_config=sam,
            text_config=AutoConfig.for_model(**stored["text_config"]),
            processor=read_processor(files, sam),
            tie_word_embeddings=stored["tie_word_embeddings"],
            max_caption_tokens=stored["max_caption_tokens"],
            dtype=stored.get("dtype"),
            encoder_config=AutoConfig.for_model(**encoder) if encoder else None,
            encoder_mean=tuple(stored.get("encoder_mean", ())),
            encoder_std=tuple(stored.get("encoder_std", ())),
        )
    except UserError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise UserError(f"{files} does not describe a region captioner: {error!r}. Copy the export again.") from None


def read_processor(files: Path, sam_config: Any) -> Any:
    """Training does the processor's work itself, so the settings must be of the kind that SAM was released with."""
    try:
        processor = SamImageProcessor.from_pretrained(files)
    except OSError:
        raise UserError(f"{files} has no readable preprocessor_config.json. Put SAM's there.") from None
    side, usual = sam_config.vision_config.image_size, SamImageProcessor()
    sizes = (processor.size["longest_edge"], processor.pad_size["height"], processor.pad_size["width"])
    steps = ("do_resize", "resample", "do_rescale", "rescale_factor", "do_normalize", "do_pad")
    if set(sizes) != {side} or any(getattr(processor, key) != getattr(usual, key) for key in steps):
        raise UserError(
            f"The image processor in {files} must resize bilinearly to {side} pixels, normalise, and pad to a square "
            "of that size. Use SAM's own preprocessor_config.json."
        )
    return processor


def read_tokenizer(files: Path, text_config: Any) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(files, config=text_config, trust_remote_code=False)
    except Exception as error:  # each backend has its own
        raise UserError(f"Cannot read the tokenizer in {files}: {error}") from None
    require_words(tokenizer, files)
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer in {files} has no end token. Set eos_token in its tokenizer_config.json.")
    if (highest := max(tokenizer.get_vocab().values())) >= text_config.vocab_size:
        raise UserError(
            f"In {files}, the tokenizer has ids up to {highest}, but config.json has "
            f"vocab_size={text_config.vocab_size}. Resize the model's embeddings, or use its own tokenizer."
        )
    return tokenizer


def require_words(tokenizer: Any, files: Path | str) -> None:
    """When the files are missing, transformers makes a tokenizer of special tokens alone."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{files} has no tokenizer. Put the language model's tokenizer files there.")


def read_architecture(config: CaptionerConfig) -> CaptionerArchitecture:
    text = config.text_config
    decoder = decoder_for(text.model_type).read_shape(text, tied=config.tie_word_embeddings)
    if decoder.experts:
        raise UserError("The captioner's language model cannot be a mixture of experts. Choose a dense one.")
    return CaptionerArchitecture(decoder, _tower_shape(config.tower_config), config=config)


def _tower_shape(vision: Any) -> TowerShape:
    """For estimates only, since transformers builds the encoder."""
    hidden, heads, layers = vision.hidden_size, vision.num_attention_heads, vision.num_hidden_layers
    return TowerShape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn=4 * hidden,
        gated=False,
        activation="gelu",
        norm="LayerNorm",
        norm_eps=vision.layer_norm_eps,
        qkv_bias=True,
        bias=True,
        channels=3,
        patch=vision.patch_size,
        temporal_patch=1,
        merge=1,
        out_hidden=hidden,
        window=getattr(vision, "window_size", None),
        full_attention_layers=tuple(getattr(vision, "global_attn_indexes", range(layers))),
        shardable=False,
    )


def caption_room(model: CaptionerConfig, config: Config) -> int:
    """The most tokens of a caption that are trained."""
    prefix, most = model.design.prefix_length, RegionsConfig.of(config).max_tokens
    limits = {
        "data.seq_length": config.data.seq_length,
        "the model's context": model.text_config.max_position_embeddings,
    }
    for name, limit in limits.items():
        if most is None and prefix >= limit:
            raise UserError(f"A prefix of {prefix} tokens leaves no room for a caption in {name} of {limit}.")
        if most and prefix + most > limit:
            raise UserError(
                f"A prefix of {prefix} tokens and regions.max_tokens={most} exceed {name} of {limit}. "
                "Lower regions.max_tokens."
            )
    return most or min(limits.values()) - prefix
