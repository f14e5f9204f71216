"""An op's arguments, listed once. The list gives the C++ unpacking, the features and the schema."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import Feature


@dataclass(frozen=True)
class Use:
    """When a value asks something of a kernel, in Python and in C++, where ``{0}`` is the value."""

    python: Callable[[Any], bool]
    cpp: str


@dataclass(frozen=True)
class Kind:
    schema: str  # its type in a torch schema
    cpp: str  # its type once it is read
    reader: str  # a function of csrc/binding/readers.h
    use: Use
    default: object = None  # what a call that leaves it out means

    @property
    def is_tensor(self) -> bool:
        return self.schema.startswith("Tensor")

    @property
    def is_written(self) -> bool:
        return "!" in self.schema


def _is_window(size: Sequence[int] | bool | None) -> bool:
    return max(size) >= 0 if isinstance(size, Sequence) else bool(size)


_GIVEN = Use(lambda value: value is not None and value is not False, "bool({0})")
_TRUE = Use(bool, "{0} != 0")

TENSOR = Kind("Tensor", "Tensor", "tensor", _GIVEN)
OPTIONAL_TENSOR = Kind("Tensor?", "Tensor", "optional_tensor", _GIVEN)
WRITTEN = Kind("Tensor(!)", "Tensor", "written", _GIVEN)
OPTIONAL_WRITTEN = Kind("Tensor(!)?", "Tensor", "optional_written", _GIVEN)
FLAG = Kind("bool", "bool", "flag", _TRUE, False)
INTEGER = Kind("SymInt", "int64_t", "integer", _TRUE, 0)
COUNT = replace(INTEGER, reader="count")
OPTIONAL_COUNT = Kind("SymInt?", "std::optional<int64_t>", "optional_count", _GIVEN)
NUMBER = Kind(
    "float?", "std::optional<double>", "optional_number", Use(bool, "{0}.value_or(0) != 0")
)
WINDOW = Kind("SymInt[]?", "Window", "window", Use(_is_window, "{0}.left >= 0 || {0}.right >= 0"))
LSE_BASE = Kind("str", "bool", "is_base2", Use(lambda base: base == "2", "{0}"), "e")


@dataclass(frozen=True)
class Argument:
    """It is a feature, which only a kernel that lists it is given, unless it is ``basic``."""

    name: str
    kind: Kind
    basic: bool = False  # every kernel of the op must take it, or none ever sees it
    use: Use | None = None  # in place of its kind's
    # The operand that it is a scale of. It is ignored, whatever it is, unless that is quantised.
    scales: str | None = None

    @property
    def used(self) -> Use:
        return self.use or self.kind.use


def basic(name: str, kind: Kind, scales: str | None = None) -> Argument:
    return Argument(name, kind, basic=True, scales=scales)


@dataclass(frozen=True)
class Call:
    """``_C.<name>`` takes these arguments as a dict, and C++ reads them as ``<Name>Arguments``."""

    name: str
    arguments: Sequence[Argument]
    returns: str = "()"

    @property
    def features(self) -> tuple[Feature, ...]:
        return tuple(Feature(a.name, a.used.python) for a in self.arguments if not a.basic)

    @property
    def schema(self) -> str:
        parameters = (
            f"{each.kind.schema.replace('!', f'{each.name}!')} {each.name}"
            for each in self.arguments
        )
        return f"{self.name}({', '.join(parameters)}) -> {self.returns}"
