"""From the words after `evaluate` to the models, the rows and each model's keys."""

import itertools
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG
from megatron_patch.checkpoint.manifest import MANIFEST, saved_checkpoints
from megatron_patch.checkpoint.runs import read_stamp
from megatron_patch.config.data import READING_KEYS
from megatron_patch.config.keys import as_typed
from megatron_patch.config.parse import build_config, declared_name
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.finding.address import HUB, Address
from megatron_patch.data.finding.folders import could_give_rows
from megatron_patch.data.listing import holds_annotations
from megatron_patch.errors import UserError
from megatron_patch.evaluation.outputs import Outputs
from megatron_patch.evaluation.overlap import overlap_notes
from megatron_patch.evaluation.runs import OF_MEDIA, OwnRun, task_keys
from megatron_patch.inference.chat_model import showing_keys
from megatron_patch.inference.decoding import Asking
from megatron_patch.inference.guarding import Inputs
from megatron_patch.inference.outputs import free_file
from megatron_patch.inference.selection import Selection

logger = logging.getLogger(__name__)

DEFAULT_OUT = Path("evaluation.json")
_OTHER_KEYS = (
    "data.path",
    "data.max_skipped",
    "data.last_answer_only",
    "model.chat_template",
    "train.precision",
    "train.micro_batch_size",
    "train.task",
)
#: These choose and read the rows, for all models alike.
_OF_ROWS = tuple(f"data.{name}" for name in ("path", *OF_MEDIA, *READING_KEYS))


@dataclass(frozen=True)
class Entry:
    path: str
    keys: dict[str, Any] = field(default_factory=dict)  #: that it takes from its run
    lent: dict[str, Any] = field(default_factory=dict)  #: by the run whose rows these are, if that is not its own


@dataclass(frozen=True)
class Request:
    entries: list[Entry]
    keys: dict[str, Any]  #: the user's, but for those of the rows
    rows: Selection
    asking: Asking  #: without metrics, nothing is generated
    base: str | None
    notes: list[str]
    outputs: Outputs | None = None

    def writing(self, out: Path | None, overwrite: bool) -> "Request":
        """Without `out`, under the first name that is free for all of its files."""
        numbered = (DEFAULT_OUT.with_stem(f"{DEFAULT_OUT.stem}-{number}") for number in itertools.count(2))
        choices = (Outputs(name, len(self.entries), overwrite) for name in itertools.chain([DEFAULT_OUT], numbered))
        if out is None:
            outputs = next(each for each in choices if overwrite or not any(map(os.path.lexists, each.files)))
        else:
            outputs = Outputs(out, len(self.entries), overwrite)
        inputs = Inputs(models=[*(entry.path for entry in self.entries), self.base], data=self.rows.config)
        for file in (*outputs.files, *outputs.leftovers()):
            free_file(file, overwrite, DEFAULT_OUT.name, inputs)
        return replace(self, outputs=outputs)


def read_request(
    models: Sequence[str],
    keys: Mapping[str, Any],
    asking: Asking,
    split: str | None,
    limit: int | None,
    base: str | None,
    all_checkpoints: bool,
) -> Request:
    """On its run's own data, which are the default, a model takes the keys that the run validated with.

    The first such run says how the rows are read, and lends its row length and budgets to models without one.
    """
    _check_keys(keys)
    if not asking.metrics and asking.decoding != Asking().decoding:
        raise UserError("The decoding options apply to answers. Add --metric, such as exact_match, or leave them out.")
    keys = dict(keys)
    if (system := keys.pop("data.system", None)) is not None and asking.wording.system is None:
        asking = replace(asking, wording=replace(asking.wording, system=system))
    of_rows = {name: keys.pop(name) for name in _OF_ROWS if name in keys}
    paths = _with_checkpoints(models) if all_checkpoints else list(models)
    given = build_config(of_rows).data
    if not given.paths and (rows_file := next(filter(_looks_like_rows, models[1:]), None)):
        raise UserError(f"{rows_file} is no model. If it holds the rows, write --data {shlex.quote(rows_file)}.")
    runs = [_run_of(path, is_needed=not given.paths) for path in paths]
    if given.paths:
        own = [run if run and run.has_data(given) else None for run in runs]
        first = next(filter(None, own), None)
        of_annotations = any(holds_annotations(Address.of(path)) for path in given.paths)
        reading = first.reading_keys(of_annotations) if first else {}
        rows = Selection(build_config(reading | of_rows).data, split, limit)
        of_annotations |= bool(first and any(map(first.sharded_from, given.paths)))  # they hold what its keys read
    else:
        rows = _validation_rows(first := next(filter(None, runs), None), of_rows, split, limit)
        own = [run if run and (run == first or run.has_data(rows.config)) else None for run in runs]
        of_annotations = True
    distinct = list({run.folder: run for run in runs if run}.values())
    settled = {*of_rows, *(() if asking.wording.system is None else ["data.system"])}
    notes = _reading_notes(first, distinct, own, of_annotations, settled) if first else []

    def unless_given(offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if name not in keys}

    entries = []
    for path, run, shown_by in zip(paths, runs, own, strict=True):
        inherited = (run.task_keys() if run else {}) | (shown_by.validation_keys() if shown_by else {})
        lent = first.lent_keys(with_task_keys=not inherited) if first and not shown_by else {}
        entries.append(Entry(path, unless_given(inherited), unless_given(lent)))
    return Request(entries, keys, rows, asking, base, [*notes, *overlap_notes(distinct, rows, first)])


def as_words(keys: Mapping[str, Any]) -> str:
    return shlex.join(f"{name}={as_typed(value)}" for name, value in keys.items())


def _reading_notes(
    first: OwnRun, runs: Sequence[OwnRun], own: Sequence[OwnRun | None], of_annotations: bool, settled: set[str]
) -> list[str]:
    """Refuses runs that read their rows differently, since the first would win for being asked as it was trained.

    Of a run on other data, only the system prompt counts.
    """
    wanted = first.reading_keys(of_annotations)
    for run in runs:
        its = run.reading_keys(of_annotations)
        names = sorted((wanted | its).keys() - settled)
        if differing := [
            name for name in names if wanted.get(name) != its.get(name) and (run in own or name == "data.system")
        ]:
            one, other = (as_words({name: keys.get(name) for name in differing}) for keys in (wanted, its))
            remedy = "--system" if differing == ["data.system"] else f"{' and '.join(differing)}, with --data,"
            raise UserError(
                f"{first.folder} was trained with {one}, and {run.folder} with {other}. All models get the same rows, "
                f"so give {remedy} to say how they are read, or evaluate each run alone."
            )
    taken = {name: value for name, value in wanted.items() if name not in settled}
    return [f"The rows are read as in {first.folder}: {as_words(taken)}"] if taken else []


def _check_keys(keys: Mapping[str, Any]) -> None:
    shown = [f"data.{name}" for name in showing_keys()]
    for name in map(declared_name, keys):
        if name not in (*shown, *_OTHER_KEYS, *task_keys()) and not name.startswith(("parallel.", "runtime.")):
            raise UserError(
                f"{name} is for training. The keys that apply here are parallel.*, runtime.*, a task's own, "
                f"{', '.join(_OTHER_KEYS)} and data.{{{', '.join(showing_keys())}}}."
            )


def _looks_like_rows(word: str) -> bool:
    """A file or a folder of annotations or tars, without the files of a model or a run."""
    if (address := Address.of(word)).on_hub or not os.path.lexists(address.place):
        return word.startswith(f"{HUB}datasets/")
    if address.is_file:
        return address.place.endswith((".tar", ".yaml")) or could_give_rows(address.place)
    folder = Path(address.place)
    is_model = any((folder / name).exists() for name in ("config.json", ADAPTER_CONFIG, MANIFEST))
    is_in_run = folder.name == "checkpoints" or read_stamp(folder)
    return not (is_model or is_in_run) and (any(folder.glob("*.tar")) or holds_annotations(address))


def _run_of(model: str, is_needed: bool) -> OwnRun | None:
    try:
        return OwnRun.of(model)
    except UserError as error:  # such as for want of a plugin, which the run's export can do without
        if is_needed:
            raise
        logger.warning("warning: %s takes no keys from its run. %s", model, error)
        return None


def _with_checkpoints(models: Sequence[str]) -> list[str]:
    """Each run's folder gives way to its checkpoints, oldest first."""
    saved = {model: saved_checkpoints(Path(model)) if read_stamp(Path(model)) else {} for model in models}
    if not any(saved.values()):
        raise UserError(f"--all-checkpoints needs the folder of a run with checkpoints, and {models[0]} is none.")
    return [str(path) for model in models for path in saved[model].values() or [model]]


def _validation_rows(run: OwnRun | None, of_rows: Mapping[str, Any], split: str | None, limit: int | None) -> Selection:
    if run is None:
        raise UserError("Name the rows with --data. Only a model in a run's folder has validation rows of its own.")
    if reading := [name for name in READING_KEYS if of_rows.get(f"data.{name}")]:
        raise UserError(f"data.{reading[0]} is for annotations, and a run's own rows are read already. Add --data.")
    data, shards = run.config.data, run.shards()
    if not split and open_dataset(shards, "val", data) is None:
        raise UserError(f"{run.folder} has no validation rows. Name some with --data, or another split with --split.")
    named = {"data.path": data.val_path if data.val_path and split in (None, "val") else data.path}
    stored = {f"data.{name}": getattr(data, name) for name in OF_MEDIA}
    return Selection(build_config({**stored, **of_rows, **named}).data, split, limit, shards)
