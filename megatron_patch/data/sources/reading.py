"""What a user says about how annotation files are to be read, with the templates that build turns from columns."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.errors import UserError

_FORMATS = ("options", "letter", "json", "any")
# {path} or {path:format}. Outside its square brackets a path has no comma, colon or quote, unlike JSON.
_FIELD = r"""\{ *(?P<path>[\w%#$@(][^][{}:,"\n]*(?:\[[^][{}]+\][^][{}:,"\n]*)*)(?::(?P<format>[^\s{}"']+))?\}"""
_NEWLINE = re.compile(r"\\n(?!(abla|eq?|eg|u|ot|otin|ewline|leq|geq)\b)")  # unless it begins a command of LaTeX


@dataclass(frozen=True)
class Field:
    path: str  #: in lower case, such as `meta.choices[answer]`
    format: str | None
    is_quoted: bool  #: whether it stands within a string, in a template that is JSON

    @property
    def columns(self) -> list[str]:
        """Those that the path may start from, the longest first, since a name may hold dots."""
        words = self.path.partition("[")[0].split(".")
        return [".".join(words[:count]) for count in range(len(words), 0, -1)]


@dataclass(frozen=True)
class Template:
    parts: tuple[str | Field, ...]
    is_json: bool = False

    @property
    def fields(self) -> list[Field]:
        return [part for part in self.parts if isinstance(part, Field)]


@cache
def parse_template(text: str) -> Template:
    doubles_braces = "{{" in text  # otherwise a brace that starts no field stands for itself, as in JSON
    parts: list[str | Field] = []
    outline, end = "", 0  # the text with null for each field
    for found in re.finditer(_FIELD + (r"|\{\{|\}\}|\Z" if doubles_braces else r"|\Z"), text):
        brace = "" if found["path"] else found[0][:1]
        parts.append(plain := text[end : found.start()] + brace)
        outline, end = outline + plain, found.end()
        if found["path"]:
            if found["format"] not in (None, *_FORMATS):
                raise UserError(f"In {text!r}, :{found['format']} is no format. Use :{', :'.join(_FORMATS)}, or none.")
            is_quoted = re.sub(r"\\.", "", outline).count('"') % 2 == 1
            parts.append(Field(found["path"].strip().lower(), found["format"], is_quoted))
            outline += "null"
    if not text.strip() or (_leaves_a_field_open(outline) and not doubles_braces):
        raise UserError(f"The template {text!r} is empty or has an open field. Write {{column}}, or {{{{ for a brace.")
    if _is_json(outline):
        return Template(tuple(filter(None, parts)), is_json=True)
    return Template(tuple(_with_newlines(part) if isinstance(part, str) else part for part in parts if part))


def _leaves_a_field_open(outline: str) -> bool:
    is_unbalanced = outline.count("{") > outline.count("}")
    return bool(re.search(r"\{\w" if is_unbalanced else r"\{\w+\[", outline))


def _is_json(outline: str) -> bool:
    try:
        return isinstance(json.loads(re.sub("<image>|<video>", "", outline).replace("<bbox>", "null")), dict | list)
    except (ValueError, RecursionError):
        return False


def _with_newlines(text: str) -> str:
    r"""A shell passes \n on as two characters. With its backslash doubled, it stays so."""
    return r"\n".join(_NEWLINE.sub("\n", run) for run in text.split(r"\\n"))


@dataclass(frozen=True)
class Columns:
    question: str | None = None  #: a template, as is the answer
    answer: str | None = None
    images: tuple[str, ...] = ()  #: the columns that hold a row's images or videos
    system: str | None = None

    def __post_init__(self) -> None:
        for text in (text for text in (self.question, self.answer) if text is not None):
            template = parse_template(text)
            is_whole_answer = text != self.question and len(template.parts) == 1
            if any(field.format == "any" for field in template.fields) and not is_whole_answer:
                raise UserError(f"In {text!r}, :any can only be the whole answer, as in --answer '{{labels:any}}'.")

    @property
    def in_templates(self) -> frozenset[str]:
        fields = [field for text in (self.question, self.answer) if text for field in parse_template(text).fields]
        indexes = (index.strip() for field in fields for index in re.findall(r"\[(?!-?\d+\])(.+?)\]", field.path))
        return frozenset(indexes).union(*(field.columns for field in fields))

    @property
    def names(self) -> frozenset[str]:
        """The columns that it may read, in lower case. For `{a.b}` these are both `a` and `a.b`."""
        return self.in_templates | {name.strip().lower() for name in self.images}


@dataclass(frozen=True)
class Reading:
    media_roots: Sequence[Path] = ()
    columns: Columns = Columns()
    bit_depth: int | None = None  #: of the levels in 16-bit images that do not state theirs

    @classmethod
    def of(cls, data: DataConfig) -> "Reading":
        columns = Columns(data.question, data.answer, tuple(data.image), data.system)
        return cls(list(map(Path, data.media_root)), columns, data.bit_depth)


#: Rows in a known dialect, with their media beside their file.
AS_THEY_ARE = Reading()
