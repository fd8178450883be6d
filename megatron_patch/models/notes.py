"""What a conversion or a run tells the user: which files it left out, and how much of an update rounding loses."""

import math
import random
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from megatron_patch.checkpoint.descriptions import CARD_FILE, left_out
from megatron_patch.checkpoint.distributed import TensorReader, block_at
from megatron_patch.checkpoint.hub import fetch, is_hub_id, split_revision
from megatron_patch.checkpoint.huggingface import OWN_BASE, is_adapter
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.errors import UserError
from megatron_patch.models.locate import locate
from megatron_patch.models.source import ModelSource, lacking_carried, read_model, with_loadable_experts
from megatron_patch.models.tuning.adapter import adaptable
from megatron_patch.models.tuning.lora import merged
from megatron_patch.models.tuning.rows import tables
from megatron_patch.models.weights import Weights


def print_notes(notes: Iterable[str | None]) -> None:
    for note in filter(None, notes):
        print(note, flush=True)


def conversion_notes(path: str, source: ModelSource) -> list[str]:
    """Which checkpoint of a run `path` stood for, and which of the user's files the result does not hold."""
    named, notes = fetch(path, weights=False), []
    if is_adapter(named):
        base = source.named
        assert base is not None
        folders = list(dict.fromkeys([named, *([] if base.in_memory else [base.location.files])]))
    else:
        folders = [named if source.in_memory else source.location.files]
        if not source.in_memory and source.location.folder != named:
            notes.append(f"note: {path} stands for its checkpoint {source.location.folder}.")
    return notes + left_out_notes(folders)


def left_out_notes(folders: Iterable[Path]) -> list[str]:
    notes = []
    for folder in dict.fromkeys(folders):
        ours = [f"{OWN_BASE}/"] if is_adapter(folder) else [CARD_FILE] if folder.parent.name == "snapshots" else []
        if names := [name for name in left_out(folder) if name not in ours]:
            notes.append(f"note: left out, as the model does not need them, from {folder}: {', '.join(names)}")
    return notes


def layout_note(source: ModelSource, exported: ModelSource) -> str | None:
    layout = source.expert_layout
    if with_loadable_experts(source) is source:
        return None
    fault = f"transformers cannot load this model's experts from {layout} tensors, as the source had them"
    if exported.expert_layout != layout:
        return f"note: {fault}. The export has {exported.expert_layout} ones."
    mend = "`megatron-patch convert` with --format transformers mends that."
    return f"warning: {fault}, and may run with wrong ones. {mend}"


def carried_note(source: ModelSource) -> str | None:
    if not (count := len(source.carried.tensors)):
        return lacking_note(source)
    names = " or ".join(f"{prefix}*" for prefix in source.location.family.carried)
    return f"note: the {count:,} tensors named {names} do not train. The export has them as they are."


def lacking_note(source: ModelSource) -> str | None:
    if not (lacking := lacking_carried(source)):
        return None
    names = " or ".join(f"{prefix}*" for prefix in lacking)
    return (
        f"note: config.json has {' and '.join(lacking.values())}, but the source has no tensors named {names}, so an "
        "export has none either. Set that to 0 for a tool that then looks for them."
    )


MOST_LOST = 0.1
_SAMPLED_TENSORS, _SAMPLED_ROWS = 32, 512
_SAMPLED_VALUES = 1 << 24  # a row of experts is a whole matrix
_FEWEST_VALUES = 2500  # so that MOST_LOST lies five deviations from what chance gives
_FEWEST_UPDATES = 5  # Adam's first steps move all values equally far, which may be a whole number of the type's steps

type Types = dict[str, torch.dtype]  #: the export's, by Megatron key


def rounding_note(source: ModelSource, types: Types) -> str | None:
    rounded = [rule for rule in source.mapping.rules if types[rule.key].itemsize == 2]
    loss = rounded and (_loss_of_adapter(source, rounded, types) or _loss_of_full_training(source, rounded, types))
    if not loss:
        return None
    name = str(types[rounded[0].key]).removeprefix("torch.")
    return (
        f"note: rounding to {name} {loss}. `megatron-patch convert` with --dtype float32 keeps all of it, "
        "if the model is then also served in float32."
    )


def _loss_of_adapter(source: ModelSource, rules: list[Rule], types: Types) -> str | None:
    if source.adapter is None:
        return None
    hosts = adaptable(source.mapping)
    adapted = {hosts[module].key for module in source.adapter.modules}
    lost = _lost_share(source.weights, merged(source).weights, [rule for rule in rules if rule.key in adapted], types)
    return f"loses {lost:.0%} of the adapter's update" if lost > MOST_LOST else None


def _loss_of_full_training(source: ModelSource, rules: list[Rule], types: Types) -> str | None:
    manifest = source.location.manifest
    if not (manifest and manifest.training):
        return None
    stored = TensorReader(source.location.folder)
    trained = [rule for rule in rules if f"optimizer.state.exp_avg.{rule.key}" in stored]
    if trained and (start := _open_start(manifest.training["model_path"], manifest.training.get("commits", {}))):
        shapes = {rule.key: rule.shape for rule in start.mapping.rules}
        comparable = [rule for rule in trained if shapes.get(rule.key) == rule.shape]
        lost = _lost_share(start.weights, source.weights, comparable, types)
        return f"loses {lost:.0%} of the update" if lost > MOST_LOST else None
    if manifest.training["updates"] < _FEWEST_UPDATES:
        return None
    # Most rows of a table are rarely used, and so hardly move, however well the others train.
    sparse = {table.key for table in tables(source.mapping)}
    back = _share_rounded_back(source.weights, [rule for rule in trained if rule.key not in sparse], types)
    return f"loses the whole update of at least {back:.0%} of the trained values" if back > MOST_LOST else None


def _open_start(path: str, commits: dict[str, str]) -> ModelSource | None:
    """The model that the run began with, if it is still there. Nothing is downloaded for a note."""
    if is_hub_id(path):
        commit = next((commit for name, commit in commits.items() if split_revision(name)[0] == path), None)
        cached = try_to_load_from_cache(path, "config.json", revision=commit)
        path = str(Path(cached).parent) if isinstance(cached, str) else ""
    try:
        return merged(read_model(locate(path, weights=True))) if path else None
    except UserError:
        return None


def _lost_share(before: Weights, after: Weights, rules: list[Rule], types: Types) -> float:
    """The norm of the error in the update, as a share of the update's."""
    error = update = 0.0
    for rule in _sample(rules):
        old, new, dtype = _rows(before, rule), _rows(after, rule), types[rule.key]
        kept, weight = new.to(dtype).float() - old.to(dtype).float(), rule.shape[0] / len(new)
        error += weight * (kept - (new - old)).double().square().sum().item()
        update += weight * (new - old).double().square().sum().item()
    return math.sqrt(error / update) if update else 0.0


def _share_rounded_back(weights: Weights, rules: list[Rule], types: Types) -> float:
    """A lower bound that needs no start model.

    Values that moved by several of the type's steps lie as often near a 16-bit value as far from one. A surplus of near
    ones are those that never left the value at which they began.
    """
    near = moved = 0
    for rule in _sample(rules):
        exact, dtype = _rows(weights, rule), types[rule.key]
        rounded = exact.to(dtype).float()
        changed = exact != rounded
        within_a_quarter_step = (2 * exact - rounded).to(dtype) == rounded
        near, moved = near + int((changed & within_a_quarter_step).sum()), moved + int(changed.sum())
    return 2 * near / moved - 1 if moved >= _FEWEST_VALUES else 0.0


def _sample(rules: list[Rule]) -> Iterable[Rule]:
    return random.Random(0).sample(rules, min(len(rules), _SAMPLED_TENSORS))


def _rows(weights: Weights, rule: Rule) -> torch.Tensor:
    """In fp32. The first ones of each part, since an adapter may change only one part of a fused matrix."""
    firsts = {part.name: part for part in reversed(rule.rows)}.values()
    most = min(_SAMPLED_ROWS, math.ceil(_SAMPLED_VALUES / math.prod(rule.shape[1:])))
    pieces = {part.target: torch.empty(min(part.count, most), *rule.shape[1:]) for part in firsts}
    others = (0,) * (len(rule.shape) - 1)
    weights.fill([block_at(rule.key, piece, rule.shape, (at, *others)) for at, piece in pieces.items()])
    return torch.cat(list(pieces.values()))
