"""What the built-in parts and plugins register, and how plugins are found. It imports nothing heavy.

Wherever an object is asked for, the text "module:name" may stand for it. It is then imported on first use.
"""

import importlib
import importlib.util
import pkgutil
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.errors import UserError

if TYPE_CHECKING:
    from megatron_patch.config.keys import Keys
    from megatron_patch.data.record import Payload
    from megatron_patch.data.sources.draft import Draft, RowMedia
    from megatron_patch.data.sources.fields import Fields
    from megatron_patch.inference.metrics import Corpus
    from megatron_patch.inference.scoring import Answered
    from megatron_patch.models.attachment import Attachment
    from megatron_patch.models.family import Family
    from megatron_patch.tasks.base import Task
    from megatron_patch.training.callbacks import Callback

ENTRY_POINT_GROUP = "megatron_patch.plugins"
INSTALL_IT = "If a plugin provides it, install that, or add --plugin FILE_OR_MODULE."
_LINE_FIELDS = (
    *("model", "dataset", "id", "source", "row", "columns", "error", "detail", "loss", "labels", "correct"),
    *("question", "reasoning", "answer", "finished", "prompt_tokens", "answer_tokens", "shapes", "references"),
    *("tool_calls", "captioned", "eval_loss", "eval_token_accuracy", "rows", "datasets", "differences"),
)


class Registry[T](Mapping[str, T]):
    """By name, in the order of registration."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._entries: dict[str, T | str] = {}

    def add(self, name: str, entry: T | str) -> None:
        _load_built_ins()  # first, so that a clash is the plugin's fault
        if name in self._entries:
            raise UserError(f"The {self._kind} {name} is registered twice. Rename one, or leave out its plugin.")
        self._entries[name] = entry

    def require(self, name: str, subject: str) -> T:
        """`subject` starts the sentence that refuses an unknown name."""
        if name not in self:
            raise UserError(f"{subject} {name}, which is not installed. Supported: {', '.join(self)}. {INSTALL_IT}")
        return self[name]

    def __getitem__(self, name: str) -> T:
        _load_installed()
        entry = self._entries[name] = resolved(self._entries[name])
        return entry

    def __contains__(self, name: object) -> bool:
        _load_installed()
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        _load_installed()
        return iter(list(self._entries))

    def __len__(self) -> int:
        _load_installed()
        return len(self._entries)


@dataclass(frozen=True)
class FamilyEntry:
    family: "type[Family] | str"
    keys: tuple["type[Keys]", ...]


@dataclass(frozen=True)
class TaskEntry:
    task: "type[Task] | str"
    lineage: tuple[str, ...]  #: its own name, and then those of the tasks that it extends
    keys: tuple["type[Keys]", ...]
    attachment: "Attachment | None"
    viewer: Any
    demo: Callable[[Path | None], None] | str | None
    rates: tuple[float, float] | None = None
    check: Any = None


@dataclass(frozen=True)
class Dialect:
    """One way in which annotation files write a row."""

    #: From the names of the row's fields, in lower case, and the row.
    recognises: Callable[[Set[str], "Fields"], bool]
    #: It calls `row.take(name)` for each field that it reads. It may return the row rewritten as `{"messages": [...]}`.
    read: Callable[["Fields", "RowMedia"], "list[Draft] | dict[str, Any]"]
    hint: str = ""  #: its fields, for the message that rejects a row in no dialect
    finds_own_media: bool = False  #: otherwise `read` is given the row's `images` and `videos`
    image_fields: tuple[str, ...] = ()  #: a row with one of these is about a whole image, and goes by its `image_id`
    answer_fields: tuple[str, ...] = ()  #: those that stay in a row whose question comes from --question


@dataclass(frozen=True)
class MetricEntry:
    function: "Callable[[Answered], float | None] | Corpus | str"
    title: str


FAMILIES: Registry[FamilyEntry] = Registry("family")
TASKS: Registry[TaskEntry] = Registry("task")
DIALECTS: Registry[Dialect] = Registry("dialect")
PAYLOADS: Registry["type[Payload]"] = Registry("kind of record")
CALLBACKS: Registry["type[Callback]"] = Registry("callback")
METRICS: Registry[MetricEntry] = Registry("metric")
COMMANDS: Registry[Callable[..., None]] = Registry("command")

#: model_type -> why no family takes it. A plugin may still register one.
REFUSED_TYPES: dict[str, str] = {}
#: What `load_plugins` has loaded, so that other processes can load the same.
NAMED_PLUGINS: list[str] = []


def register_family(model_type: str, family: "type[Family] | str", *, keys: Sequence["type[Keys]"] = ()) -> None:
    """For the checkpoints with this `model_type` in config.json. Other families refuse its `keys`."""
    FAMILIES.add(model_type, FamilyEntry(family, tuple(keys)))


def register_task(
    name: str,
    task: "type[Task] | str",
    *,
    extends: str | None = "chat",
    keys: Sequence["type[Keys]"] = (),
    attachment: "Attachment | None" = None,
    viewer: Any = None,
    demo: Callable[[Path | None], None] | str | None = None,
    rates: tuple[float, float] | None = None,
    check: Any = None,
) -> None:
    """Makes `train.task=NAME` available. Other tasks refuse its `keys`.

    It trains the models of the task that it `extends`, and inherits that task's keys, attachment and viewer. With None,
    it trains the families that name it as their `task`. `viewer` is the `Viewer` class that `inspect` uses, and `demo`
    the function that `demo --task NAME` calls with the folder to write. `rates` are its own default learning rates, for
    an adapter and for pretrained weights. `check` is the `Check` class with which `verify` takes it.
    """
    if name != name.lower():
        raise UserError(f"A task's name must be in lower case, and {name} is not.")
    entry = TaskEntry(task, (name,), tuple(keys), attachment, viewer, demo, rates, check)
    if extends is not None:
        _load_built_ins()
        if extends not in TASKS._entries:  # a plain look-up would load the other plugins in the middle of this one
            raise UserError(f"The task {name} extends {extends}, which is not registered. Import its plugin first.")
        base = resolved(TASKS._entries[extends])
        lineage, all_keys = (name, *base.lineage), (*base.keys, *keys)
        inherited = attachment or base.attachment, viewer or base.viewer
        entry = TaskEntry(task, lineage, all_keys, *inherited, demo, rates or base.rates, check)
    TASKS.add(name, entry)


def register_dialect(name: str, dialect: Dialect | str) -> None:
    """The dialect that was registered last is asked first, so a plugin's comes before the built-in ones."""
    DIALECTS.add(name, dialect)


def register_payload(kind: str, payload: "type[Payload] | str") -> None:
    """Records of this `kind` hold such a payload."""
    PAYLOADS.add(kind, payload)


def register_callback(name: str, callback: "type[Callback] | str") -> None:
    """Every run makes one, without arguments."""
    CALLBACKS.add(name, callback)


def register_metric(
    name: str, function: "Callable[[Answered], float | None] | Corpus | str", *, title: str | None = None
) -> None:
    """Makes `--metric NAME` available, and NAME the field that holds the score in an answer's line.

    `function` gets an object with the `answer`, its `references` and the `question`. It returns a score, where higher
    is better and 1 is printed as 100, or None for a row that it does not apply to.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UserError(f"A metric's name must be of lower-case letters, digits and underscores, and {name} is not.")
    if name in _LINE_FIELDS:
        raise UserError(f"A metric cannot be named {name}, since results have such a field already. Rename it.")
    METRICS.add(name, MetricEntry(function, title or name))


def register_command(name: str, command: Callable[..., None]) -> None:
    """A function that Typer can run."""
    COMMANDS.add(name, command)


def resolved[T](entry: T | str) -> T:
    if not isinstance(entry, str):
        return entry
    if entry.startswith(f"{__package__}."):
        return pkgutil.resolve_name(entry)
    with _loading(entry):
        return pkgutil.resolve_name(entry)


def attachments() -> list["Attachment"]:
    return list(dict.fromkeys(entry.attachment for entry in TASKS.values() if entry.attachment))


def keys_of_other_tasks(name: str) -> list["type[Keys]"]:
    """The groups that this task does not share."""
    own = TASKS[name].keys
    return [group for entry in TASKS.values() for group in entry.keys if group not in own]


def load_plugins(plugins: Iterable[str]) -> None:
    """Imports each Python file or module once. Only a user's own command or script may name them."""
    _load_installed()
    for plugin in plugins:
        is_file = plugin.endswith(".py") or "/" in plugin
        with _loading(plugin):
            if is_file:
                plugin = str(Path(plugin).expanduser().resolve())
                _import_file(Path(plugin))
            else:
                importlib.import_module(plugin)
        if plugin not in NAMED_PLUGINS:
            NAMED_PLUGINS.append(plugin)


def _load_built_ins() -> None:
    importlib.import_module("megatron_patch.built_in")


@cache
def _load_installed() -> None:
    _load_built_ins()
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        with _loading(f"{entry.name} ({entry.value})"):
            if entry.attr:
                raise UserError("Its entry point must name a module, which registers its parts when it is imported.")
            entry.load()


def _import_file(path: Path) -> None:
    # The name hides no installed module, and is the same in every process.
    name = f"_plugin_{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path)):08x}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError("There is no such Python file. Give a .py file, or the name of a module.")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


@contextmanager
def _loading(plugin: str) -> Iterator[None]:
    """Turns any failure into one line."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot load the plugin {plugin}. {error}") from None
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(f"Cannot load the plugin {plugin}: {cause}{where}. Correct it, or leave it out.") from None
