"""From a hub id to a local folder. The hub limits requests, so nothing is asked twice, or by every rank."""

import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import filter_repo_objects

from megatron_patch.checkpoint.descriptions import CARD_FILE
from megatron_patch.checkpoint.huggingface import INDEX, MODEL_FILES, TRAINER_FILES, WEIGHT_FILES, is_adapter
from megatron_patch.errors import UserError

# A checkpoint's code is only ever copied, for an export in a format that needs it.
_SMALL_FILES = (
    *("*.json", "*.txt", "*.jinja", "*.model", "*.py"),
    *("*LICEN[CS]E*", "NOTICE*", "COPYING*", "USE_POLICY*"),
)
_DATASET_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?:/(.*))?")
_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class _Snapshot:
    """The files of a commit that were asked for."""

    repository: str
    commit: str
    files: tuple[str, ...]

    @property
    def folder(self) -> Path:
        """In this process's cache."""
        return _cache_folder(self.repository, "model", self.commit)

    @property
    def is_here(self) -> bool:
        return self.folder.is_dir() and all((self.folder / name).exists() for name in self.files)


def _cache_folder(repository: str, kind: str, commit: str) -> Path:
    name = repo_folder_name(repo_id=repository, repo_type=kind)
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / name / "snapshots" / commit


type Gather = Callable[[Any], list[Any]]  #: from this rank's value to every rank's

_commits: dict[tuple[str, str | None], str] = {}  #: by repository and revision
_snapshots: dict[tuple[str, str, bool], _Snapshot] = {}  #: by repository, commit, and whether it has the weights
_datasets: dict[tuple[str, str | None], "DatasetRepository"] = {}  #: by name and revision
_ranks: ContextVar[tuple[int, Gather] | None] = ContextVar("ranks", default=None)
_pins: ContextVar[tuple[Mapping[str, str], dict[str, str]] | None] = ContextVar("pins", default=None)


def is_hub_id(path: str) -> bool:
    """True for owner/name or owner/name@revision.

    But not if a local folder has the owner's name: a mistyped path must not start a download.
    """
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\S+)?", path)) and not Path(path.partition("/")[0]).is_dir()


def lacks_weights(path: str | None) -> bool:
    """Whether it is a folder of configs alone."""
    if not (path and Path(path, "config.json").exists()):
        return False
    return not any(any(Path(path).glob(pattern)) for pattern in WEIGHT_FILES)


def weights_are_elsewhere(path: str | None) -> bool:
    """Whether they are on the hub, or have yet to be copied."""
    return bool(path and (is_hub_id(path) or lacks_weights(path)))


def split_revision(hub_id: str) -> tuple[str, str | None]:
    repository, _, revision = hub_id.partition("@")
    return repository, revision or None


@contextmanager
def fetching_together(rank: int, gather: Gather) -> Iterator[None]:
    """Inside, all ranks must make the same calls of `fetch`. Rank 0 then chooses the commit for all."""
    token = _ranks.set((rank, gather))
    try:
        yield
    finally:
        _ranks.reset(token)


@contextmanager
def pinned(commits: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Inside, these hub ids mean these commits. What it yields gets the commit of each id that is fetched."""
    used: dict[str, str] = {}
    token = _pins.set((commits, used))
    try:
        yield used
    finally:
        _pins.reset(token)


def fetch(path: str, *, weights: bool, revision: str | None = None) -> Path:
    """A local folder as it is, or a hub repository's snapshot, whose name is its commit."""
    repository, named_revision = split_revision(path)
    revision = revision or named_revision
    name = f"{repository}@{revision}" if revision else repository
    rank, gather = _ranks.get() or (0, lambda own: [own])
    pins, used = _pins.get() or ({}, {})

    snapshot = None
    if rank == 0 and not _is_folder(path):
        snapshot = _snapshot(repository, pins.get(name, revision), weights)
    if (snapshot := gather(snapshot)[0]) is None:
        if not Path(path).is_dir():
            raise UserError(f"{socket.gethostname()} has no folder {path}. The model needs the same path on each node.")
        return Path(path)
    _bring_to_every_node(snapshot, weights, rank, gather)
    used[name] = snapshot.commit
    return snapshot.folder


def _is_folder(path: str) -> bool:
    """Otherwise it is a hub id."""
    if Path(path).is_dir():
        return True
    if Path(path).exists():
        raise UserError(f"The model {path} is a file. Give the folder that holds config.json.")
    if not is_hub_id(path):
        raise UserError(f"The model folder {path} does not exist.")
    return False


def _bring_to_every_node(snapshot: _Snapshot, weights: bool, rank: int, gather: Gather) -> None:
    """Rank 0 has it by now, so nodes that share its cache ask nothing, and never write beside it."""
    own = None if snapshot.is_here else (socket.gethostname(), snapshot.folder)
    lacking = gather(own)
    if not any(lacking):
        return
    if own and lacking.index(own) == rank:
        _snapshot(snapshot.repository, snapshot.commit, weights)
    gather(None)
    if not snapshot.is_here:  # containers may have one name and one path, but not one disk
        _snapshot(snapshot.repository, snapshot.commit, weights)


def _snapshot(repository: str, revision: str | None, weights: bool) -> _Snapshot:
    commit = _commits.get((repository, revision), revision)
    if commit and (known := _snapshots.get((repository, commit, weights))) and known.is_here:
        return known
    if weights:
        snapshot = _download_weights(_snapshot(repository, revision, weights=False))
    else:
        snapshot = _download(repository, commit, _SMALL_FILES)
    _commits[repository, revision] = snapshot.commit
    _snapshots[repository, snapshot.commit, weights] = snapshot
    return snapshot


def _download_weights(small: _Snapshot) -> _Snapshot:
    which = (small.repository, small.commit)
    if is_adapter(small.folder):
        return _download(*which, _SMALL_FILES + WEIGHT_FILES, (*TRAINER_FILES, *MODEL_FILES, "checkpoint-*"))
    # The card names the licence. It only comes along with the weights, so that a cache without it needs no network.
    card = () if any(file.suffix in (".safetensors", ".bin") for file in small.folder.iterdir()) else (CARD_FILE,)
    snapshot = _download(*which, (*_SMALL_FILES, *card, "*.safetensors"))
    if any(small.folder.glob("model*.safetensors")) or (small.folder / INDEX).exists():
        return snapshot
    return _download(*which, (*_SMALL_FILES, "pytorch_model*.bin"))


def _download(repository: str, revision: str | None, wanted: Iterable[str], unwanted: Iterable[str] = ()) -> _Snapshot:
    patterns: dict[str, Any] = {"allow_patterns": list(wanted), "ignore_patterns": list(unwanted)}
    try:
        folder = Path(snapshot_download(repository, revision=revision, **patterns))
    except Exception as error:  # the hub's client has no common base class for HTTP, network and cache errors
        if not (cached := _cached_commit(repository, revision, patterns)):
            raise _explain(error, repository, revision) from None
        folder = cached
    names = (str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    return _Snapshot(repository, folder.name, tuple(filter_repo_objects(names, **patterns)))


def _cached_commit(repository: str, revision: str | None, patterns: dict[str, Any]) -> Path | None:
    """Without the hub, version 1 of its client falls back on the cache only if it is given a branch or a tag."""
    if re.fullmatch("[0-9a-f]{40}", revision or ""):
        with suppress(OSError):
            return Path(snapshot_download(repository, revision=revision, local_files_only=True, **patterns))
    return None


def _explain(error: BaseException, repository: str, revision: str | None, kind: str = "model") -> UserError:
    answer = error  # the client wraps the hub's answer in a complaint about its cache
    while not isinstance(answer, errors.HfHubHTTPError) and answer.__cause__:
        answer = answer.__cause__
    status = getattr(getattr(answer, "response", None), "status_code", None)
    page = f"{constants.ENDPOINT}/{'datasets/' * (kind == 'dataset')}{repository}"
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(answer, errors.GatedRepoError):
        return UserError(f"The {kind} {repository} is gated. Ask for access at {page}, and {log_in}.")
    if isinstance(answer, errors.RepositoryNotFoundError):
        reason = f"it has no such {kind}. Check the name; if the {kind} is private, {log_in}."
    elif isinstance(answer, errors.RevisionNotFoundError):
        reason = f"the {kind} has no such branch, tag or commit."
    elif status == 429:
        reason = f"it has had too many requests (429). Try again in five minutes; for a higher limit, {log_in}."
    else:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    what = f"its revision {revision}" if revision else "it"
    subject = (
        f"The model {repository} is not a folder" if kind == "model" else f"The dataset {repository} was asked for"
    )
    return UserError(f"{subject}, and the Hugging Face Hub did not give {what}: {reason}")


@dataclass(frozen=True)
class DatasetRepository:
    name: str
    commit: str
    files: tuple[str, ...]  #: all but the hidden ones

    @property
    def folder(self) -> Path:
        return _cache_folder(self.name, "dataset", self.commit)

    def fetch(self, file: str) -> Path:
        if not (self.folder / file).exists():
            try:
                hf_hub_download(self.name, file, repo_type="dataset", revision=self.commit)
            except Exception as error:
                raise _explain(error, self.name, None, "dataset") from None
        return self.folder / file

    def fetch_all(self, files: Iterable[str]) -> None:
        """Not with `snapshot_download`, which would match each file against each name."""
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(self.fetch, files))


def open_dataset_repository(address: str) -> tuple[DatasetRepository, str]:
    """And the path or pattern within it that the address ends with."""
    name, revision, within = _dataset_parts(address)
    if (name, revision) not in _datasets:
        try:
            commit = str(HfApi().dataset_info(name, revision=revision).sha)
            files = HfApi().list_repo_files(name, repo_type="dataset", revision=commit)
        except Exception as error:
            raise _explain(error, name, revision, "dataset") from None
        shown = sorted(file for file in files if not re.search(r"^/|(^|/)\.|\\", file))
        _datasets[name, revision] = DatasetRepository(name, commit, tuple(shown))
    return _datasets[name, revision], within


def dataset_name(address: str) -> str:
    return _dataset_parts(address)[0]


def cached_model(repository: str, commit: str) -> Path:
    """Where its files are, if it has been fetched. The hub is not asked."""
    return _cache_folder(repository, "model", commit)


def dataset_at(address: str, commit: str) -> str:
    name, _, within = _dataset_parts(address)
    return f"hf://datasets/{name}@{commit}/{within}"


def _dataset_parts(address: str) -> tuple[str, str | None, str]:
    if not (match := _DATASET_ADDRESS.fullmatch(address)):
        raise UserError(f"{address} is no dataset's address. Write hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    return match[1], match[2] and unquote(match[2]), (match[3] or "").rstrip("/")
