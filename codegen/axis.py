"""An axis: its spellings, its default, and how C++ holds its values."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .errors import UserError, unknown

if TYPE_CHECKING:
    from .selector import Term

Settings = Mapping[str, str]


def camel(name: object) -> str:
    return "".join(map(str.capitalize, str(name).split("_")))


@dataclass(frozen=True)
class Context:
    """What the default of an axis may depend on."""

    chosen: Mapping[str, Any]  # the values of the axes declared before it
    term: Term
    settings: Settings


@dataclass(frozen=True)
class Enum:
    """A C++ enum that several axes share."""

    name: str
    members: tuple[Hashable, ...]
    spell: Callable[[Any], str] = camel  # a member's name, after its k


@dataclass(frozen=True)
class Axis:
    """Its values are names, or sizes. A size may be None, or a tuple of a fixed length."""

    name: str
    parse: Callable[[str], Hashable]  # gets lower case, and raises UserError
    wildcard: tuple[Hashable, ...]
    default: Callable[[Context], Iterable[Hashable]]
    format: Callable[[Any], str] = str
    enum: Enum | None = None

    @classmethod
    def of_names(cls, name: str, values: Iterable[str], default: Iterable[str] = ()) -> Axis:
        """One of some lower-case words. With no default, a term that leaves it out takes all."""
        choices = tuple(values)
        usual = tuple(default) or choices

        def parse(word: str) -> str:
            if word not in choices:
                raise unknown(name, word, choices)
            return word

        return cls(name, parse, choices, lambda _: usual)

    @classmethod
    def of_sizes(cls, name: str, wildcard: Iterable[int], default: Iterable[int] = ()) -> Axis:
        """Any positive integer, of which ``*`` stands for a few."""
        every = tuple(wildcard)
        usual = tuple(default) or every

        def parse(word: str) -> int:
            if not re.fullmatch("0*[1-9][0-9]{0,8}", word):
                raise UserError(f"{name} must be a positive integer, got {word!r}")
            return int(word)

        return cls(name, parse, every, lambda _: usual)

    def values(self, context: Context) -> Iterable[Hashable]:
        term = context.term
        if not term.gives(self.name):
            return self.default(context)
        every = self.wildcard if self.name in term.wildcards else ()
        return dict.fromkeys((*term.named.get(self.name, ()), *every))

    @cached_property
    def members(self) -> tuple[Hashable, ...]:
        """The names in the order of their C++ enum, or nothing for an axis of sizes."""
        if self.enum:
            return self.enum.members
        return self.wildcard if isinstance(self.wildcard[0], str) else ()

    @cached_property
    def width(self) -> int:
        """How many C++ ints hold a value."""
        return len(self.encode(self.wildcard[0]))

    def encode(self, value: Any) -> tuple[int, ...]:
        if self.members:
            return (self.members.index(value),)
        return value if isinstance(value, tuple) else (value or 0,)

    def decode(self, codes: Iterator[int]) -> Hashable:
        if self.members:
            return self.members[next(codes)]
        if self.width > 1:
            return tuple(next(codes) for _ in range(self.width))
        size = next(codes)
        return None if size == 0 and None in self.wildcard else size
