"""A family of kernels: what its attributes mean for a point, a kernel and a unit."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, make_dataclass, replace
from functools import cached_property
from typing import Any, Generic

from . import checks, names
from .archs import Target
from .attributes import FamilyAttributes
from .axis import Context
from .backend import BACKENDS, Backend
from .cost import Cost
from .grouping import group
from .implementation import Implementation as Implementation
from .rules import (
    Fold as Fold,
    Limit as Limit,
    NotSelected as NotSelected,
    P as P,
    RoundUp,
    Rule as Rule,
    Undeclared,
    Unsupported as Unsupported,
    holds,
)
from .term import Term


@dataclass(frozen=True)
class Kernel(Generic[P]):
    """Its name is that of its symbol and its messages, and of its file unless it shares one."""

    name: str
    family: Family[P]
    implementation: Implementation
    backend: Backend
    target: Target
    point: P  # folded
    requested: tuple[P, ...]  # the points that it is built for
    variant: str = ""  # empty for the general kernel of its point


@dataclass(frozen=True)
class Source:
    """A template and its variables."""

    template: str
    context: Mapping[str, object] = field(default_factory=dict)


class Family(FamilyAttributes[P]):
    """Subclass it, and set the attributes of its base."""

    def __init__(self) -> None:
        if isinstance(self.unit_by, str):
            self.unit_by = (self.unit_by,)
        if isinstance(self.preference, str):
            self.preference = (self.preference,)
        checks.check_family(self, Family)
        self.axis = {axis.name: axis for axis in self.axes}
        if not hasattr(self, "point"):
            derived = {name: property(function) for name, function in self.derived.items()}
            self.point = make_dataclass("Point", list(self.axis), namespace=derived, frozen=True)
        self.ops = self.axis["op"].wildcard if "op" in self.axis else ()
        self.tuned_axes = self.tuning.axes if self.tuning else ()
        self.closed_axes = [axis for axis in self.axes if axis.closed]
        # Each fold as a function, and the axes on which a call goes up to a built kernel.
        self.steps: list[Fold[P]] = [
            rule.as_fold(self.axis[rule.axis]) if isinstance(rule, RoundUp) else rule
            for rule in self.folds
        ]
        self.to_built = [r for r in self.folds if isinstance(r, RoundUp) and r.to is None]
        self._on_backend: dict[str, list[str]] = {}
        for each in self.implementations:
            self._on_backend.setdefault(each.backend, []).append(each.name)
        # These come first, since no other change to a point would help it on such a backend.
        lacking = (self.lacking(name) for name in BACKENDS if name not in self._on_backend)
        self.unsupported = (*lacking, *self.unsupported)

    def lacking(self, place: str) -> Unsupported[P]:
        """The rule for a backend or an implementation that it has no kernels for."""
        reason = f"{self.name} has no {place} kernel"
        return Unsupported(f"no-{place}-{self.name}", reason, lambda _, on: on == place)

    def kernel_name(self, point: P, implementation: str) -> str:
        """The name of the kernel of a folded point."""
        return self._named(point, implementation, self.axis)

    def _named(self, point: P, implementation: str, axes: Collection[str]) -> str:
        op = getattr(point, "op", self.name) if "op" in axes else self.name
        named = (axis for axis in self.axes if axis.name in axes and axis.name != "op")
        words = (axis.word(getattr(point, axis.name)) for axis in named)
        return "_".join([names.word(op), implementation, *words])

    def variants(self, point: P, implementation: str) -> Sequence[str]:
        """The kernels that an implementation has for a folded point, best first.

        The general one is "". Any other serves only the calls that no limit bars it from.
        """
        return ("",)

    def implementing(self, point: P) -> tuple[Implementation, ...]:
        """Those that could have a kernel for a point. The others leave their archs to these."""
        able = (i for i in self.implementations if not self._refusal(point, i.backend, i.name))
        if type(self).variants is Family.variants:
            return tuple(able)
        return tuple(i for i in able if self.variants(self.fold(point, i.name), i.name))

    def variant_name(self, point: P, implementation: str, variant: str) -> str:
        return "_".join(filter(None, (self.kernel_name(point, implementation), variant)))

    def headers(self) -> Mapping[str, Source]:
        """Generated files that do not depend on the selection, by name."""
        return {}

    def describe(self, kernel: Kernel[P]) -> dict[str, object]:
        """A kernel's entry in the manifest. It holds a point that the kernel serves."""
        return self.fields(kernel.point)

    def cost(self, kernel: Kernel[P]) -> Cost:
        """What compiling a kernel in a unit of its own takes, for one arch."""
        return kernel.backend.unit_cost

    def unit_name(self, kernel: Kernel[P]) -> str:
        """Kernels with the same one share a unit."""
        own = kernel.implementation
        if self.unit_by is not None:
            return self._named(kernel.point, own.units_of or own.name, self.unit_by)
        if own.units_of:
            return self.variant_name(kernel.point, own.units_of, kernel.variant)
        return kernel.name

    def unit(self, kernel: Kernel[P]) -> Source:
        """The template and the variables that instantiate a kernel."""
        derived = {name: function(kernel.point) for name, function in self.derived.items()}
        return Source(self.template, self._variables(kernel, kernel.name, self.axis) | derived)

    def shared_unit(self, name: str, kernels: Sequence[Kernel[P]]) -> Source:
        """The source of a unit. Its template gets ``kernels``, with the variables of each."""
        own = [kernel.family.unit(kernel) for kernel in kernels]
        shared = own[0].context
        if self.unit_by is not None:
            shared = self._variables(kernels[0], name, self.unit_by)
        return Source(own[0].template, {"kernels": [each.context for each in own], **shared})

    def _variables(self, kernel: Kernel[P], name: str, axes: Iterable[str]) -> dict[str, object]:
        values = {axis: getattr(kernel.point, axis) for axis in axes}
        return {
            "cpp": {axis: self.axis[axis].spell(value) for axis, value in values.items()},
            **values,
            "name": name,
            "implementation": kernel.implementation.name,
            "backend": kernel.implementation.backend,
        }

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

    def refusal(self, point: P, backend: str, *implementations: str) -> Rule | None:
        """The rule by which no build can serve a point on a backend, if there is one.

        If implementations are named, only they count.
        """
        own = self._on_backend.get(backend)
        if not own:
            return self.lacking(backend)
        first = None
        for name in implementations or own:
            rule = self._refusal(point, backend, name) if name in own else self.lacking(name)
            if rule is None:
                return None
            first = first or rule
        return first

    def _refusal(self, point: P, backend: str, implementation: str) -> Rule | None:
        if all(axis.declares(getattr(point, axis.name)) for axis in self.closed_axes):
            if rule := self.broken_rule(point, backend, implementation):
                return rule
            folded = self.fold(point, implementation)
        else:
            folded = point
            with suppress(LookupError, ArithmeticError):  # rules need expect only declared values
                if rule := self.broken_rule(point, backend, implementation):
                    return rule
                folded = self.fold(point, implementation)
            for axis in self.closed_axes:
                if not any(axis.declares(getattr(each, axis.name)) for each in (point, folded)):
                    return Undeclared.of(axis)
        rule = None if folded == point else self.broken_rule(folded, backend, implementation)
        return rule and rule.after_folds

    def broken_rule(self, point: P, backend: str, implementation: str) -> Unsupported[P] | None:
        """The first rule that applies to this very point, with no folds."""
        for rule in self.unsupported:
            if rule.holds_for(implementation) and rule.applies(point, backend):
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

    def fold(self, point: P, implementation: str | None = None) -> P:
        """With no implementation, only the folds that hold for all apply."""
        for rule in self.steps:
            if rule.holds_for(implementation):
                point = rule.apply(point)
        return point

    def folding(self, point: P, implementation: str) -> Iterator[tuple[Fold[P], P]]:
        """Each fold that changes a point, with what it makes of it."""
        for rule in self.steps:
            before, point = point, rule.apply(point) if rule.holds_for(implementation) else point
            if point != before:
                yield rule, point

    def serving(self, folded: P, implementation: str, built: Collection[P]) -> P | None:
        """Which of an implementation's built points serves a folded one."""
        if folded in built:
            return folded
        rounded = {rule.axis for rule in self.to_built if rule.holds_for(implementation)}

        def serves(other: P) -> bool:
            pairs = ((name, getattr(other, name), getattr(folded, name)) for name in self.axis)
            return all(holds(a, b) if name in rounded else a == b for name, a, b in pairs)

        return min(filter(serves, built), key=self.encode, default=None) if rounded else None

    def points(self, **fixed: Hashable) -> Iterator[P]:
        """Every point that wildcards reach, valid or not, with some axes held at one value."""
        values = [[fixed[a.name]] if a.name in fixed else a.wildcard for a in self.axes]
        for row in itertools.product(*values):
            yield self.point(**dict(zip(self.axis, row, strict=True)))

    @cached_property
    def candidates(self) -> list[dict[str, Hashable]]:
        """Each combination of values of the tuned axes, with the default ones first."""
        context = Context(self.fields(self.make_point()), Term("", {}), {})
        tuned = [self.axis[name] for name in self.tuned_axes]
        rows = (
            *itertools.product(*(axis.default(context) for axis in tuned)),
            *itertools.product(*(axis.wildcard for axis in tuned)),
        )
        return [dict(zip(self.tuned_axes, row, strict=True)) for row in dict.fromkeys(rows)]

    def untuned(self, point: Any) -> P:
        """The same for all points that differ on tuned axes alone."""
        same: P = replace(point, **self.candidates[0])
        return same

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
