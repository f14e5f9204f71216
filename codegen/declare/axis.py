"""An axis: its spellings, its default, and how C++ holds its values."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..errors import UserError, unknown
from . import names
from .term import Term

Settings = Mapping[str, str]
Spellings = Mapping[Any, str] | Callable[[Any], str] | None

_TRUTH = {
    **dict.fromkeys(("false", "off", "no", "0"), False),
    **dict.fromkeys(("true", "on", "yes", "1"), True),
}
_INT_RANGE = range(-(2**31), 2**31)


def camel(name: object) -> str:
    return "".join(map(str.capitalize, str(name).split("_")))


def enumerator(value: object) -> str:
    """A value's name in a C++ enum, after its k."""
    if isinstance(value, str) and re.fullmatch(r"k[A-Z][A-Za-z0-9]*", value):
        return value[1:]
    parts = names.word(value).split("_")
    # Adjacent numbers keep their gap, or 1/28 would be 12/8.
    return re.sub(r"(?<![0-9])_|_(?![0-9])", "", "_".join(map(str.capitalize, parts)))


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
    """Its values are names, booleans, integers or tuples. A size may also be None.

    In each constructor, ``default`` is what a term that leaves the axis out takes, and is all the
    values unless it is given. ``cpp`` maps a value to its spelling in templates.
    """

    name: str
    parse: Callable[[str], Hashable]  # gets lower case, and raises UserError
    wildcard: tuple[Hashable, ...]
    default: Callable[[Context], Iterable[Hashable]]
    format: Callable[[Any], str] = str
    enum: Enum | None = None
    cpp: Spellings = field(default=None, compare=False)
    closed: bool = False  # it parses any number, but a kernel can have only those of the wildcard

    def __post_init__(self) -> None:
        names.check_identifier("an axis's name", self.name)
        if not self.wildcard:
            raise UserError(f"axis {self.name} has no values")
        spelled = [self.format(value) for value in self.wildcard]
        names.check_distinct(f"values of axis {self.name}", spelled, str.lower)
        for word in spelled:
            if not re.fullmatch(r"[^\s,;=*!()'\"\\]+", word):
                raise UserError(f"axis {self.name}: a selector cannot spell the value {word!r}")
        if self.members and not self.enum:
            names.check_distinct(f"values of axis {self.name}", self.members, self.enumerator)
        for value in self.wildcard:
            if not all(type(c) in (int, bool) and c in _INT_RANGE for c in self.encode(value)):
                raise UserError(f"axis {self.name}: {value!r} is not an integer of 32 bits")
            if isinstance(self.cpp, Mapping) and value not in self.cpp:
                raise UserError(f"axis {self.name}: cpp has no spelling for {value!r}")

    @classmethod
    def of_names(
        cls, name: str, values: Iterable[str], default: Iterable[str] = (), *, cpp: Spellings = None
    ) -> Axis:
        """One of some words. A selector may spell them in any case."""
        choices = _listed(name, values)
        if not all(isinstance(value, str) for value in choices):
            raise UserError(f"axis {name}: names are text; use of_bools, of_ints or of_tuples")
        truths = [_TRUTH.get(value.lower()) for value in choices]
        if len(truths) == 2 and set(truths) == {False, True}:
            # As text, both would be true in a rule and in a template.
            raise UserError(f"axis {name}: {' and '.join(choices)} make a flag, so use of_bools")
        return cls._of_choices(name, choices, default, cpp or _spellings_in(values))

    @classmethod
    def of_bools(
        cls, name: str, default: Iterable[bool] | bool = (), *, cpp: Spellings = None
    ) -> Axis:
        """False and True."""

        def parse(word: str) -> bool:
            if word not in _TRUTH:
                raise unknown(name, word, ["false", "true"])
            return _TRUTH[word]

        usual = _default(name, default, (False, True))
        return cls(name, parse, (False, True), lambda _: usual, _format, cpp=cpp)

    @classmethod
    def of_ints(
        cls, name: str, values: Iterable[int], default: Iterable[int] = (), *, cpp: Spellings = None
    ) -> Axis:
        """One of some integers. Another is taken only where a fold rounds it to one of these."""
        choices = tuple(_integer(name, value) for value in _listed(name, values))
        usual = _default(name, default, choices)

        def parse(word: str) -> int:
            if not re.fullmatch("[-+]?[0-9]{1,10}", word) or int(word) not in _INT_RANGE:
                raise unknown(name, word, list(map(str, choices)))
            return int(word)

        cpp = cpp or _spellings_in(values)
        return cls(name, parse, choices, lambda _: usual, cpp=cpp, closed=True)

    @classmethod
    def of_tuples(
        cls,
        name: str,
        values: Iterable[Iterable[Any]],
        default: Iterable[Iterable[Any]] = (),
        *,
        cpp: Spellings = None,
    ) -> Axis:
        """One of some tuples. A selector spells (64, 128) as 64/128 or 64x128."""
        listed, usual = _listed(name, values), _listed(name, default)
        if not all(isinstance(value, tuple | list) and value for value in (*listed, *usual)):
            raise UserError(f"axis {name}: its values and its default are lists of tuples")
        choices = tuple(value if isinstance(value, tuple) else tuple(value) for value in listed)
        cpp = cpp or _spellings_in(values)
        if not _are_int_rows(choices):
            return cls._of_choices(name, choices, map(tuple, usual), cpp)
        usual = _default(name, map(tuple, usual), choices)
        declared = {value: value for value in choices}  # a named tuple keeps its type

        def parse(word: str) -> Hashable:
            parts = re.split("[/x]", word)
            if len(parts) != len(choices[0]) or not all(
                re.fullmatch("-?[0-9]{1,9}", p) for p in parts
            ):
                raise unknown(name, word, list(map(_format, choices)))
            value = tuple(map(int, parts))
            return declared.get(value, value)

        return cls(name, parse, choices, lambda _: usual, _format, cpp=cpp, closed=True)

    @classmethod
    def of_sizes(
        cls,
        name: str,
        wildcard: Iterable[int],
        default: Iterable[int] = (),
        *,
        cpp: Spellings = None,
    ) -> Axis:
        """Any positive integer, of which ``*`` stands for a few."""
        every = tuple(_integer(name, value) for value in _listed(name, wildcard))
        usual = tuple(_integer(name, value) for value in _listed(name, default)) or every
        if any(value < 1 for value in (*every, *usual)):
            raise UserError(f"axis {name}: sizes are positive; of_ints takes any integer")

        def parse(word: str) -> int:
            if not re.fullmatch("0*[1-9][0-9]{0,8}", word):
                raise UserError(f"{name} must be a positive integer, got {word!r}")
            return int(word)

        return cls(name, parse, every, lambda _: usual, cpp=cpp)

    @classmethod
    def _of_choices(
        cls, name: str, choices: tuple[Any, ...], default: Iterable[Any], cpp: Spellings
    ) -> Axis:
        usual = _default(name, default, choices)
        by_word = {_format(value).lower(): value for value in choices}

        def parse(word: str) -> Hashable:
            if word not in by_word:
                raise unknown(name, word, list(map(_format, choices)))
            return by_word[word]  # type: ignore[no-any-return]

        return cls(name, parse, choices, lambda _: usual, _format, cpp=cpp)

    def values(self, context: Context) -> Iterable[Hashable]:
        term = context.term
        if not term.gives(self.name):
            return self.default(context)
        every = self.wildcard if self.name in term.wildcards else ()
        return dict.fromkeys((*term.named.get(self.name, ()), *every))

    def spell(self, value: Any) -> str:
        """A value as C++ source."""
        if isinstance(self.cpp, Mapping):
            return self.cpp.get(value, names.literal(value))
        return (self.cpp or names.literal)(value)

    def word(self, value: Any) -> str:
        """A value as part of a kernel's name."""
        if self.is_bool:
            return self.name if value else f"no{self.name}"
        return names.word(value if self.format is _format else self.format(value))

    def enumerator(self, value: Any) -> str:
        if self.enum:
            return self.enum.spell(value)
        plain = isinstance(value, str) and re.fullmatch(r"(?!k[A-Z])\w+", value, re.ASCII)
        return camel(value) if plain else enumerator(value)

    def restore(self, value: Any) -> Any:
        """A value that has been through JSON."""
        value = tuple(map(_tupled, value)) if isinstance(value, list) else value
        return self._declared.get(value, value)

    @cached_property
    def _declared(self) -> dict[Any, Any]:
        return {value: value for value in self.wildcard}

    def declares(self, value: Hashable) -> bool:
        return value in self._declared

    def can_hold(self, value: Any) -> bool:
        """Whether a C++ point can have the value."""
        if not self.is_numeric:
            return value in (self.members or self.wildcard)
        if value is None:
            return None in self.wildcard
        parts = value if self.is_array and isinstance(value, tuple) else (value,)
        return len(parts) == self.width and all(
            hasattr(part, "__index__") and int(part) in _INT_RANGE for part in parts
        )

    @cached_property
    def is_bool(self) -> bool:
        return isinstance(self.wildcard[0], bool)

    @cached_property
    def members(self) -> tuple[Hashable, ...]:
        """The values in the order of their C++ enum, or nothing for an axis of numbers."""
        if self.enum:
            return self.enum.members
        first = self.wildcard[0]
        mixed = isinstance(first, tuple) and not _are_int_rows(self.wildcard)
        return self.wildcard if mixed or isinstance(first, str) else ()

    @cached_property
    def is_numeric(self) -> bool:
        return not (self.members or self.is_bool)

    @cached_property
    def is_array(self) -> bool:
        return isinstance(self.wildcard[0], tuple) and not self.members

    @cached_property
    def width(self) -> int:
        """How many C++ ints hold a value."""
        return len(self.encode(self.wildcard[0]))

    def encode(self, value: Any) -> tuple[int, ...]:
        if self.members:
            return (self.members.index(value),)
        return value if isinstance(value, tuple) else (+(value or 0),)

    def decode(self, codes: Iterator[int]) -> Hashable:
        if self.members:
            return self.members[next(codes)]
        if self.is_array:
            return self.restore([next(codes) for _ in range(self.width)])  # type: ignore[no-any-return]
        code = next(codes)
        if self.is_bool:
            return bool(code)
        return None if code == 0 and None in self.wildcard else code


def _format(value: object) -> str:
    if isinstance(value, tuple):
        return "/".join(map(_format, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, set | frozenset):
        return tuple(sorted(values))  # a set's order would change from one build to the next
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UserError(f"axis {name}: give a list of values, not {values!r}")
    return tuple(values)


def _spellings_in(values: object) -> Spellings:
    """Values may be given as a mapping to their C++ spellings."""
    return values if isinstance(values, Mapping) else None


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UserError(f"axis {name}: {value!r} is not an integer")
    return operator.index(value)


def _are_int_rows(rows: tuple[Any, ...]) -> bool:
    return len(set(map(len, rows))) == 1 and all(type(x) is int for row in rows for x in row)


def _default(name: str, default: Any, choices: tuple[Any, ...]) -> tuple[Any, ...]:
    usual = (default,) if isinstance(default, str | int) else _listed(name, default)
    for value in usual:
        if value not in choices:
            raise UserError(f"axis {name}: its default {value!r} is not one of its values")
    return tuple(choices[choices.index(value)] for value in usual) or choices
