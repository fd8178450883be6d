"""The files that describe a model: its config, tokenizer, template and processor. No other file is ever copied.

A template or a processor's settings may stand in several files, and which of them counts differs between tokenizer and
processor, and between releases. They are read as transformers reads them, and stored so that all files agree.
"""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_patch.errors import UserError
from megatron_patch.files import read_json, remove_matching, write_json, write_text
from megatron_patch.registry import attachments

GENERATION_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer_config.json"
IMAGE_FILE = "preprocessor_config.json"
VIDEO_FILE = "video_preprocessor_config.json"
NESTED_FILE = "processor_config.json"  #: transformers 5 saves both processors in it
TEMPLATE_FILE = "chat_template.jinja"
LEGACY_TEMPLATE_FILE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
PROVENANCE_FILE = "provenance.json"  #: like the card, it is true of one export only, and so is never copied
CARD_FILE = "README.md"

PROCESSOR_FILES = (IMAGE_FILE, VIDEO_FILE, NESTED_FILE)
TEMPLATE_FILES = (TEMPLATE_FILE, LEGACY_TEMPLATE_FILE, f"{NAMED_TEMPLATES}/*.jinja")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKEN_FILES = (*_VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json")
_SETTINGS = ("config.json", TOKENIZER_FILE, *PROCESSOR_FILES)  #: these may have an `auto_map`
# Narrow, so that a user's license_plates.txt is none.
_LICENCE = re.compile(
    r"((model|third.party)[-_])?(licen[cs]es?|notices?|copying|use_policy)"
    r"([-_.](model|code|weights|apache|mit|qwen|llama)[-\d.]*)?(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
#: Weights in any format, and what is read with them.
_WEIGHTS = re.compile(
    r".*\.(safetensors|gguf|onnx|h5|msgpack|index\.json)|(pytorch|adapter)_model.*\.bin"
    r"|adapter_config\.json|input_settings\.json"
)

Patches = dict[str, dict[str, Any]]  #: file name -> top-level JSON keys to set; see also `template_patch`


def template_patch(template: str) -> Patches:
    """Replaces the chat template in whichever files hold it."""
    return {TEMPLATE_FILE: {"chat_template": template}}


def add_patches(patches: Patches, more: Patches) -> Patches:
    return patches | {name: patches.get(name, {}) | keys for name, keys in more.items()}


def merge_patches(earlier: Patches, later: Patches) -> Patches:
    """Of `earlier`, only an untied head lasts. The rest followed from a run's keys, and `later` says that anew."""
    config = earlier.get("config.json", {})
    if "tie_word_embeddings" not in config:
        return later
    untying = {key: value for key, value in config.items() if key == "tie_word_embeddings" or isinstance(value, dict)}
    return later | {"config.json": untying | later.get("config.json", {})}


def without_videos(patches: Patches) -> Patches:
    nested = {key: value for key, value in patches.get(NESTED_FILE, {}).items() if key != "video_processor"}
    return {name: keys for name, keys in (patches | {NESTED_FILE: nested, VIDEO_FILE: {}}).items() if keys}


def apply_patches(folder: Path, patches: Patches) -> None:
    for name in changed_files(folder, patches):
        if name != TEMPLATE_FILE:
            write_json(folder / name, read_if_present(folder, name) | patches[name])
    if TEMPLATE_FILE in patches:
        replace_template(folder, patches[TEMPLATE_FILE]["chat_template"])


def changed_files(folder: Path, patches: Patches) -> list[str]:
    stored = {name: {} if name == TEMPLATE_FILE else read_if_present(folder, name) for name in patches}
    return [name for name, keys in patches.items() if stored[name] | keys != stored[name]]


def copy_descriptions(source: Path, destination: Path, patches: Patches) -> None:
    """Copies the files that the model needs, and its licence, byte for byte but for the keys in `patches`."""
    destination.mkdir(exist_ok=True)
    _copy(_descriptions(source), source, destination)
    apply_patches(destination, patches)


def left_out(source: Path) -> list[str]:
    """The files and folders in `source` that `copy_descriptions` does not take, but for weights and hidden ones."""
    known = {file.relative_to(source).parts[0] for file in _descriptions(source)}
    known |= {each.name for each in attachments()}
    if (source / PROVENANCE_FILE).exists():
        known |= {PROVENANCE_FILE, CARD_FILE}
    others = (each for each in source.iterdir() if each.name not in known and not each.name.startswith("."))
    names = (f"{each.name}/" if each.is_dir() else each.name for each in others if not _WEIGHTS.fullmatch(each.name))
    return sorted(names)


def overlay_descriptions(base: Path, adapter: Path, destination: Path) -> None:
    """Copies the base's files, with the adapter's tokenizer, template and processors in place of the base's."""
    templates = adapters_templates(base, adapter)
    image, video = (read(adapter) or read(base) for read in (image_settings, video_settings))
    copy_descriptions(base, destination, {})
    if _matching(adapter, _VOCABULARIES):  # a whole tokenizer, which a file of the base's could outrank
        remove_matching(destination, _TOKEN_FILES)
    own = _matching(adapter, (*_TOKEN_FILES, TOKENIZER_FILE, GENERATION_FILE, *PROCESSOR_FILES))
    _copy(own | _of_attachments(adapter) | _code(adapter), adapter, destination)
    store_templates(destination, templates)
    store_settings(destination, image, video)


def _descriptions(folder: Path) -> set[Path]:
    named = _matching(folder, (*_SETTINGS, GENERATION_FILE, *_TOKEN_FILES, *TEMPLATE_FILES))
    licences = {file for file in folder.iterdir() if _LICENCE.fullmatch(file.name) and file.is_file()}
    return named | licences | _of_attachments(folder) | _code(folder)


def _of_attachments(folder: Path) -> set[Path]:
    """The files of a module that a task has attached. Beside any other model, such a file is the user's."""
    present = [each for each in attachments() if (folder / each.files[0]).is_file()]
    return _matching(folder, [name for each in present for name in each.files])


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _copy(files: Iterable[Path], source: Path, destination: Path) -> None:
    for file in files:
        copy = destination / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def _code(folder: Path) -> set[Path]:
    """The modules that an `auto_map` names, and those that they import. They are read as text, and never run."""
    present = {file.stem: file for file in _matching(folder, ["*.py"])}
    if not present:
        return set()
    from transformers.dynamic_module_utils import get_relative_imports

    wanted = [module for file in _matching(folder, _SETTINGS) for module in _named_modules(read_json(file))]
    found = set()
    while wanted:
        if file := present.pop(wanted.pop(), None):
            found.add(file)
            wanted += get_relative_imports(file)
    return found


def _named_modules(settings: dict[str, Any]) -> Iterator[str]:
    """An entry is `[repository--]module.Class`. A tokenizer's is a pair of them, and once stood without its key."""
    entries = settings.get("auto_map") or []
    for entry in entries.values() if isinstance(entries, dict) else [entries]:
        for name in entry if isinstance(entry, list) else [entry]:
            yield str(name).rpartition("--")[2].rpartition(".")[0]
    for section in settings.values():
        if isinstance(section, dict):
            yield from _named_modules(section)


type JsonObject = dict[str, Any]
type Templates = dict[str, str]  #: by name; "default" is the one that trains


def read_templates(folder: Path) -> Templates:
    """The processor's, or else the tokenizer's."""
    from transformers import ProcessorMixin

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
        if _by_name(read_if_present(folder, name).get("chat_template")).get("default", default) != default:
            apply_patches(folder, {name: {"chat_template": default}})
    holder = _tokenizers if (folder / TEMPLATE_FILE).exists() else read_templates
    if holder(folder).get("default") != default:
        write_text(folder / TEMPLATE_FILE, default)


def replace_template(folder: Path, template: str) -> None:
    """Leaves no other in any file, and gives both the tokenizer and the processor a file that they read."""
    remove_matching(folder, [f"{NAMED_TEMPLATES}/*.jinja"])
    for name in (LEGACY_TEMPLATE_FILE, TOKENIZER_FILE, *PROCESSOR_FILES):
        if "chat_template" in read_if_present(folder, name):
            apply_patches(folder, {name: {"chat_template": template}})
    write_text(folder / TEMPLATE_FILE, template)


def templates_in(file: Path) -> Templates:
    """Those of one JSON file, such as a tokenizer's config."""
    with _reading(file):
        return _by_name(read_json(file).get("chat_template"))


def image_settings(folder: Path) -> JsonObject | None:
    if not _has_own(folder, IMAGE_FILE, "image_processor"):
        return None
    from transformers import ImageProcessingMixin

    with _reading(folder):
        return ImageProcessingMixin.get_image_processor_dict(folder)[0]


def video_settings(folder: Path) -> JsonObject | None:
    """None also where videos only borrow the settings of images."""
    if not _has_own(folder, VIDEO_FILE, "video_processor"):
        return None
    from transformers import BaseVideoProcessor  # it imports torchvision

    with _reading(folder):
        return BaseVideoProcessor.get_video_processor_dict(folder)[0]


def store_settings(folder: Path, image: JsonObject | None, video: JsonObject | None) -> None:
    """Into every file that holds that processor. Files that agree stay as they are."""
    nested = read_if_present(folder, NESTED_FILE)
    for name, key, settings in ((IMAGE_FILE, "image_processor", image), (VIDEO_FILE, "video_processor", video)):
        if settings is None:
            continue
        if key in nested and _differ(nested[key], settings):
            apply_patches(folder, {NESTED_FILE: {key: settings}})
        # transformers 4 prefers the images' file to the nested settings, for videos too.
        is_read = key not in nested or (folder / name).exists() or (folder / IMAGE_FILE).exists()
        if is_read and _differ(stored := read_if_present(folder, name), settings):
            write_json(folder / name, {k: v for k, v in stored.items() if k == "processor_class"} | settings)


def _differ(first: JsonObject, second: JsonObject) -> bool:
    return first | {"processor_class": None} != second | {"processor_class": None}


def _has_own(folder: Path, name: str, key: str) -> bool:
    return (folder / name).exists() or key in read_if_present(folder, NESTED_FILE)


def _tokenizers(folder: Path) -> Templates:
    if (folder / TEMPLATE_FILE).exists():
        return {"default": (folder / TEMPLATE_FILE).read_text("utf-8")}
    return _by_name(read_if_present(folder, TOKENIZER_FILE).get("chat_template"))


def _by_name(stored: Any) -> Templates:
    if isinstance(stored, list):
        return {each["name"]: each["template"] for each in stored}
    if isinstance(stored, dict):
        return stored
    return {"default": stored} if stored else {}


def read_if_present(folder: Path, name: str) -> JsonObject:
    return read_json(folder / name) if (folder / name).exists() else {}


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The template or processor files of {folder} are damaged. Save them again. transformers says: {error}"
        ) from None
