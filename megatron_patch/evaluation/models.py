"""The models of an evaluation, opened and checked before any of their weights load."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.descriptions import PROVENANCE_FILE
from megatron_patch.checkpoint.hub import fetch, is_hub_id
from megatron_patch.checkpoint.huggingface import is_adapter
from megatron_patch.checkpoint.manifest import is_megatron_checkpoint, saved_checkpoints
from megatron_patch.checkpoint.runs import model_of_run
from megatron_patch.config.parse import build_config, declared_name
from megatron_patch.config.schema import Config, all_keys
from megatron_patch.errors import UserError
from megatron_patch.evaluation.request import Entry, Request
from megatron_patch.evaluation.runs import run_folder, takes_own_records
from megatron_patch.files import read_json
from megatron_patch.inference.chat_model import ChatModel, check_answer_length
from megatron_patch.inference.placement import require_room_for
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.common.stack import DTYPES
from megatron_patch.models.locate import Location, context_length
from megatron_patch.models.source import ModelSource, read_reference
from megatron_patch.models.start import open_model, with_template
from megatron_patch.registry import keys_of_other_tasks
from megatron_patch.runtime.layout import Layout
from megatron_patch.tasks.base import make_task


@dataclass(frozen=True)
class Reference:
    name: str
    source: ModelSource


@dataclass(frozen=True)
class Candidate:
    entry: Entry
    name: str  #: in the table; no two share one
    step: int | None
    commit: str | None  #: of a hub id
    task: str
    source: ModelSource
    config: Config
    layout: Layout
    held: Location  #: keeps a run from pruning the checkpoint
    reference: Reference | None = None  #: if its task has one

    def chat_model(self) -> ChatModel:
        return ChatModel(self.source, DTYPES[self.layout.precision], torch.device(self.layout.device), self.config.data)

    def keys(self, request: Request) -> dict[str, Any]:
        resolved = {"data.seq_length": self.config.data.seq_length, "train.precision": self.layout.precision}
        return self.entry.lent | self.entry.keys | request.keys | resolved | {"train.task": self.task}


def open_candidates(request: Request, device: str, ranks: int) -> list[Candidate]:
    """All ranks call it."""
    adapters = [is_adapter(fetch(entry.path, weights=False)) for entry in request.entries]
    if request.base and not any(adapters):
        raise UserError("--base is for a PEFT adapter, and none of the models is one. Leave it out.")
    candidates: list[Candidate] = []
    for entry, adapts in zip(request.entries, adapters, strict=True):
        candidate = _open(request, entry, request.base if adapts else None, device, ranks)
        if any(each.name == candidate.name for each in candidates):
            candidate = replace(candidate, name=f"{candidate.name} #{len(candidates) + 1}")
        if make_task(candidate.source, candidate.config).has_reference:
            candidate = replace(candidate, reference=_reference(candidate, (candidates or [candidate])[0]))
        candidates.append(candidate)
    return candidates


def _reference(candidate: Candidate, first: Candidate) -> Reference:
    """The one that its run stored. Without that, the first model's, or else the first model itself."""
    if (checkpoint := _checkpoint_of(candidate)) and (stored := read_reference(checkpoint)):
        return Reference(f"the one that the run of {candidate.entry.path} stored", stored)
    reference = first.reference or Reference(f"{first.name}, the first model", first.source)
    if reference.source.architecture != candidate.source.architecture:
        raise UserError(
            f"The reference of {candidate.name} would be {reference.name}, which has another architecture. "
            "Name its reference first, or choose a loss that needs none."
        )
    return reference


def _checkpoint_of(candidate: Candidate) -> Location | None:
    """The one that it is or, for an export or an adapter in a run's folder, that run's newest."""
    if is_megatron_checkpoint(model_of_run(Path(candidate.entry.path))):
        return candidate.held
    saved = saved_checkpoints(folder) if (folder := run_folder(candidate.entry.path)) else {}
    return open_model(str(saved[max(saved)]), together=True).location if saved else None


def _open(request: Request, entry: Entry, base: str | None, device: str, ranks: int) -> Candidate:
    stored, folder = open_model(entry.path, base, together=True), fetch(entry.path, weights=False)
    source = with_template(as_exported(stored), request.keys.get("model.chat_template"))
    task = (entry.lent | entry.keys | request.keys).get("train.task") or _usual_task(source.location)
    entry = replace(entry, keys={name: value for name, value in entry.keys.items() if _applies(name, task)})
    length = min(filter(None, [context_length(source.location), source.architecture.decoder.sliding_window]))

    def planned(lent: dict[str, Any]) -> tuple[Config, Layout]:
        config = build_config({"data.seq_length": length, "train.task": task} | lent | entry.keys | request.keys)
        config.train.global_batch_size = ranks * (config.train.micro_batch_size or 1)  # there is no step to divide
        layout = plan_layout(config, source.architecture, device, ranks)
        if source.location.choose_task(config).attachment is not source.location.attachment:
            raise UserError(
                f"train.task={config.train.task} adds to the model, and {entry.path} has not been trained so."
            )
        make_task(source, config)  # for its refusals, and its imports before the CPU's stand-ins are installed
        return config, layout

    try:
        config, layout = planned(entry.lent)
    except UserError:  # another family has other budgets
        (config, layout), accepted = planned({}), dict[str, Any]()
        for key, value in entry.lent.items():
            with suppress(UserError):
                config, layout = planned(accepted | {key: value})
                accepted[key] = value
        entry = replace(entry, lent=accepted)

    step = _step(stored, folder)
    name = entry.path if step is None or f"step_{step:07}" in entry.path else f"{entry.path} (step {step})"
    commit = folder.name if is_hub_id(entry.path) and folder.parent.name == "snapshots" else None
    candidate = Candidate(entry, name, step, commit, task, source, config, layout, stored.location)

    if request.asking.metrics:
        if source.location.family.task != "chat":
            raise UserError(
                f"--metric scores a chat model's answers, and {entry.path} is a model for the "
                f"{source.location.own_task} task. Leave it out for the loss, or use that task's own command."
            )
        check_answer_length(model := candidate.chat_model(), request.asking.decoding.max_new_tokens)
        require_room_for(source, model.dtype, model.device)
    return candidate


def _usual_task(location: Location) -> str:
    """On other rows than its run's. A task that takes only records of its own leaves a model for the usual ones."""
    return location.own_task if takes_own_records(location.task) else location.task


def _applies(name: str, task: str) -> bool:
    return all_keys()[declared_name(name)].group not in keys_of_other_tasks(task)


def _step(stored: ModelSource, named: Path) -> int | None:
    if is_adapter(named) or stored.in_memory:
        folder = named
    elif manifest := stored.location.manifest:
        return (manifest.training or {}).get("step")
    else:
        folder = stored.location.folder
    with suppress(UserError):  # the model is not one of ours
        if isinstance(step := read_json(folder / PROVENANCE_FILE).get("step"), int):
            return step
    return None
