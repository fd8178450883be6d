"""A digest of all of a model's weights, which tells whether two folders hold the same model."""

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import xxhash

from megatron_patch.checkpoint.distributed import TensorReader, read_whole
from megatron_patch.checkpoint.experts import holds_experts
from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.rows import WithRows
from megatron_patch.models.weights import Routed, StoredWeights, Weights
from megatron_patch.runtime.groups import from_all_ranks, long_timeout_group

_VALUES_AT_A_TIME = 1 << 27  #: mapped by one thread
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
    everyone = long_timeout_group()
    by_size = sorted(held, key=lambda pair: pair[0].shape)
    shares = from_all_ranks(everyone, _digests(by_size[everyone.rank() :: everyone.size()]))
    dist.destroy_process_group(everyone)
    return {key: digest for share in shares for key, digest in share.items()}


def _digests(held: list[tuple[Rule, Weights]]) -> dict[str, str]:
    """Files are mapped and hashed in place, by as many threads as torch loads them with."""
    digests, pending = dict[str, str](), []
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for holder in dict.fromkeys(holder for _, holder in held):
            rules = [rule for rule, its in held if its is holder]
            if isinstance(holder, StoredWeights):
                pending += [threads.submit(_stored_digests, holder, some) for some in _batches(rules)]
            else:
                digests |= {rule.key: _computed_digest(holder, rule) for rule in rules}
        return digests | {key: digest for some in pending for key, digest in some.result().items()}


def _batches(rules: list[Rule]) -> Iterator[list[Rule]]:
    ends = itertools.accumulate(math.prod(rule.shape) for rule in rules)
    for _, some in itertools.groupby(zip(rules, ends, strict=True), lambda pair: pair[1] // _VALUES_AT_A_TIME):
        yield [rule for rule, _ in some]


def _stored_digests(holder: StoredWeights, rules: list[Rule]) -> dict[str, str]:
    experts = {rule.key: _experts_digest(holder, rule) for rule in rules if holds_experts(rule.rows[0].name)}
    others = [rule for rule in rules if rule.key not in experts]
    digests = map(_digest, holder.folder.read_many(holder.names[name] for rule in others for name in rule.sources))
    return experts | {rule.key: " ".join(itertools.islice(digests, len(rule.sources))) for rule in others}


def _experts_digest(holder: StoredWeights, rule: Rule) -> str:
    """One at a time, since fusing them takes a copy."""
    name = holder.names[rule.rows[0].name]
    return _joint_digest(holder.folder.read(name, (slice(n, n + 1),)) for n in range(rule.shape[0]))


def _computed_digest(holder: Weights, rule: Rule) -> str:
    return " ".join(map(_digest, rule.split(read_whole(holder.fill, rule.key, rule.shape)).values()))


def _digest(tensor: torch.Tensor) -> str:
    return _joint_digest([tensor])


def _joint_digest(parts: Iterable[torch.Tensor]) -> str:
    """That of the parts end to end."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part.flatten().contiguous().view(torch.uint8).numpy().data)
    return f"{part.dtype}:{digest.hexdigest()}"
