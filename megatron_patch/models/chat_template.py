"""`model.chat_template`: the template that a user names, and a model's files with that one in place of their own."""

from pathlib import Path

from megatron_patch.checkpoint.descriptions import copy_descriptions, read_templates, replace_template, templates_in
from megatron_patch.checkpoint.hub import fetch
from megatron_patch.checkpoint.manifest import DESCRIPTIONS, is_megatron_checkpoint
from megatron_patch.checkpoint.runs import model_of_run
from megatron_patch.errors import UserError
from megatron_patch.files import scratch_folder
from megatron_patch.models.family import family_of

_FORMS = "Give a .jinja file, a chat_template.json or tokenizer_config.json, or a model's folder or hub id."
_FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")  #: a mistyped file must not pass for a hub id
_MOST_BYTES = 16 << 20  #: a tokenizer_config.json may list many thousand tokens


def files_with_template(files: Path, named: str) -> Path:
    """A copy of the model's describing files. Checkpoints and exports are made from it, so `named` may go."""
    family_of(files).check_takes_template(files)
    template = read_named_template(named)
    copy_descriptions(files, folder := scratch_folder(), {})
    replace_template(folder, template)
    return folder


def read_named_template(named: str) -> str:
    path = Path(named)
    is_file = path.is_file() or (path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir())
    try:
        template = _of_file(path) if is_file else _of_model(named)
    except UserError as error:
        raise UserError(f"model.chat_template={named} cannot be used. {error} {_FORMS}") from None
    if not (isinstance(template, str) and template.strip("\ufeff \r\n")):
        raise UserError(f"model.chat_template={named} holds no chat template. {_FORMS}")
    return template.removeprefix("\ufeff").replace("\r\n", "\n")


def _of_file(path: Path) -> str | None:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise UserError(f"It has more than {_MOST_BYTES >> 20} MiB.")
        return templates_in(path).get("default") if path.suffix.lower() == ".json" else path.read_text("utf-8")
    except OSError as error:
        raise UserError(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError("It is not saved as UTF-8.") from None


def _of_model(named: str) -> str | None:
    folder = model_of_run(fetch(named, weights=False))
    return read_templates(folder / DESCRIPTIONS if is_megatron_checkpoint(folder) else folder).get("default")
