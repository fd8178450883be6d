"""`plan`: the layouts in which a run fits some GPUs, and a recipe with the fastest."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config, all_keys
from megatron_patch.errors import UserError
from megatron_patch.files import write_text, writing
from megatron_patch.planning import report
from megatron_patch.planning.advice import faster_ways, remedies, without_given_keys
from megatron_patch.planning.cards import Card
from megatron_patch.planning.choosing import Planner
from megatron_patch.planning.job import Job
from megatron_patch.planning.keys import TRIED_KEYS
from megatron_patch.planning.memory import GIB
from megatron_patch.planning.options import Option
from megatron_patch.planning.storage import describe_storage
from megatron_patch.planning.workload import full_rows, survey
from megatron_patch.registry import NAMED_PLUGINS
from megatron_patch.tasks.base import Task, make_task
from megatron_patch.training.estimate import missing_weights, open_without_weights, run_length, sampled_data
from megatron_patch.training.own_layout import card_for
from megatron_patch.training.request import Request, found_from
from megatron_patch.training.resuming import Origin

LISTED = 5


@dataclass(frozen=True)
class Plan:
    """What `plan` returns. As a string, it is what the command prints."""

    #: Best first, each with `keys`, `peak_gib`, `fits` and `step_seconds`. If none fits, those that come nearest.
    layouts: list[dict[str, Any]]
    notes: list[str]  #: what it has assumed, and what would fit or be faster
    text: str

    @property
    def fits(self) -> bool:
        return self.layouts[0]["fits"]

    def __str__(self) -> str:
        return self.text


def plan_run(request: Request, gpus: int, named: Card, out: Path | None) -> Plan:
    folder, origin = open_without_weights(request)
    task = _task_for_sizes(origin)
    config, source = origin.config, task.source
    device = "cpu" if config.runtime.device == "cpu" else "cuda"
    notes = [*request.warnings, *missing_weights(origin)]
    if source.lacks_inputs:
        unread = " So data.path is not read." if config.data.paths else ""
        notes.append(f"note: The model has no usable tokenizer or processor files, which `train` needs.{unread}")
    if config.data.paths and not source.lacks_inputs:
        with sampled_data(folder, origin) as sampled:
            workload, shard_bytes = survey(task, sampled.data), sampled.shard_bytes
        notes += sampled.notes
    else:
        workload, shard_bytes = full_rows(source, config, task), None
    job = Job(source, config, task, workload)
    free = [key for key in TRIED_KEYS if key not in request.given]
    planner = Planner(job, card_for(config, device, named), device, gpus, free)
    try:
        options = planner.best(LISTED)
    except UserError as error:
        raise UserError(" ".join([str(error), *without_given_keys(planner)])) from None
    best, notes = options[0], [report.describe_rows(job), *notes]
    length = run_length(config, origin.state, workload.samples / len(workload.rows), workload.samples_per_pass)
    if length.steps is None:
        notes.append("Give data.path or train.steps for the hours of the whole run.")

    if best.fits:
        advice = faster_ways(planner, best)
        if out:
            command = _write_recipe(out, _users_keys(request, origin), best, planner)
            advice.append(f"Wrote the first layout. To train: {command}")
    else:
        unwritten = f", so {out} was not written" if out else ""
        advice = [f"NOTHING FITS{unwritten}. What would:", *(f"- {line}" for line in remedies(planner))]
    saves = length.saves(config, best.step_seconds)
    lines = [
        f"{origin.state.model_path} on {gpus} x {planner.card}.",
        *notes,
        "",
        *report.describe_options(planner, options, length),
        "",
        *report.memory_by_option(options),
        "",
        *describe_storage(job, best.layout.precision, saves, shard_bytes),
        report.ESTIMATES,
        *([""] if advice else []),
        *advice,
    ]
    layouts = [
        {"keys": each.keys, "peak_gib": each.peak.needed / GIB, "fits": each.fits, "step_seconds": each.step_seconds}
        for each in options
    ]
    return Plan(layouts, [*notes, *advice], "\n".join(lines))


def _task_for_sizes(origin: Origin) -> Task:
    """A chat model's config.json is enough for a plan, though not for a run."""
    location = origin.source.location
    try:
        return make_task(origin.source, origin.config)
    except UserError:
        if location.family.task == "chat":
            try:
                location.family.inputs(location.files, DataConfig())
            except UserError:
                return make_task(replace(origin.source, lacks_inputs=True), origin.config)
        raise


def _users_keys(request: Request, origin: Origin) -> frozenset[str]:
    """A run that has no checkpoint yet would not hand its stored keys on to a recipe."""
    if origin.kind != "new":
        return request.given
    defaults = Config().flat()
    return request.given | {key for key, value in origin.config.flat().items() if value != defaults.get(key)}


def _write_recipe(out: Path, given: frozenset[str], option: Option, planner: Planner) -> str:
    """With the user's own keys, whose paths then hold from any folder. Returns the command that trains it."""
    sections: dict[str, Any] = {}
    for key, value in option.config.flat().items():
        section, name, *entry = key.split(".", 2)
        if key in given or key in TRIED_KEYS:
            if key == "run.dir":
                value = str(Path(value).absolute())
            elif value and "path" in all_keys()[f"{section}.{name}"].traits:
                value = found_from(str(Path.cwd()), value)
            keys = sections.setdefault(section, {})
            if entry:
                keys.setdefault(name, {})[entry[0]] = value
            else:
                keys[name] = value
    plugins = [word for plugin in NAMED_PLUGINS for word in ("--plugin", plugin)]  # a recipe never names code to run
    words = ["megatron-patch", "train", str(out), *plugins]
    if not option.config.data.paths:
        words.append("data.path=DATA")
    if planner.ranks <= planner.card.node:
        words += ["--nproc", str(planner.ranks)]
    command = shlex.join(words)
    header = f"Planned for {planner.ranks} x {planner.card.name}.\n{command}"
    text = yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, "".join(f"# {line}\n" for line in header.splitlines()) + text)
    return command
