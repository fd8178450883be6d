"""Small files, and outputs that appear whole or not at all."""

import errno
import itertools
import json
import math
import multiprocessing.util
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from megatron_patch.errors import UserError, os_error_in

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_YAML_VALUES, _MAX_YAML_LEVELS = 2_000_000, 64
_KEPT_YAML_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it takes a loop of links. new/../old does not exist as typed, but will once new does."""
    return Path(os.path.realpath(path))


def require_free(path: Path) -> None:
    """Refuses a destination that holds anything, or where no folder can be made."""
    folder = real_path(path)
    with writing(path):
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise UserError(f"{path} already exists and is not empty. Remove it, or choose another folder.")
    require_room(path, folder)


def require_room(path: Path, folder: Path) -> None:
    """Refuses the output `path` unless files can be made in `folder`, which need not exist yet."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise UserError(f"Cannot write {path}: {nearest} is not a folder. Choose another place.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write {path}: {nearest} is read-only. Choose another place.")


@contextmanager
def writing(path: Path, verb: str = "write") -> Iterator[None]:
    """Reports a failure to write `path`, or what is staged for it. An input's failure passes."""
    try:
        yield
    except Exception as error:
        if (cause := os_error_in(error)) is None:
            raise
        named = (real_path(Path(name)) for name in (cause.filename, cause.filename2) if isinstance(name, str | Path))
        if cause.errno not in _NO_ROOM and not any(_belongs_to(real_path(path), file) for file in named):
            raise
        raise UserError(f"Cannot {verb} {path}: {cause.strerror}. Check the free space and the path.") from None


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `path` if the block succeeds."""
    require_free(path)
    final = real_path(path)
    must_stay = final.is_mount() or final == Path.cwd() or (final.exists() and not os.access(final.parent, os.W_OK))
    staging = final / staging_path(final).name if must_stay else staging_path(final)
    taken = UserError(f"{path} was written by something else meanwhile, and is left as it is. Choose another folder.")
    try:
        with writing(path, "make"):
            staging.mkdir(parents=True)
            yield staging
            if must_stay:  # so it is filled instead
                if list(final.iterdir()) != [staging]:
                    raise taken
                for entry in list(staging.iterdir()):
                    publish(entry, final / entry.name)
                return
            try:
                publish(staging, final)
            except OSError as error:
                raise taken if error.errno in (errno.ENOTEMPTY, errno.EEXIST) else error from None
    finally:
        discard_folder(staging)


def discard_folder(folder: Path) -> None:
    """An unfinished one, which may be large and hidden. So a second Ctrl-C does not stop this."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
    except KeyboardInterrupt:
        discard_folder(folder)
        raise


_scratch_root: Path | None = None


def keep_scratch_in(folder: Path) -> None:
    """For a process that may be killed, by one that then removes `folder`."""
    global _scratch_root
    _scratch_root = folder


def scratch_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="megatron-patch-", dir=_scratch_root))
    # Unlike atexit, this also runs in a rank that multiprocessing started, and never in that rank's children.
    multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return folder


def staging_path(path: Path) -> Path:
    """A hidden name beside `path`. It is random, since writers on two nodes may have the same process id."""
    return path.with_name(_staging_prefix(path) + secrets.token_hex(4))


def publish(staging: Path, final: Path) -> None:
    """Renames a file or folder once its content is on the disk, so that a power cut cannot leave it half written."""
    for path in (staging, *staging.rglob("*")):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    staging.replace(final)


def free_path(path: Path, numbered: str = "{path.stem}-{number}{path.suffix}") -> Path:
    """`path`, or if that is taken, the first free name with a number from 2 on."""
    others = (path.with_name(numbered.format(path=path, number=number)) for number in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if not os.path.lexists(each))


def set_aside(path: Path, label: str) -> Path:
    """Renames it to NAME.LABEL, with a number if that is taken."""
    return path.rename(free_path(path.with_name(f"{path.name}.{label}"), "{path.name}{number}"))


def remove_matching(folder: Path, patterns: Iterable[str]) -> None:
    for file in {file for pattern in patterns for file in folder.glob(pattern)}:
        file.unlink()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_yaml(path: Path, what: str = "", parse: Callable[..., Any] = yaml.load) -> Any:
    """Plain values, or with `parse=yaml.compose`, nodes that know their lines. Messages say `what` it is."""
    try:
        return parse(path.read_bytes(), _YamlLoader)
    except OSError as error:
        raise UserError(f"Cannot read {what}{path}: {error.strerror or error}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "in").split())
        raise UserError(f"{path} is not valid YAML: {cause}. Correct it, and save it as UTF-8.") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """A file name that is not UTF-8 holds halves of characters. They are written as escapes, which JSON reads back."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, content: bytes) -> None:
    """Raises an OSError that names `path`."""
    staging = staging_path(path)
    try:
        staging.write_bytes(content)
        publish(staging, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            staging.unlink()


def _staging_prefix(path: Path) -> str:
    return f".{path.name[:50]}.partial-"  # a name has at most 255 bytes, and a character up to 4


def _belongs_to(output: Path, file: Path) -> bool:
    staged = any(part.startswith(_staging_prefix(output)) for part in file.parts)
    return staged or file.is_relative_to(output) or file in output.parents


class _YamlLoader(yaml.SafeLoader):
    """Scalars stay text, since YAML 1.1 reads 1e-3 as a string and a folder named 010 as eight."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_YAML_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._extents: dict[yaml.Node, tuple[float, float]] = {}  # values and levels, with aliases written out

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Aliases let a few lines stand for billions of values, or for a list that holds itself."""
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:
            return node
        values, levels = 1.0, 1.0
        if not isinstance(node, yaml.ScalarNode):
            for child in itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
                its_values, its_levels = self._extents.get(child, (math.inf, math.inf))  # unfinished, so a loop
                values, levels = values + its_values, max(levels, 1 + its_levels)
        if values > _MAX_YAML_VALUES or levels > _MAX_YAML_LEVELS:
            problem = f"it has more than {_MAX_YAML_VALUES:,} values or {_MAX_YAML_LEVELS} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        self._extents[node] = values, levels
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """PyYAML would keep the last of two equal keys."""
        for mapping in (each for each in self._extents if isinstance(each, yaml.MappingNode)):
            seen = set()
            for key, _ in mapping.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(str(key.value))
        return super().construct_document(node)
