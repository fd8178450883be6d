"""What a run's checkpoints record for a model card, while the base and the data are at hand."""

import itertools
import os
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from megatron_patch.checkpoint.descriptions import CARD_FILE
from megatron_patch.checkpoint.hub import cached_model
from megatron_patch.checkpoint.manifest import Manifest, is_megatron_checkpoint
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.datasets.opening import member_fingerprint
from megatron_patch.data.listing import Listed, listed_in
from megatron_patch.data.run_shards import content_of
from megatron_patch.data.shards.format import read_marker
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS
from megatron_patch.errors import UserError
from megatron_patch.models.card import Facts
from megatron_patch.models.provenance import known, public_bases, public_dataset
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.start import Start
from megatron_patch.version import __version__

#: A link has no credentials and no query, and is no local path.
_LICENCE = {"license": r"[\w.+-]+", "license_name": r"[\w.+-]+", "license_link": r"https://[\w./-]+|[\w.-]+"}


def record_provenance(start: Start, data: Mixture, folder: RunFolder) -> Facts:
    """On rank 0. Names are made fit to publish here, so that whoever exports a checkpoint gets the same card."""
    state, adapter = start.state, start.origin.source.adapter
    record = dict(state.provenance)
    if not record:
        bases = public_bases(asdict(state), adapter)
        named = adapter.base if adapter and adapter.base else state.model_path
        is_derived = start.config.model.init == "pretrained" and not start.config.model.vision
        record = {"base_models": bases, "licence": _licence(bases[0], Path(named)) if is_derived else {}}
    members = zip(listed_in(start.config.data), (*data.members, *data.validation), strict=True)
    datasets = [_dataset(listed, member, data, folder) for listed, member in members]
    before = record.get("datasets", [])
    earlier = [each for each in before if "until_step" in each]
    if start.origin.kind == "branch" and state.step:
        earlier += _no_longer_trained([each for each in before if each not in earlier], datasets, state.step)
    return record | {"datasets": _numbered(earlier, datasets), "version": __version__}


def _dataset(listed: Listed, member: Member, data: Mixture, folder: RunFolder) -> Facts:
    is_sharded_here = Path(member.path) == folder.path / listed.folder
    stamp = folder.stamp_of(listed) if is_sharded_here else {}
    if os.path.isdir(member.path) and read_marker(Path(member.path)):  # noqa: PTH112 (a pattern may be too long)
        fingerprint: str | None = content_of(Path(member.path))[:32]
    else:
        fingerprint = member_fingerprint(member, listed.config.swap_red_blue, data.stated_splits)
    is_held_out = listed.validates or listed.address.used_as in HELD_OUT_SPLITS
    facts = {
        "use": "validation" if is_held_out else "training",
        "weight": listed.weight,
        "commit": stamp.get("commit"),
        "fingerprint": fingerprint,
        "sha256": stamp["identity"][0] if stamp and listed.address.is_file else None,
    }
    # As an evaluation calls it. `data.val_path` replaces the validation rows of the others.
    evaluated = {"member": member.name} if listed.validates or not data.validation else {}
    return public_dataset(listed.written) | known(facts) | evaluated


def _no_longer_trained(before: list[Facts], now: list[Facts], step: int) -> list[Facts]:
    """A branch on other data has still learnt from its origin's."""
    kept = {each.get("fingerprint") for each in now if each["use"] == "training"}
    gone = (each for each in before if each["use"] == "training" and each.get("fingerprint") not in kept)
    return [known({**each, "member": None, "until_step": step}) for each in gone]


def _numbered(earlier: list[Facts], datasets: list[Facts]) -> list[Facts]:
    """Datasets may differ only in a folder, which is not published."""
    taken = {each["name"] for each in earlier}
    for each in datasets:
        names = (f"{each['name']} ({number})" if number > 1 else each["name"] for number in itertools.count(1))
        each["name"] = next(name for name in names if name not in taken)
        taken.add(each["name"])
    return [*earlier, *datasets]


def _licence(base: Facts, folder: Path) -> dict[str, str]:
    """As the base's own card states it."""
    stated: dict[str, Any] = {}
    if "commit" in base and not folder.is_absolute():
        folder = cached_model(base["hub_id"], base["commit"])
    if is_megatron_checkpoint(folder):
        with suppress(UserError):
            stated = (Manifest.read(folder).training or {}).get("provenance", {}).get("licence", {})
    else:
        with suppress(OSError, ValueError, yaml.YAMLError):
            stated = metadata_load(folder / CARD_FILE) or {}
    return {
        name: value
        for name, pattern in _LICENCE.items()
        if isinstance(value := stated.get(name), str) and re.fullmatch(pattern, value)
    }
