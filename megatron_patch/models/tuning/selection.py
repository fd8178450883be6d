"""What users' words for a piece of a model stand for: a part, or a module as transformers names it."""

import fnmatch
import functools
import re
from collections.abc import Iterable

from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.errors import UserError, did_you_mean
from megatron_patch.models.common.mapping import Mapping

PARTS = {
    "tower.": "tower",
    "tower.projector.": "projector",
    "embedding.": "embeddings",
    "decoder.": "decoder",
    "output_layer.": "head",
}
#: Pieces of the decoder that have names of their own, by what their keys hold.
MIXTURE_PIECES = {".mlp.experts.": "experts", ".mlp.router.": "router"}
EMBEDDING_KEY = "embedding.word_embeddings.weight"


def part_of(key: str, mapping: Mapping) -> str:
    parts = PARTS | mapping.parts
    prefix = max((prefix for prefix in parts if key.startswith(prefix)), key=len, default=None)
    return parts[prefix] if prefix else key.split(".")[0]


def piece_of(key: str, mapping: Mapping) -> str:
    """Its part, unless it lies in one of the decoder's named pieces."""
    return next((piece for infix, piece in MIXTURE_PIECES.items() if infix in key), None) or part_of(key, mapping)


def transformers_rules(mapping: Mapping) -> list[Rule]:
    """Those of the model that transformers builds, without what a task attaches to it."""
    return [rule for rule in mapping.rules if rule.key.startswith(tuple(PARTS))]


def tower_block(key: str, depth: int) -> int | None:
    """A norm after the last block counts as part of it."""
    if key.startswith("tower.blocks.final_layernorm."):
        return depth - 1
    found = re.match(r"tower\.(?!projector\.).*?\.(\d+)\.", key)
    return int(found[1]) if found else None


def is_within(name: str, path: str, mapping: Mapping) -> bool:
    """Whether the tensor `name` lies under a module whose name ends in `path`, which may hold wildcards."""
    return any(_pattern(path).match(f".{spelling}.") for spelling in (name, mapping.live_name(name)))


@functools.cache
def _pattern(path: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(f"*.{path}.*"), re.IGNORECASE)


def select(word: str, mapping: Mapping, setting: str) -> set[str]:
    """The Megatron keys that a part or a module path names. `setting` is the key that it came from."""
    parts = {rule.key: (part_of(rule.key, mapping), piece_of(rule.key, mapping)) for rule in mapping.rules}
    tied = not any(mapping.head in rule.sources for rule in mapping.rules)
    if tied and (word.lower() == "head" or is_within(mapping.head, word, mapping)):
        return {EMBEDDING_KEY} | _by_path(word, mapping, setting)
    keys = {key for key, names in parts.items() if word.lower() in names} or _by_path(word, mapping, setting)
    if not keys:
        choices = list(dict.fromkeys([*(name for names in parts.values() for name in names), "head"]))
        raise UserError(
            f"{setting} names {word}, which this model does not have.{did_you_mean(word, choices)} Its parts are "
            f"{', '.join(choices)}. A module's name in transformers also works."
        )
    return keys


def select_all(words: Iterable[str], mapping: Mapping, setting: str) -> set[str]:
    return {key for word in words for key in select(word, mapping, setting)}


def _by_path(path: str, mapping: Mapping, setting: str) -> set[str]:
    return {rule.key for rule in mapping.rules if _names_rule(path, rule, mapping, setting)}


def _names_rule(path: str, rule: Rule, mapping: Mapping, setting: str) -> bool:
    named = [is_within(name, path, mapping) for name in rule.sources]
    if any(named) and not all(named):
        raise UserError(
            f"{setting} names {path}, but Megatron holds {', '.join(rule.sources)} as one tensor. "
            "Name the module around them, or a pattern with * that covers them all."
        )
    return any(named)
