"""Where each format keeps its input settings: read for training, and patched for the export."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from transformers import AutoConfig, GotOcr2ImageProcessor, InternVLVideoProcessor, ProcessorMixin

from megatron_patch.checkpoint.descriptions import IMAGE_FILE, NESTED_FILE, VIDEO_FILE
from megatron_patch.checkpoint.processors import Keys
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.common import processor
from megatron_patch.models.common.processor import Triple
from megatron_patch.models.internvl import styles
from megatron_patch.models.internvl.input_settings import NORMALISATIONS, InputSettings, choice
from megatron_patch.models.internvl.tiling import Tiling
from megatron_patch.models.internvl.tokenizer import load_tokenizer

#: The keys of tokenizer_config.json from which transformers' processor takes its tokens.
NATIVE_TOKENS = {
    "start_image_token": styles.IMAGE_START,
    "end_image_token": styles.IMAGE_END,
    "context_image_token": styles.CONTEXT,
    "video_token": styles.VIDEO,
}


class OriginalFiles:
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        tower = config["vision_config"]
        tiling = Tiling(
            side=config.get("force_image_size") or tower["image_size"],
            patch_size=tower.get("patch_size", 14),
            original=True,
            tiled=bool(config.get("dynamic_image_size")),
            min_tiles=config.get("min_dynamic_patch") or 1,
            max_tiles=config.get("max_dynamic_patch") or 12,
            thumbnail=bool(config.get("use_thumbnail")),
            pad_to_square=bool(config.get("pad2square")),
        )
        mean, std = stored_statistics(processor.read_stored(folder).get(IMAGE_FILE, {}))
        self.settings = InputSettings(tiling, mean, std, config.get("template"))

    def patches(self, run: InputSettings) -> dict[str, Keys]:
        patches = {
            "config.json": _changed(_config_keys(run), _config_keys(self.settings)),
            IMAGE_FILE: _changed(_statistics(run), _statistics(self.settings)),
        }
        return {name: keys for name, keys in patches.items() if keys}


class NativeFiles:
    def __init__(self, folder: Path) -> None:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        image, self._video = (kind.from_pretrained(folder) for kind in (GotOcr2ImageProcessor, InternVLVideoProcessor))
        self._stored = processor.read_stored(folder)
        self.template = processor.read_template(folder)
        self._folder, self._context_id = folder, config.image_token_id
        tiling = Tiling(
            side=config.vision_config.image_size[0],
            patch_size=config.vision_config.patch_size[0],
            original=False,
            min_tiles=image.min_patches,
            max_tiles=image.max_patches,
            max_frames=self._video.num_frames or Tiling.max_frames,
            fps=None if self._video.num_frames else self._video.fps,
        )
        tokens = ProcessorMixin.get_processor_dict(folder)[0].get("image_seq_length", 256)
        found = (image.size["height"], image.size["width"], tokens)
        if found != (tiling.side, tiling.side, tiling.tile_tokens):
            raise UserError(
                f"In {folder}, the processor's height, width and image_seq_length are {found}, but config.json "
                f"describes tiles of {tiling.side} pixels and {tiling.tile_tokens} tokens. Correct one of them."
            )
        if image.resample != Resampling.BICUBIC:
            raise UserError(f"Only bicubic resizing is supported. Set resample to 3 in {folder}.")
        self.settings = InputSettings(tiling, *_unit_statistics(image), styles.style_of(self.template))

    def check_context_id(self, token_id: int) -> None:
        if token_id != self._context_id:
            raise UserError(
                f"In {self._folder}, config.json has image_token_id={self._context_id}, but the tokenizer gives "
                f"{styles.CONTEXT} the id {token_id}. Copy the tokenizer files that belong to this model."
            )

    def patches(self, run: InputSettings) -> dict[str, Keys]:
        """A video's frames are trained as tiles, so their processor gets the size and statistics of images."""
        image = _changed(_image_keys(run), _image_keys(self.settings))
        video = self._video
        mean, std = _unit_statistics(video)
        size = {side: video.size[side] for side in ("height", "width")}
        stored = {"size": size, "image_mean": list(mean), "image_std": list(std)}
        wanted = _changed(_video_keys(run), stored | {"num_frames": video.num_frames, "fps": video.fps})
        for keys in (image, wanted):
            if keys.keys() & _statistics(run).keys():
                keys.update(_statistics(run), **_RESCALING)
        whole = {"video_processor_type": "InternVLVideoProcessor"} | _video_keys(run)
        return processor.place_patches(self._stored, image, wanted, whole)


_RESCALING = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


def stored_statistics(image_processor: Keys) -> tuple[Triple, Triple]:
    """Its mean and deviation, or else ImageNet's."""
    mean, std = NORMALISATIONS["imagenet"]
    return tuple(image_processor.get("image_mean", mean)), tuple(image_processor.get("image_std", std))


def native_processor_files(folder: Path) -> dict[str, Keys | str]:
    """The processor's files, by name, for the transformers form of an original checkpoint."""
    settings = OriginalFiles(folder).settings
    tiling = settings.tiling
    lacks_thumbnail = tiling.tiled and tiling.max_tiles > 1 and not tiling.thumbnail
    if tiling.pad_to_square or lacks_thumbnail:
        key = "pad2square=true" if tiling.pad_to_square else "use_thumbnail=false"
        raise UserError(
            f"This model has {key} in config.json, but transformers' processor never pads and always adds a "
            "thumbnail, so it would show the model other pictures. Export it in its own format."
        )
    style = choice("The template in the model's config.json", settings.style, styles.STYLES)
    tokenizer = load_tokenizer(folder)
    bos = tokenizer.bos_token if styles.STYLES[style].starts_with_bos(tokenizer) else ""
    return _native_files(settings, styles.chat_template(style, bos))


def native_files(side: int, patch_size: int, mean: Triple, std: Triple, template: str) -> dict[str, Keys | str]:
    """The same files for a new model. `mean` and `std` are for levels from 0 to 1."""
    return _native_files(InputSettings(Tiling(side, patch_size, original=False), mean, std, None), template)


def original_settings(folder: Path) -> dict[str, Keys]:
    """File name -> the keys about inputs, for the original form of a checkpoint in transformers' format."""
    files = NativeFiles(folder)
    if files.template and files.settings.style is None:
        raise UserError(
            f"This model has a chat template of its own, and OpenGVLab's format can only name one of "
            f"{', '.join(styles.STYLES)}, so it would give the model other prompts. Export it in its own format."
        )
    settings = replace(files.settings, style=files.settings.style or "internvl2_5")
    side = settings.tiling.side
    picture = {"feature_extractor_type": "CLIPFeatureExtractor", "size": side, "crop_size": side}
    return {
        "config.json": _config_keys(settings) | {"force_image_size": side},
        IMAGE_FILE: picture | _statistics(settings),
    }


def _native_files(settings: InputSettings, template: str) -> dict[str, Keys | str]:
    common = {"processor_class": "InternVLProcessor", "resample": int(Resampling.BICUBIC), **_RESCALING}
    return {
        IMAGE_FILE: common | {"image_processor_type": "GotOcr2ImageProcessorFast"} | _image_keys(settings),
        VIDEO_FILE: common | {"video_processor_type": "InternVLVideoProcessor"} | _video_keys(settings),
        NESTED_FILE: {"processor_class": "InternVLProcessor", "image_seq_length": settings.tiling.tile_tokens},
        "chat_template.jinja": template,
    }


def _config_keys(settings: InputSettings) -> Keys:
    tiling = settings.tiling
    return {
        "template": settings.style,
        "dynamic_image_size": tiling.tiled,
        "min_dynamic_patch": tiling.min_tiles,
        "max_dynamic_patch": tiling.max_tiles,
        "use_thumbnail": tiling.thumbnail,
        "pad2square": tiling.pad_to_square,
    }


def _image_keys(settings: InputSettings) -> Keys:
    tiling = settings.tiling
    least, most = (tiling.min_tiles, tiling.max_tiles) if tiling.tiled else (1, 1)
    return _picture_keys(settings) | {"min_patches": least, "max_patches": most}


def _video_keys(settings: InputSettings) -> Keys:
    tiling = settings.tiling
    return _picture_keys(settings) | {"num_frames": None if tiling.fps else tiling.max_frames, "fps": tiling.fps}


def _picture_keys(settings: InputSettings) -> Keys:
    return {"size": {"height": settings.tiling.side, "width": settings.tiling.side}, **_statistics(settings)}


def _statistics(settings: InputSettings) -> Keys:
    return {"image_mean": list(settings.mean), "image_std": list(settings.std)}


def _unit_statistics(kind: Any) -> tuple[Triple, Triple]:
    mean, std = (
        (round(r / 255, 12), round(g / 255, 12), round(b / 255, 12)) for r, g, b in processor.pixel_statistics(kind)
    )
    return mean, std


def _changed(wanted: Keys, stored: Keys) -> Keys:
    return {key: value for key, value in wanted.items() if value != stored[key]}
