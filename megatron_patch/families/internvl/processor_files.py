"""Each format's input settings: read from its files, changed by the `data.*` keys, and patched for the export."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from transformers import AutoConfig, GotOcr2ImageProcessor, InternVLVideoProcessor, ProcessorMixin

from megatron_patch.checkpoint.descriptions import IMAGE_FILE, NESTED_FILE, VIDEO_FILE, JsonObject
from megatron_patch.config.data import DataConfig
from megatron_patch.errors import UserError
from megatron_patch.families.internvl import styles
from megatron_patch.families.internvl.config import FOLDED
from megatron_patch.families.internvl.keys import TileKeys
from megatron_patch.families.internvl.styles import STYLES
from megatron_patch.families.internvl.tiling import Tiling
from megatron_patch.families.internvl.tokenizer import load_tokenizer
from megatron_patch.families.qwen2_vl.budgets import ROW_SHARE
from megatron_patch.files import read_json
from megatron_patch.models.common import processor
from megatron_patch.models.common.processor import Triple

#: Mean and deviation, for levels from 0 to 1.
NORMALISATIONS: dict[str, tuple[Triple, Triple]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.4814546, 0.4578275, 0.40821073), (0.2686295, 0.2613025, 0.2757711)),
    "siglip": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}


@dataclass(frozen=True)
class InputSettings:
    tiling: Tiling
    mean: Triple  #: for levels from 0 to 1
    std: Triple
    style: str | None  #: None for a template of the checkpoint's own
    folded: tuple[Triple, Triple] | None = None  #: the mean and deviation that the tower's blocks get in effect


def for_run(stored: InputSettings, data: DataConfig) -> InputSettings:
    """What the user set, and otherwise the checkpoint's settings cut down to one row."""
    keys = TileKeys.of(data)
    data.refuse(("max_pixels", "video_max_pixels"), "InternVL's tiles have one size. Use data.max_tiles instead")
    data.refuse(("min_pixels",), "InternVL's tiles have one size. Use data.min_tiles instead")
    if data.decode != "exact":
        raise UserError(f"data.decode={data.decode} is not available for InternVL. Use exact.")
    if keys.pad_to_square and keys.augment:
        raise UserError("data.pad_to_square has no effect with data.augment, as in InternVL's trainer. Remove one.")
    if not stored.tiling.original:
        _check_processor_can_follow(stored, keys)
    mean, std = stored.mean, stored.std
    if keys.normalize is not None:
        wanted = NORMALISATIONS[choice("data.normalize", keys.normalize, NORMALISATIONS)]
        if wanted != stored.folded:  # or it would be applied twice
            mean, std = wanted
    style = stored.style
    if keys.conversation_style is not None or stored.tiling.original:
        style = choice("data.conversation_style", keys.conversation_style or style, STYLES)
    return InputSettings(_tiling(stored.tiling, data, keys), mean, std, style)


def choice(key: str, name: str | None, known: dict[str, Any]) -> str:
    spellings = {each.lower(): each for each in known}
    if str(name).lower() not in spellings:
        raise UserError(f"{key} must be one of {', '.join(known)}, and would be {name}. Set it to one of them.")
    return spellings[str(name).lower()]


def _check_processor_can_follow(stored: InputSettings, keys: TileKeys) -> None:
    wanted = (keys.conversation_style or "").lower()
    beyond = {
        "thumbnail": keys.thumbnail is False,
        "pad_to_square": keys.pad_to_square,
        "conversation_style": wanted and wanted != (stored.style or "").lower(),
    }
    for name, is_beyond in beyond.items():
        if is_beyond:
            raise UserError(
                f"data.{name} cannot be used: a checkpoint in transformers' format follows its own processor and "
                "template. Remove the key, or train the model in OpenGVLab's format."
            )


def _tiling(stored: Tiling, data: DataConfig, keys: TileKeys) -> Tiling:
    thumbnail = stored.thumbnail if keys.thumbnail is None else keys.thumbnail
    in_row = int(data.seq_length * ROW_SHARE) // stored.tile_tokens
    min_tiles = keys.min_tiles or min(stored.min_tiles, data.max_tiles or stored.min_tiles)
    min_frames = keys.video_min_frames or min(stored.min_frames, data.video_max_frames or stored.max_frames)
    tiled = stored.tiled or max(data.max_tiles or 1, keys.min_tiles or 1) > 1
    if stored.original and data.max_tiles == 1 and keys.pad_to_square:  # only an untiled image is padded
        tiled = False
    tiling = replace(
        stored,
        tiled=tiled,
        min_tiles=min_tiles,
        max_tiles=data.max_tiles or max(min(stored.max_tiles, in_row - thumbnail), min_tiles),
        thumbnail=thumbnail,
        pad_to_square=stored.pad_to_square if keys.pad_to_square is None else keys.pad_to_square,
        augment=bool(keys.augment),
        min_frames=min_frames,
        max_frames=data.video_max_frames or max(min(stored.max_frames, in_row), min_frames),
        max_listed_frames=data.video_max_frames,
        fps=data.video_fps or stored.fps,
        fixed_tiles=data.max_tiles is not None,
        fixed_frames=data.video_max_frames is not None,
    )
    if tiling.min_tiles > tiling.max_tiles:
        raise UserError(f"data.min_tiles={keys.min_tiles} is above data.max_tiles={data.max_tiles}.")
    if tiling.min_frames > tiling.max_frames:
        raise UserError(f"data.video_min_frames={min_frames} is above data.video_max_frames={data.video_max_frames}.")
    return tiling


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
        self.settings = InputSettings(tiling, mean, std, config.get("template"), _folded(folder))

    def patches(self, run: InputSettings) -> dict[str, JsonObject]:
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
        self.context_id = config.image_token_id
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
        self.settings = InputSettings(tiling, *_unit_statistics(image), styles.style_of(self.template), _folded(folder))

    def patches(self, run: InputSettings) -> dict[str, JsonObject]:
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


def stored_statistics(image_processor: JsonObject) -> tuple[Triple, Triple]:
    """Its mean and deviation, or else ImageNet's."""
    mean, std = NORMALISATIONS["imagenet"]
    return tuple(image_processor.get("image_mean", mean)), tuple(image_processor.get("image_std", std))


def _folded(folder: Path) -> tuple[Triple, Triple] | None:
    statistics = read_json(folder / "config.json").get(FOLDED)
    return stored_statistics(statistics) if statistics else None


def native_processor_files(folder: Path) -> dict[str, JsonObject | str]:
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
    return native_files(settings, styles.chat_template(style, bos))


def original_settings(folder: Path) -> dict[str, JsonObject]:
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


def native_files(settings: InputSettings, template: str) -> dict[str, JsonObject | str]:
    common = {"processor_class": "InternVLProcessor", "resample": int(Resampling.BICUBIC), **_RESCALING}
    return {
        IMAGE_FILE: common | {"image_processor_type": "GotOcr2ImageProcessorFast"} | _image_keys(settings),
        VIDEO_FILE: common | {"video_processor_type": "InternVLVideoProcessor"} | _video_keys(settings),
        NESTED_FILE: {"processor_class": "InternVLProcessor", "image_seq_length": settings.tiling.tile_tokens},
        "chat_template.jinja": template,
    }


def _config_keys(settings: InputSettings) -> JsonObject:
    tiling = settings.tiling
    return {
        "template": settings.style,
        "dynamic_image_size": tiling.tiled,
        "min_dynamic_patch": tiling.min_tiles,
        "max_dynamic_patch": tiling.max_tiles,
        "use_thumbnail": tiling.thumbnail,
        "pad2square": tiling.pad_to_square,
    }


def _image_keys(settings: InputSettings) -> JsonObject:
    tiling = settings.tiling
    least, most = (tiling.min_tiles, tiling.max_tiles) if tiling.tiled else (1, 1)
    return _picture_keys(settings) | {"min_patches": least, "max_patches": most}


def _video_keys(settings: InputSettings) -> JsonObject:
    tiling = settings.tiling
    return _picture_keys(settings) | {"num_frames": None if tiling.fps else tiling.max_frames, "fps": tiling.fps}


def _picture_keys(settings: InputSettings) -> JsonObject:
    return {"size": {"height": settings.tiling.side, "width": settings.tiling.side}, **_statistics(settings)}


def _statistics(settings: InputSettings) -> JsonObject:
    return {"image_mean": list(settings.mean), "image_std": list(settings.std)}


def _unit_statistics(kind: Any) -> tuple[Triple, Triple]:
    in_levels = processor.pixel_statistics(kind)
    mean, std = ((round(r / 255, 12), round(g / 255, 12), round(b / 255, 12)) for r, g, b in in_levels)
    return mean, std


def _changed(wanted: JsonObject, stored: JsonObject) -> JsonObject:
    return {key: value for key, value in wanted.items() if value != stored[key]}
