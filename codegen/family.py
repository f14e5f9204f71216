"""What a kernel family declares: its axes, rules, implementations and C++ signature."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Any, ClassVar, Generic, TypeVar

from .archs import Arch
from .axis import Axis, Context, Settings
from .backends import BACKENDS
from .cost import Cost
from .selector import Term, group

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
class Limit(Rule, Generic[P]):
    """Calls that some implementations' kernels cannot serve, and that go on to the next."""

    kind = "limit"
    implementations: tuple[str, ...]
    applies: Callable[[P, frozenset[str]], bool]  # to a call's point and features
    variant: str | None = None  # the one kernel of a point that it holds for, if not for all


@dataclass(frozen=True)
class Feature:
    """An argument of a call that no selector names, but that a limit may depend on."""

    name: str
    used: Callable[[Any], bool] = lambda value: value is not None and value is not False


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
    family: Family[P]
    implementation: Implementation
    point: P  # folded
    requested: tuple[P, ...]  # the points that it is built for
    variant: str = ""  # empty for the general kernel of its point


@dataclass(frozen=True)
class Source:
    """A template and its variables."""

    template: str
    context: Mapping[str, object] = field(default_factory=dict)


class Family(Generic[P]):
    """Subclass it, and set at least the attributes that have no default."""

    name: str
    axes: Sequence[Axis]
    signature: str  # the C++ function type of every launcher
    header: str  # declares the types of the signature
    template: str  # of a unit, which defines the launcher `name`

    point: Callable[..., P]  # made from the axes, unless it is set
    implementations: Sequence[Implementation] = (
        Implementation("cpu", "cpu"),
        Implementation("cuda", "cuda"),
    )
    unsupported: Sequence[Unsupported[P]] = ()
    not_selected: Sequence[NotSelected[P]] = ()
    folds: Sequence[Fold[P]] = ()
    features: Sequence[Feature] = ()
    limits: Sequence[Limit[P]] = ()
    always = False  # every build has all its valid points, whatever is selected

    def __init__(self) -> None:
        if not hasattr(self, "point"):
            self.point = make_dataclass("Point", [axis.name for axis in self.axes], frozen=True)
        self.ops = next((axis.wildcard for axis in self.axes if axis.name == "op"), ())
        # These come first, since no other change to a point would help it on such a backend.
        served = {each.backend for each in self.implementations}
        lacking = (self._lacking(backend) for backend in BACKENDS if backend not in served)
        self.unsupported = (*lacking, *self.unsupported)

    def _lacking(self, backend: str) -> Unsupported[P]:
        reason = f"{self.name} has no {backend} kernel"
        return Unsupported(f"no-{backend}-{self.name}", reason, lambda _, on: on == backend)

    def kernel_name(self, point: P, implementation: str) -> str:
        """The name of the kernel of a folded point."""
        values = [a.format(getattr(point, a.name)) for a in self.axes if a.name != "op"]
        name = "_".join([getattr(point, "op", self.name), implementation, *values])
        return re.sub(r"\W", "_", name, flags=re.ASCII)

    @property
    def accepted_features(self) -> Sequence[Feature]:
        """Those that some kernel takes."""
        return self.features

    def variants(self, point: P, implementation: str) -> Sequence[str]:
        """The kernels that an implementation has for a folded point, best first.

        The general one is "". Any other serves only the calls that no limit bars it from.
        """
        return ("",)

    def variant_name(self, point: P, implementation: str, variant: str) -> str:
        return "_".join(filter(None, (self.kernel_name(point, implementation), variant)))

    def headers(self) -> Mapping[str, Source]:
        """Generated files that do not depend on the selection, by name."""
        return {}

    def describe(self, kernel: Kernel[P]) -> dict[str, object]:
        """A kernel's entry in the manifest. It holds a point that the kernel serves."""
        return self.fields(kernel.point)

    def cost(self, kernel: Kernel[P]) -> Cost:
        """What compiling a unit for one target takes."""
        return BACKENDS[kernel.implementation.backend].unit_cost

    def unit(self, kernel: Kernel[P]) -> Source:
        """The source that instantiates a kernel."""
        implementation = kernel.implementation
        names = {"implementation": implementation.name, "backend": implementation.backend}
        return Source(self.template, {**self.fields(kernel.point), "name": kernel.name, **names})

    def make_point(self, **values: Any) -> P:
        """A point from values in any spelling. A missing one is the first of its default."""
        chosen: dict[str, Hashable] = {}
        for axis in self.axes:
            value = values.get(axis.name)
            if value is None and (axis.name not in values or None not in axis.wildcard):
                chosen[axis.name] = next(iter(axis.default(Context(chosen, Term("", {}), {}))))
            else:
                parts = value if isinstance(value, tuple | list) else [value]
                chosen[axis.name] = axis.parse("/".join(map(str, parts)).lower())
        return self.point(**chosen)

    def refusal(self, point: P, backend: str) -> Rule | None:
        """The rule by which no build can serve a point on a backend, if there is one."""
        for rule in self.unsupported:
            if rule.applies(point, backend):
                return rule
        return None

    def limit(
        self, point: P, implementation: str, features: frozenset[str], variant: str = ""
    ) -> Rule | None:
        """The rule by which an implementation's kernel cannot serve a call, if there is one."""
        rules = (
            rule
            for rule in self.limits
            if implementation in rule.implementations and rule.variant in (None, variant)
        )
        return next((rule for rule in rules if rule.applies(point, features)), None)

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

    def encode(self, point: P) -> tuple[int, ...]:
        """The ints of the C++ struct of a point. They sort as points should be listed."""
        return tuple(code for a in self.axes for code in a.encode(getattr(point, a.name)))

    def decode(self, codes: Iterable[int]) -> P:
        rest = iter(codes)
        return self.point(**{axis.name: axis.decode(rest) for axis in self.axes})

    def ordered(self, points: Iterable[P]) -> list[P]:
        return sorted(set(points), key=self.encode)

    def selector(self, points: Iterable[P]) -> str:
        """A selector of exactly these points, which leans on no default."""
        return "; ".join(
            " ".join(f"{axis.name}={values}" for axis, values in zip(self.axes, row, strict=True))
            for row in group(self.ordered(points), self.axes)
        )

    def fields(self, point: P) -> dict[str, object]:
        return {axis.name: getattr(point, axis.name) for axis in self.axes}
