"""The error that users see as a message rather than a traceback."""

import difflib
import os
import re
from collections.abc import Iterable

#: Control characters but for tab and newline, changes of the writing direction, and halves of characters.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Bad input or an option that cannot be honoured. The message names the cause and the remedy."""


def printable(text: str) -> str:
    """What a dataset or a model wrote must not steer the terminal."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, with a leading space; empty if none is close."""
    closest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""


def os_error_in(error: BaseException) -> OSError | None:
    """The failure of the file system that `error` is, or that a library reports in a type of its own."""
    if isinstance(error, OSError):
        return error
    if isinstance(error, UserError):
        return None
    if code := re.search(r"\(os error (\d+)\)", str(error)):  # Rust's wording, from safetensors and tokenizers
        return OSError(int(code[1]), os.strerror(int(code[1])))
    # torch.save fails once more as it closes its file.
    return error.__context__ if type(error) is RuntimeError and isinstance(error.__context__, OSError) else None


def storage_error(error: OSError) -> UserError:
    """For a failure of the file system that no closer handler has explained."""
    where, cause = error.filename or "a file", error.strerror or error
    return UserError(f"Cannot read or write {where}: {cause}. Check the path, its rights and the free space.")
