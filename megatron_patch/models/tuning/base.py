"""Which base an exported adapter names: one that PEFT can load, and that none of our commands will replace."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from megatron_patch.checkpoint.distributed import read_whole
from megatron_patch.checkpoint.huggingface import fetch, is_adapter, is_hub_id, write_safetensors
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.errors import UserError
from megatron_patch.models.conversion import huggingface_tensors, own_files, write_attachment
from megatron_patch.models.export_files import write_descriptions
from megatron_patch.models.fingerprint import fingerprint
from megatron_patch.models.locate import locate
from megatron_patch.models.source import ModelSource, read_model
from megatron_patch.models.tuning.adapter import Adapter
from megatron_patch.models.tuning.rows import tables
from megatron_patch.models.tuning.selection import transformers_rules

OWN_BASE = "base"  #: the folder within an adapter's that holds its base, if no other can


def lasting_base(source: ModelSource, named: str | None = None) -> Adapter | None:
    """The adapter, with a base that it can go on naming. None if it needs its own. `named` is where that has moved."""
    adapter = source.adapter
    assert adapter is not None and adapter.base is not None
    if named:
        folder = fetch(named, weights=True)
        if not (found := _as_base(source, folder)):
            raise UserError(
                f"--base {named} does not hold the weights that this adapter was trained on, as a Hugging Face model. "
                "Leave --base out: the adapter then holds its own base if its first one is gone."
            )
        if is_hub_id(named):
            return replace(found, base=named, revision=folder.name)
        folder = folder.resolve()
        return None if _may_be_replaced(folder) else replace(found, base=str(folder), revision=None)
    if not (folder := Path(adapter.base)).is_absolute():  # on the hub, where a commit never changes
        return adapter
    return None if _may_be_replaced(folder) else _as_base(source, folder)


def write_own_base(source: ModelSource, folder: Path, final: Path) -> Adapter:
    """Writes the model without its factors into the adapter's `folder`, which will lie at `final`.

    What trained in full has its trained values there, since a checkpoint has no others. The adapter replaces those.
    """
    assert source.adapter is not None
    types = {source.mapping.usual_name(name): getattr(torch, dtype) for name, dtype in source.tensor_types.items()}
    exact = all(
        torch.equal(tensor.to(types.get(name, torch.float32)).float(), tensor)
        for rule in _frozen_rules(source)
        for name, tensor in _frozen_values(source, rule, source, source.architecture.decoder.vocab)
    )
    plain, dtype = replace(source, adapter=None), None if exact else "float32"
    (own := folder / OWN_BASE).mkdir()
    write_safetensors(huggingface_tensors(plain, dtype, transformers_rules(source.mapping)), own)
    write_attachment(plain, own, dtype)
    write_descriptions(source.location.files, own, source.patches)
    written = fingerprint(read_model(locate(str(own), weights=True)), together=False)
    return replace(source.adapter, base=str(final.resolve() / OWN_BASE), revision=None, fingerprint=written)


def _may_be_replaced(folder: Path) -> bool:
    """A run that goes on replaces its exports, and an adapter's own base with them."""
    is_export = folder.name.partition(".")[0] == "hf" and (folder.parent / "run.json").exists()
    return is_export or (folder.name == OWN_BASE and is_adapter(folder.parent))


def _as_base(source: ModelSource, folder: Path) -> Adapter | None:
    """The adapter with the fingerprint of `folder`, if transformers would load its frozen weights from there."""
    assert source.adapter is not None
    try:
        location = locate(str(folder), weights=True)
        if location.manifest or is_adapter(folder):
            return None
        base = read_model(location)
    except UserError:
        return None
    if not (files := own_files(base)) or files.lacks_index:
        return None
    found = fingerprint(base, together=False)
    if found == source.adapter.fingerprint or _has_frozen_weights(base, source):
        return replace(source.adapter, fingerprint=found)
    return None


def _has_frozen_weights(base: ModelSource, source: ModelSource) -> bool:
    """For a base whose fingerprint is unknown, or differs only by its types or by what the adapter replaces."""
    theirs, vocab = {rule.key: rule for rule in transformers_rules(base.mapping)}, base.architecture.decoder.vocab
    if theirs.keys() - {rule.key for rule in source.mapping.rules}:
        return False
    for rule in _frozen_rules(source):
        if rule.key not in theirs or rule.sources.keys() != theirs[rule.key].sources.keys():
            return False
        ours, found = _frozen_values(source, rule, source, vocab), _frozen_values(base, theirs[rule.key], source, vocab)
        if not all(torch.equal(a, b) for (_, a), (_, b) in zip(ours, found, strict=True)):
            return False
    return True


def _frozen_rules(source: ModelSource) -> list[Rule]:
    assert source.adapter is not None
    return [rule for rule in transformers_rules(source.mapping) if rule.key not in source.adapter.trained]


def _frozen_values(
    model: ModelSource, rule: Rule, tuned: ModelSource, vocab: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """A table comes with its first `vocab` rows, less those that `tuned` has trained."""
    for name, tensor in rule.split(read_whole(model.weights.fill, rule.key, rule.shape)).items():
        if rule in tables(model.mapping):
            tensor[[token for token in tuned.new_tokens if token < len(tensor)]] = 0
            tensor = tensor[:vocab]
        yield name, tensor
