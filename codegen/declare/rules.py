"""The rules of a family. Each has a name and a reason, which plans and errors show."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from ..errors import UserError
from .axis import Axis, Settings
from .term import Term

# A family's point: a frozen dataclass with one field for each axis.
P = TypeVar("P", bound=Hashable)


@dataclass(frozen=True)
class Rule:
    """Why a point gets no kernel of its own."""

    kind: ClassVar[str] = "not selected"
    name: str
    reason: str

    def __str__(self) -> str:
        return f"rule {self.name}: {self.reason}"

    @property
    def because(self) -> str:
        """How an error ends."""
        return f"{self.reason} (rule {self.name})"


class _Scoped:
    """``on`` names the implementations that a rule holds for. None stands for all."""

    name: str
    on: Sequence[str] | None

    def __post_init__(self) -> None:
        if self.on is not None:
            listed: Iterable[Any] = [self.on] if isinstance(self.on, str) else self.on
            vars(self)["on"] = tuple(getattr(each, "name", each) for each in listed)
            if not self.on:
                raise UserError(f"rule {self.name}: on names no implementation")

    def holds_for(self, implementation: str | None) -> bool:
        return self.on is None or implementation in self.on


@dataclass(frozen=True)
class Unsupported(Rule, _Scoped, Generic[P]):
    kind = "unsupported"
    applies: Callable[[P, str], object]  # to a point on a backend
    on: Sequence[str] | None = None

    @cached_property
    def after_folds(self) -> Unsupported[P]:
        """As it refuses a point for the kernel that the point would run on."""
        return replace(self, reason=f"it folds into a point where {self.reason}")


@dataclass(frozen=True)
class Undeclared(Rule):
    """The value is not one of its axis's, and no fold makes it one."""

    kind = "unsupported"

    @classmethod
    def of(cls, axis: Axis) -> Undeclared:
        values = ", ".join(map(axis.format, axis.wildcard))
        return cls(f"{axis.name}-values", f"{axis.name} is one of {values}")


@dataclass(frozen=True)
class NotSelected(Rule, Generic[P]):
    applies: Callable[[P, Term, Settings], bool]  # to a point that a term yielded


@dataclass(frozen=True)
class Fold(Rule, _Scoped, Generic[P]):
    kind = "folded"
    into: Callable[[P], P]
    on: Sequence[str] | None = None

    def apply(self, point: P) -> P:
        folded = self.into(point)
        if type(folded) is not type(point):
            raise UserError(f"fold {self.name} must return a point, got {folded!r}")
        return folded


@dataclass(frozen=True)
class RoundUp(Rule, _Scoped):
    """A fold of one axis of integers or tuples.

    ``to`` is a step to take a multiple of, or a list of tiles, of which a value takes the smallest
    that holds it. Without it, a call takes the smallest kernel that was built and holds it.
    """

    kind = "folded"
    axis: str
    to: int | Sequence[Any] | None = field(default=None, hash=False)
    on: Sequence[str] | None = None

    def as_fold(self, axis: Axis) -> Fold[Any]:
        """What it does whichever kernels are built."""
        to = axis.wildcard if self.to is None and axis.closed else self.to
        if not axis.is_numeric or (isinstance(to, int) and (to < 1 or axis.is_array)):
            raise UserError(f"rule {self.name}: {axis.name} cannot round up to {to}")
        tiles = () if isinstance(to, int) else sorted(map(axis.restore, to or ()))

        def into(point: Any) -> Any:
            value = getattr(point, axis.name)
            if value is None:
                return point
            if isinstance(to, int):
                return replace(point, **{axis.name: -value // to * -to})
            larger = (replace(point, **{axis.name: t}) for t in tiles if holds(t, value))
            return next(larger, point)

        return Fold(self.name, self.reason, into, self.on)


def holds(tile: Any, value: Any) -> bool:
    if isinstance(tile, tuple):
        return all(part <= most for part, most in zip(value, tile, strict=True))
    return tile is value if tile is None or value is None else bool(value <= tile)


@dataclass(frozen=True)
class Limit(Rule, Generic[P]):
    """Calls that some implementations' kernels cannot serve, and that go on to the next."""

    kind = "limit"
    implementations: tuple[str, ...]
    applies: Callable[[P, frozenset[str]], bool]  # to a call's point and features
    variant: str | None = None  # the one kernel of a point that it holds for, if not for all
