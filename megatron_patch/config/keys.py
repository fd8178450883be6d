"""How a key is declared: its range, its description, and whether a resume may change it."""

import copy
from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from megatron_patch.errors import UserError

if TYPE_CHECKING:
    from megatron_patch.config.schema import Config

Count = Annotated[int, Field(ge=1, le=10**9)]
Whole = Annotated[int, Field(ge=0, le=10**9)]
Limit = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

type Effect = Literal[
    "start",  # makes the model that a run starts from. The checkpoint holds the result, so it need not be repeated
    "model",  # the optimizer's state depends on it, so neither a resume nor a branch may change it
    "rows",  # shapes the rows or what is learnt from them. Only a branch may change it, and may then see rows again
    "order",  # orders the rows. Only a branch may change it
    "steps",  # may change for the steps that are still to come
    "length",  # the same, and it may end a run where it stands
    "machine",  # may change until the export is written, since the last evaluation needs it
    "place",  # its text is never compared with the stored one
]
type Trait = Literal[
    "path",  # names a file, a folder or a hub id
    "random",  # adds noise to training, so `verify` and `generate` leave it unset
    "published",  # an export's provenance.json holds it. It must not be a path or free text
]


def key(
    default: Any,
    description: str,
    *,
    affects: Effect = "steps",
    traits: tuple[Trait, ...] = (),
    earlier_default: Any = None,
    follows: str | None = None,
) -> Any:
    """A field of `Keys`. Runs that never used the key may have stored its `earlier_default`, which is not refused.

    A start that changes the key that it `follows` does not inherit its stored value.
    """
    facts: dict[str, Any] = {"description": description, "affects": affects, "traits": traits}
    facts |= {"earlier_default": earlier_default, "follows": follows}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata={"key": facts})
    return field(default=default, metadata={"key": facts})


@dataclass
class Keys:
    """A dataclass whose fields are the keys `SECTION.FIELD`. Values are checked against the fields' annotations."""

    section: ClassVar[str]  #: a new one, or one that exists

    @classmethod
    def of(cls, config: "Config | Section") -> Self:
        """A family's or a task's keys, as this run has them."""
        added = config.added if isinstance(config, Section) else config.added_to(cls.section)
        return cls(**{each.field: added[name] for name, each in declared(cls).items() if name in added})

    def validate(self) -> None:
        """Raises UserError if keys contradict each other."""

    @classmethod
    def refusal(cls, name: str, user: str) -> str:
        """The message for one of these keys that was set for another `user`, such as "the chat task"."""
        return f"{name} has no effect on {user}. Remove the key."


@dataclass
class Section(Keys):
    """One that every run has."""

    #: By dotted name, the keys that families and tasks add to it, unless they have their defaults.
    added: dict[str, Any] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True)
class Key:
    group: type[Keys]
    field: str  #: it ends in an underscore where Python has taken the key's name
    hint: Any
    default: Any
    description: str = ""
    affects: Effect = "steps"
    traits: tuple[Trait, ...] = ()
    earlier_default: Any = None
    follows: str | None = None

    def new_default(self) -> Any:
        return copy.copy(self.default)


_DECLARED: dict[type[Keys], dict[str, Key]] = {}


def declared(group: type[Keys]) -> dict[str, Key]:
    """By dotted name."""
    if group in _DECLARED:
        return _DECLARED[group]
    hints, keys = get_type_hints(group, include_extras=True), {}
    for each in fields(group):
        if each.name != "added":
            default = each.default if each.default_factory is MISSING else each.default_factory()
            name = f"{group.section}.{each.name.rstrip('_')}"
            keys[name] = Key(group, each.name, hints[each.name], default, **each.metadata.get("key", {}))
    return _DECLARED.setdefault(group, keys)


def as_typed(value: Any) -> str:
    """As a command line would give it."""
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def checked(hint: Any, value: Any, written: str) -> Any:
    """`value` as the type `hint`. `written` is what the user typed, for the message."""
    try:
        return TypeAdapter(hint).validate_python(value)
    except ValidationError as error:
        reason = ", or ".join(dict.fromkeys(fault["msg"].replace("Input", "it", 1) for fault in error.errors()))
        raise UserError(f"{written} is not valid: {reason}.") from None
