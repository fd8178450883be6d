"""A digest of all of a model's weights, which tells whether two folders hold the same model."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import xxhash

from megatron_patch.checkpoint.blocks import read_whole
from megatron_patch.checkpoint.distributed import TensorReader
from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.rows import WithRows
from megatron_patch.models.weights import Routed, StoredWeights, Weights
from megatron_patch.runtime.groups import from_all_ranks, patient_group

#: By holder and key. A model and those made from it share their holders, so each tensor is read once.
_DIGESTS: weakref.WeakKeyDictionary[Weights, dict[str, str]] = weakref.WeakKeyDictionary()


def fingerprint(source: ModelSource, *, together: bool = True) -> str:
    """Covers any adapter's factors. Neither the folder, nor its files' format, nor the split into files matters.

    The tensors' types do. A Megatron checkpoint goes by the checksums in its manifest, so it never equals its export.
    If there are ranks, all must call it and each reads a share, unless `together` is off.
    """
    factors = [rule for rule, _ in source.adapter.rules(source.mapping)] if source.adapter else []
    held = [(rule, _holder(source.weights, rule.key)) for rule in [*source.mapping.rules, *factors]]
    for holder in {holder for _, holder in held} - set(_DIGESTS):
        _DIGESTS[holder] = {}
    for reader in {holder for _, holder in held if isinstance(holder, TensorReader)}:
        _DIGESTS[reader] |= dict.fromkeys((rule.key for rule, _ in held), _checksums(reader))
    unread = [(rule, holder) for rule, holder in held if rule.key not in _DIGESTS[holder]]
    digests = _digests_from_all_ranks(unread) if together and dist.is_initialized() else _digests(unread)
    for rule, holder in unread:
        _DIGESTS[holder][rule.key] = digests[rule.key]
    lines = sorted(f"{' '.join(rule.sources)} {_DIGESTS[holder][rule.key]}" for rule, holder in held)
    return xxhash.xxh3_128_hexdigest("\n".join(lines).encode())


def _holder(weights: Weights, key: str) -> Weights:
    """What has this tensor's values, beneath whatever only passes them on."""
    while isinstance(weights, Routed | WithRows) and (inner := weights.holder(key)) is not weights:
        weights = inner
    return weights


def _checksums(reader: TensorReader) -> str:
    """Opening the checkpoint has compared these with its files. Reading those again would double the wait."""
    files = Manifest.read(reader.folder).files
    return xxhash.xxh3_128_hexdigest(str([files[name] for name in sorted(files) if name.endswith(".distcp")]).encode())


def _digests_from_all_ranks(held: list[tuple[Rule, Weights]]) -> dict[str, str]:
    if not held:
        return {}
    everyone = patient_group()
    by_size = sorted(held, key=lambda pair: pair[0].shape)
    shares = from_all_ranks(everyone, _digests(by_size[everyone.rank() :: everyone.size()]))
    dist.destroy_process_group(everyone)
    return {key: digest for share in shares for key, digest in share.items()}


def _digests(held: list[tuple[Rule, Weights]]) -> dict[str, str]:
    """Files are mapped and hashed in place, by as many threads as torch loads them with."""
    stored = [(rule, holder) for rule, holder in held if isinstance(holder, StoredWeights)]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        pending = {rule.key: threads.submit(_stored_digest, rule, holder) for rule, holder in stored}
        computed = {rule.key: _computed_digest(rule, holder) for rule, holder in held if rule.key not in pending}
        return computed | {key: digest.result() for key, digest in pending.items()}


def _stored_digest(rule: Rule, holder: StoredWeights) -> str:
    return " ".join(_digest(holder.folder.read(holder.names[name])) for name in rule.sources)


def _computed_digest(rule: Rule, holder: Weights) -> str:
    return " ".join(map(_digest, rule.split(read_whole(holder.fill, rule.key, rule.shape)).values()))


def _digest(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}:{xxhash.xxh3_128_hexdigest(tensor.contiguous().view(torch.uint8).numpy().data)}"
