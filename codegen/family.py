"""What a kernel family declares: its axes, rules, implementations and sources."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from .archs import Arch
from .options import Option
from .selector import Axis, Settings, Term, group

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


@dataclass(frozen=True)
class Unsupported(Rule, Generic[P]):
    kind = "unsupported"
    applies: Callable[[P, str], bool]  # to a point on a backend


@dataclass(frozen=True)
class NotSelected(Rule, Generic[P]):
    applies: Callable[[P, Term, Settings], bool]  # to a point that a term yielded


@dataclass(frozen=True)
class Fold(Rule, Generic[P]):
    kind = "folded"
    into: Callable[[P], P]


@dataclass(frozen=True)
class Implementation:
    name: str
    backend: str
    # The one CUDA arch whose own instructions it uses. With None it takes the unclaimed archs.
    arch: Arch | None = None


@dataclass(frozen=True)
class Kernel(Generic[P]):
    """One compile unit. Its name is that of its file, its symbol and its messages."""

    name: str
    implementation: Implementation
    point: P  # folded
    requested: tuple[P, ...]  # the points that it is built for


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_memory_mb: float
    binary_mb: float


@dataclass(frozen=True)
class Source:
    """A template and its variables."""

    template: str
    context: Mapping[str, object] = field(default_factory=dict)


class Family(ABC, Generic[P]):
    point: Callable[..., P]
    axes: Sequence[Axis]
    unsupported: Sequence[Unsupported[P]]
    not_selected: Sequence[NotSelected[P]]
    folds: Sequence[Fold[P]]
    implementations: Sequence[Implementation]
    options: Sequence[Option]  # beyond select, backends and archs
    base_cost: Cost  # of what every build compiles
    backend_costs: Mapping[str, Cost]  # of what a backend's units share

    @abstractmethod
    def terms(self, settings: Settings) -> list[Term]:
        """The terms that the family's own options add to the selection."""

    @abstractmethod
    def kernel_name(self, point: P, implementation: str) -> str:
        """The name of the kernel that serves a point."""

    @abstractmethod
    def describe(self, kernel: Kernel[P]) -> dict[str, object]:
        """A kernel's entry in the manifest, apart from its name and implementation."""

    @abstractmethod
    def cost(self, kernel: Kernel[P]) -> Cost:
        """What compiling a unit for one target takes."""

    @abstractmethod
    def unit(self, kernel: Kernel[P]) -> Source:
        """The source that instantiates a kernel."""

    @abstractmethod
    def tables(self, kernels: Sequence[Kernel[P]], manifest: str) -> dict[str, Source]:
        """The dispatch sources, by file name."""

    def refusal(self, point: P, backend: str) -> Rule | None:
        """The rule by which no build can serve a point on a backend, if there is one."""
        return next((rule for rule in self.unsupported if rule.applies(point, backend)), None)

    def fold(self, point: P) -> P:
        for rule in self.folds:
            point = rule.into(point)
        return point

    def points(self, **fixed: Hashable) -> Iterator[P]:
        """Every point that wildcards reach, valid or not, with some axes held at one value."""
        names = [axis.name for axis in self.axes]
        values = [[fixed[a.name]] if a.name in fixed else a.wildcard for a in self.axes]
        for row in itertools.product(*values):
            yield self.point(**dict(zip(names, row, strict=True)))

    def ordered(self, points: Iterable[P]) -> list[P]:
        return sorted(set(points), key=lambda p: [a.order(getattr(p, a.name)) for a in self.axes])

    def selector(self, points: Iterable[P]) -> str:
        """A selector of exactly these points, which leans on no default."""
        return "; ".join(
            " ".join(f"{axis.name}={values}" for axis, values in zip(self.axes, row, strict=True))
            for row in group(self.ordered(points), self.axes)
        )

    def fields(self, point: P) -> dict[str, object]:
        return {axis.name: getattr(point, axis.name) for axis in self.axes}
