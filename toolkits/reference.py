"""Prints the reference of keys and commands: python -m toolkits.reference > docs/reference-keys.md"""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import typer

from megatron_patch.cli.main import build_app
from megatron_patch.config.keys import Key, as_typed
from megatron_patch.config.schema import all_keys

INTRODUCTION = """\
# Keys and commands

`python -m toolkits.reference` writes this page from the code.

## Keys

Set a key in a recipe, or as `key=value` after the command. The last column says what may change it once a run has
started: a resume of that run, only a branch with `run.from`, or neither. Where it is empty, the model or the data
that the key gives must stay the same.
"""
MAY_CHANGE = {"start": "neither", "model": "neither", "rows": "branch", "order": "branch", "place": ""}
#: A resume compares these with the stored adapter or shards, and not with the stored keys.
JUDGED_BY_CONTENT = ("lora.rank", "lora.alpha", "lora.dropout", "lora.targets", "data.val_fraction", "data.resampling")


def reference() -> str:
    return "\n".join([INTRODUCTION, *_keys(), *_commands()])


def _keys() -> Iterator[str]:
    keys = all_keys()
    for section in dict.fromkeys(key.group.section for key in keys.values()):
        yield from (f"### {section}", "", _row("Key", "Default", "Meaning", "May change in"), "|---|---|---|---|")
        for name, key in keys.items():
            if key.group.section == section:
                yield _row(f"`{name}`", _default(key.default), _meaning(key), _may_change(name, key))
        yield ""


def _may_change(name: str, key: Key) -> str:
    return "" if name in JUDGED_BY_CONTENT else MAY_CHANGE.get(key.affects, "resume")


def _meaning(key: Key) -> str:
    options = itertools.chain([key.hint], get_args(key.hint))
    words = [f"`{word}`" for option in options if get_origin(option) is Literal for word in get_args(option)]
    return f"{key.description} One of {', '.join(words)}." if len(words) > 1 else key.description


def _default(value: Any) -> str:
    return "" if value in (None, [], {}) else f"`{as_typed(value)}`"


def _commands() -> Iterator[str]:
    program: Any = typer.main.get_command(build_app())
    yield from ("## Commands", "", "`megatron-patch --version` prints the version. Every command takes `--help`.", "")
    for name, command in program.commands.items():
        context = typer.Context(command)
        yield from (f"### {name}", "", inspect.cleandoc(command.help), "")
        yield from (_row("Argument", "Meaning"), "|---|---|")
        for parameter in command.params:
            spelling, meaning = parameter.get_help_record(context)
            if not spelling.startswith("-"):  # Typer follows an argument with its Python type
                spelling = spelling.rpartition(" <")[0] or spelling
            yield _row(f"`{spelling}`", " ".join(meaning.split()))
        yield ""


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(reference(), end="")
