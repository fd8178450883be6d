"""A folder's chat templates and processor settings: read as transformers does, and stored so that all files agree.

Each may stand in several files. Which of them counts differs between tokenizer and processor, and between releases.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import ImageProcessingMixin, ProcessorMixin

from megatron_patch.checkpoint.descriptions import (
    IMAGE_FILE,
    LEGACY_TEMPLATE_FILE,
    NAMED_TEMPLATES,
    NESTED_FILE,
    PROCESSOR_FILES,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    VIDEO_FILE,
    apply_patches,
)
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, remove_matching, write_json, write_text

type Keys = dict[str, Any]
type Templates = dict[str, str]  #: by name; "default" is the one that trains


def read_templates(folder: Path) -> Templates:
    """The processor's, or else the tokenizer's."""
    with _reading(folder):
        return _by_name(ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")) or _tokenizers(folder)


def adapters_templates(base: Path, adapter: Path) -> Templates:
    """A tokenizer that was saved alone and unchanged says nothing about the template of the processor."""
    own = read_templates(adapter)
    has_processor = any((adapter / name).exists() for name in (*PROCESSOR_FILES, LEGACY_TEMPLATE_FILE))
    return own if own and (has_processor or own != _tokenizers(base)) else read_templates(base)


def store_templates(folder: Path, templates: Templates) -> None:
    """Into every file that holds a template. Files that agree stay as they are."""
    if not (default := templates.get("default")):
        return
    named = {name: text for name, text in templates.items() if name != "default"}
    remove_matching(folder, [f"{NAMED_TEMPLATES}/*.jinja"])
    for name, text in named.items():
        (folder / NAMED_TEMPLATES).mkdir(exist_ok=True)
        write_text(folder / NAMED_TEMPLATES / f"{Path(name).name}.jinja", text)
    if named:  # transformers refuses the two together
        (folder / LEGACY_TEMPLATE_FILE).unlink(missing_ok=True)
    for name in (LEGACY_TEMPLATE_FILE, NESTED_FILE, TOKENIZER_FILE):
        if _by_name(_stored(folder, name).get("chat_template")).get("default", default) != default:
            apply_patches(folder, {name: {"chat_template": default}})
    holder = _tokenizers if (folder / TEMPLATE_FILE).exists() else read_templates
    if holder(folder).get("default") != default:
        write_text(folder / TEMPLATE_FILE, default)


def image_settings(folder: Path) -> Keys | None:
    if not _has_own(folder, IMAGE_FILE, "image_processor"):
        return None
    with _reading(folder):
        return ImageProcessingMixin.get_image_processor_dict(folder)[0]


def video_settings(folder: Path) -> Keys | None:
    """None also where videos only borrow the settings of images."""
    if not _has_own(folder, VIDEO_FILE, "video_processor"):
        return None
    from transformers import BaseVideoProcessor  # it imports torchvision

    with _reading(folder):
        return BaseVideoProcessor.get_video_processor_dict(folder)[0]


def store_settings(folder: Path, image: Keys | None, video: Keys | None) -> None:
    """Into every file that holds that processor. Files that agree stay as they are."""
    nested = _stored(folder, NESTED_FILE)
    for name, key, settings in ((IMAGE_FILE, "image_processor", image), (VIDEO_FILE, "video_processor", video)):
        if settings is None:
            continue
        if key in nested and _differ(nested[key], settings):
            apply_patches(folder, {NESTED_FILE: {key: settings}})
        # transformers 4 prefers the images' file to the nested settings, for videos too.
        is_read = key not in nested or (folder / name).exists() or (folder / IMAGE_FILE).exists()
        if is_read and _differ(stored := _stored(folder, name), settings):
            write_json(folder / name, {k: v for k, v in stored.items() if k == "processor_class"} | settings)


def _differ(first: Keys, second: Keys) -> bool:
    return first | {"processor_class": None} != second | {"processor_class": None}


def _has_own(folder: Path, name: str, key: str) -> bool:
    return (folder / name).exists() or key in _stored(folder, NESTED_FILE)


def _tokenizers(folder: Path) -> Templates:
    if (folder / TEMPLATE_FILE).exists():
        return {"default": (folder / TEMPLATE_FILE).read_text("utf-8")}
    return _by_name(_stored(folder, TOKENIZER_FILE).get("chat_template"))


def _by_name(stored: Any) -> Templates:
    if isinstance(stored, list):
        return {each["name"]: each["template"] for each in stored}
    if isinstance(stored, dict):
        return stored
    return {"default": stored} if stored else {}


def _stored(folder: Path, name: str) -> Keys:
    return read_json(folder / name) if (folder / name).exists() else {}


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The template or processor files of {folder} are damaged. Save them again. transformers says: {error}"
        ) from None
