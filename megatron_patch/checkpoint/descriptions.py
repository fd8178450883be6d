"""The files that describe a model: its config, tokenizer, template and processor. No other file is ever copied."""

import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from megatron_patch.files import read_json, remove_matching, write_json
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

Patches = dict[str, dict[str, Any]]  #: file name -> top-level JSON keys to set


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
    for name, keys in patches.items():
        file = folder / name
        content = read_json(file) if file.exists() else {}
        if content | keys != content:
            write_json(file, content | keys)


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
    return sorted(each.name + "/" * each.is_dir() for each in others if not _WEIGHTS.fullmatch(each.name))


def overlay_descriptions(base: Path, adapter: Path, destination: Path) -> None:
    """Copies the base's files, with the adapter's tokenizer, template and processors in place of the base's."""
    from megatron_patch.checkpoint import processors  # it imports transformers

    templates = processors.adapters_templates(base, adapter)
    image, video = (read(adapter) or read(base) for read in (processors.image_settings, processors.video_settings))
    copy_descriptions(base, destination, {})
    if _matching(adapter, _VOCABULARIES):  # a whole tokenizer, which a file of the base's could outrank
        remove_matching(destination, _TOKEN_FILES)
    own = _matching(adapter, (*_TOKEN_FILES, TOKENIZER_FILE, GENERATION_FILE, *PROCESSOR_FILES))
    _copy(own | _of_attachments(adapter) | _code(adapter), adapter, destination)
    processors.store_templates(destination, templates)
    processors.store_settings(destination, image, video)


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
