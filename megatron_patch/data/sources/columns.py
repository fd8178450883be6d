"""Builds a row's two turns from columns that the user names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Columns:
    question: str | None = None  #: a template, as is the answer
    answer: str | None = None
    images: tuple[str, ...] = ()  #: the columns that hold a row's images or videos
    system: str | None = None

    @property
    def names(self) -> frozenset[str]:
        """The columns that it reads, in lower case."""
        return frozenset(name.lower() for name in self.images)
