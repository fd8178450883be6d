"""Reading a row's fields, so that none is passed over unnoticed."""

import json
import math
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from megatron_patch.data.sources.literals import STRINGS, unpack
from megatron_patch.data.sources.row import RowError

_REPR = reprlib.Repr(maxstring=60, maxlevel=2)
_REPR.repr_Struct = _REPR.repr_dict  # type: ignore[attr-defined]

PROMPTS = ("query", "instruction", "prompt", "question", "problem")
RESPONSES = ("response", "output", "completion", "solution", "answer")
ROLE_FIELDS = ("role", "from", "speaker")  #: of a message, as are the next
CONTENT_FIELDS = ("content", "value", "text")
REASONING = ("reasoning_content", "thinking")

NOTHING = ("[]", "{}", "null")  #: some exports write an absent list as JSON inside a string
KTO = ("preference data", "KTO is not supported. Keep the rows that are labelled true, without the field.")

# Fields that change what a sample means, and that a record cannot express: (cause, remedy) -> names.
_UNSUPPORTED = {
    KTO: "kto_tag",
    ("distillation", "Distillation is not supported. Remove the field to train on the answers alone."): (
        "teacher_prompt teacher_messages teacher_logits teacher_logprobs teacher_logps teacher_log_probs "
        "teacher_topk_logits teacher_topk_logprobs"
    ),
    ("audio", "Remove the field to train without the sound."): "audio audios audio_path audio_url speech",
}
# Those that only some dialects read.
_MISPLACED = {
    ("tool use", "Give it in the row of a conversation, beside `messages`."): "tools functions",
    ("tool use", "Give it in an assistant's turn."): "tool_calls function_call",
    ("preference data", "Give the row a prompt, `chosen` and `rejected`, or keep only the preferred answer."): (
        "chosen rejected rejected_response rejected_messages rejected_images"
    ),
}
_UNSUPPORTED_BY_NAME, _MISPLACED_BY_NAME = (
    {name: reason for reason, names in table.items() for name in names.split()} for table in (_UNSUPPORTED, _MISPLACED)
)
_NORMALISED = {"real": False, "norm1": True}
FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Fields that take a list or an object, which a table may hold as text.
_PACKED_FIELDS = {
    *("messages", "conversations", "conversation", "history", "texts", "text_list", "image_info", "captions"),
    *("questions", "qa", "qa_pairs", "answers", "answer_weights", "weights", "weight", "answer_scores", "scores"),
    *("image", "images", "image_paths", "video", "videos", "video_paths", "frames", "file_names"),
    *("clip", "fps", "sample_fps", "objects", "choices", "options"),
}


def show(value: Any) -> str:
    return _REPR.repr(value)


def is_empty(value: Any) -> bool:
    """Missing, null and empty all mean the same. Zero and false are values."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str | bytes | list | dict) and not value)


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if is_empty(value) else [value]


def as_entries(listed: Any) -> Any:
    """Hugging Face datasets store a sequence of objects as an object of equally long lists."""
    columns = list(listed.values()) if isinstance(listed, dict) else []
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [type(listed)(zip(listed, values, strict=True)) for values in zip(*columns, strict=True)]
    return listed


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_empty(value):
        raise RowError("missing text", f"{what} is missing or null. Fill it in, or remove the row.")
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return str(value)
    raise RowError("not text", f"{what} is {show(value)}. Write it as a string.")


def as_json(value: Any) -> str:
    """As `json.dumps` writes it, except that numbers keep their spelling."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, bytes):
        raise RowError("not text", "a turn's text would hold bytes. Give an image in `images`, or with --image.")
    if isinstance(value, float | Decimal):
        return str(value) if math.isfinite(value) else "null"
    return json.dumps(value, ensure_ascii=False, default=str)


def as_id(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():  # pandas turns a column with a gap into floats
        value = int(value)
    return None if is_empty(value) else str(value)


def as_number(value: Any, what: str) -> float:
    """A finite number that is not negative."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise RowError("bad number", f"{what} is {show(value)}. Give a number that is not negative.")
    return number


def _unpacked(name: str, value: Any) -> Any:
    if name in ("caption", "label"):  # more often a text, which may be JSON
        return unpack(value, name, STRINGS)
    return unpack(value, name) if name in _PACKED_FIELDS or name.endswith("_file_names") else value


class Fields:
    """An object whose fields are taken out as they are understood. Names are matched in any case."""

    def __init__(self, value: Any, what: str, unused: set[str] | None = None) -> None:
        if not isinstance(value, dict):
            raise RowError("not an object", f"{what} is {show(value)}. Write it as an object with named fields.")
        self.unused = set() if unused is None else unused  #: shared by a row and the objects inside it
        self.needs_answer = True  #: False for a row that a model is to answer
        self.names: set[str] = set()  #: those of empty fields too
        self.left: dict[str, Any] = {}
        self.given: dict[str, Any] = {}  #: every field, also when it is empty or has been taken
        for key, item in value.items():
            name = key.strip().lower()
            self.names.add(name)
            if isinstance(item, str):
                with suppress(RowError):  # raised when the field is taken
                    item = _unpacked(name, item)
            self.given[name] = self.left.get(name, item)
            if not is_empty(item) and self.left.setdefault(name, item) is not item and self.left[name] != item:
                raise RowError("ambiguous row", f"`{name}` is given twice with different values. Keep one.")

    def describe(self) -> str:
        names = [name[:60] for name in self.given]
        return f"the row's columns are {', '.join(names[:100]) or 'none'}{', ...' * (len(names) > 100)}"

    def column(self, name: str) -> Any:
        """The value of a column that the user names."""
        if name not in self.given:
            raise RowError("missing column", f"there is no `{name}`: {self.describe()}. Name one of those.")
        return _unpacked(name, self.given[name])

    def inner(self, value: Any, what: str) -> "Fields":
        return Fields(value, what, self.unused)

    def has(self, *names: str) -> bool:
        return any(name in self.left for name in names)

    def peek(self, *names: str) -> Any:
        """The value of the first of these fields that has one, or None. It is not taken."""
        return next((self.left[name] for name in names if name in self.left), None)

    def take(self, *synonyms: str) -> Any:
        """The value that goes by any of these names, or None."""
        found = {name: self.left.pop(name) for name in synonyms if name in self.left}
        values = [_unpacked(name, value) for name, value in found.items()]
        if any(as_list(value) != as_list(values[0]) for value in values[1:]):
            raise RowError("ambiguous row", f"`{'` and `'.join(found)}` differ. Keep one.")
        if values:
            return values[0]
        return "" if any(self.given.get(name) == "" for name in synonyms) else None

    def take_first(self, *names: str) -> Any:
        """The value of the first of these fields that has one. The others stay."""
        filled = [name for name in names if name in self.left]
        return self.take(filled[0]) if filled else self.take(*names)

    def refuse(self, names: Iterable[str], cause: str, remedy: str) -> None:
        for name in names:
            if name in self.left:
                raise RowError(cause, f"`{name}` cannot be honoured. {remedy}")

    def refuse_unsupported(self, reasons: dict[str, tuple[str, str]] = _UNSUPPORTED_BY_NAME) -> None:
        for name, value in list(self.left.items()):
            if value in NOTHING:
                if name in ("objects", *REASONING):
                    del self.left[name]
            elif name in reasons:
                self.refuse([name], *reasons[name])

    def finish(self, prefix: str = "") -> None:
        """Notes the fields that nothing took, for the report."""
        self.refuse_unsupported()
        self.refuse_unsupported(_MISPLACED_BY_NAME)
        self.refuse(["objects"], "grounding objects", "Give it in the row of a conversation, with one answer.")
        self.refuse(REASONING, "separate reasoning", "Give it with an assistant's turn, or beside one response.")
        self.unused.update(prefix + name for name in self.left)


def as_coordinates(value: Any, what: str, counts: tuple[int, ...] = ()) -> tuple[float, ...]:
    """Finite numbers: as many as one of `counts`, or without those, any number of pairs."""
    try:
        numbers = tuple(map(float, value)) if isinstance(value, list) else (math.nan,)
    except (TypeError, ValueError, OverflowError):
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)) or (len(numbers) not in counts if counts else len(numbers) % 2):
        wanted = " or ".join(map(str, counts)) or "pairs of"
        raise RowError("bad coordinates", f"{what} is {show(value)}. Give a flat list of {wanted} numbers.")
    return numbers


def take_normalised(holder: Fields) -> bool:
    name = holder.take("bbox_type") or "real"
    normalised = _NORMALISED.get(str(name).strip().lower())
    if normalised is None:
        raise RowError("bad coordinates", f"`bbox_type` is {show(name)}. Use real for pixels, or norm1 for 0 to 1.")
    return normalised


def take_size(row: Fields) -> tuple[int, int] | None:
    if not (row.has("width") and row.has("height")):
        return None
    return round(as_number(row.take("width"), "`width`")), round(as_number(row.take("height"), "`height`"))
