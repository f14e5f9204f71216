"""The kernel families of one extension, and which of them a selector term is for."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import UserError, unknown
from .archs import AnyArch, Arch, Target
from .axis import Axis
from .backend import BACKENDS, Backend
from .family import Family, Implementation
from .library_checks import check_archs, check_families
from .option import Option, Options
from .term import Term


@dataclass(frozen=True)
class Command:
    """A subcommand of the generator. ``run`` finds the library in its arguments."""

    name: str
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]


@dataclass(frozen=True)
class Library:
    """``name`` is the distribution, the C++ namespace and the prefix of the build options.

    Several families are told apart by their ``op`` axes.
    """

    name: str
    families: Sequence[Family[Any]]
    templates: Path  # the folder of the families' templates
    options: Sequence[Option] = ()  # beyond those that every library has
    terms: Callable[[Options], list[Term]] = lambda _: []  # that these options select
    presets: Path | None = None  # a folder of named kernels.toml files
    commands: Sequence[Command] = ()  # beyond plan, explain and generate
    costs: Path | None = None  # the record of what its builds have measured
    default_ops: Sequence[Hashable] = ()  # that a term with no op is for, if not all
    oldest_arch: str | Arch = ""  # that implementations with no archs of their own run on
    extra_backends: Sequence[Backend] = ()  # one with the name of ours replaces it
    # Given a model's config.json, the selector of what it needs. It brings the `model` option.
    from_model: Callable[[dict[str, Any]], str] | None = None
    # Given build options by name, the shell line that builds with them.
    rebuild: Callable[[Mapping[str, str]], str] | None = None

    def __post_init__(self) -> None:
        vars(self)["templates"] = Path(self.templates)
        vars(self)["costs"] = self.costs and Path(self.costs)
        check_families(self.name, self.families, self.default_ops)
        check_archs(self.name, self.families, self.backend, self.oldest_arch)

    @cached_property
    def _by_op(self) -> dict[Any, Family[Any]]:
        return {op: family for family in self.families for op in family.ops}

    @cached_property
    def implementations(self) -> tuple[Implementation, ...]:
        """One of each name. Families may give that name different archs and flags."""
        named: dict[str, Implementation] = {}
        for each in (each for family in self.families for each in family.implementations):
            named.setdefault(each.name, each)
        return tuple(named.values())

    @cached_property
    def implementation_names(self) -> list[str]:
        """In the order of the C++ enum."""
        return [each.name for each in self.implementations]

    @cached_property
    def _backends(self) -> dict[str, Backend]:
        return BACKENDS | {backend.name: backend for backend in self.extra_backends}

    def backend(self, name: str) -> Backend:
        if name not in self._backends:
            raise UserError(
                f"{unknown('backend', name, self._backends)}, or add it to extra_backends"
            )
        return self._backends[name]

    @cached_property
    def backends(self) -> tuple[str, ...]:
        used = {implementation.backend for implementation in self.implementations}
        return tuple(name for name in self._backends if name in used)

    def archs_of(self, backend: str, options: Options) -> list[AnyArch]:
        scheme = self.backend(backend).archs
        return [arch for arch in options.archs if scheme and scheme.owns(arch)]

    def listed_archs(self, backend: str) -> list[str]:
        own = (i for family in self.families for i in family.implementations)
        return [word for each in own if each.backend == backend for word in each.archs]

    def oldest(self, backend: str) -> str:
        scheme = self.backend(backend).archs
        return str(self.oldest_arch) if scheme and scheme.owns(self.oldest_arch) else ""

    def too_old(self, backend: str, arch: AnyArch) -> str:
        """Why no build serves a device, or nothing."""
        scheme = self.backend(backend).archs
        return (
            scheme.too_old(arch, self.oldest(backend), self.listed_archs(backend)) if scheme else ""
        )

    def arch_for(self, implementation: Implementation) -> AnyArch | None:
        """An arch that brings an implementation into a build."""
        scheme = self.backend(implementation.backend).archs
        if scheme and implementation.archs:
            return scheme.parse(implementation.archs[0])[0]
        return scheme.first(self.oldest(implementation.backend)) if scheme else None

    def targets(
        self, implementations: Sequence[Implementation], options: Options
    ) -> dict[Implementation, Target]:
        """Which of one family's implementations a build has, and how they share its archs."""
        targets: dict[Implementation, Target] = {}
        for name in options.backends:
            own = [i for i in implementations if i.backend == name and i.wanted(options.settings)]
            if scheme := self.backend(name).archs:
                found = scheme.targets(own, self.archs_of(name, options), self.oldest(name))
                targets |= {each: found[each] for each in own if each in found}
            else:
                targets |= dict.fromkeys(own, Target((), ()))
        return targets

    def able(self, family: Family[Any], options: Options) -> list[Implementation]:
        """Those that run on some arch of a build, whether or not another is ahead of them there."""
        return [each for each in family.implementations if self.targets([each], options)]

    def share(
        self, family: Family[Any], implementations: Sequence[Implementation], options: Options
    ) -> dict[Implementation, Target]:
        """As ``targets``, but an arch goes to the first in the preference that takes it."""
        named = {each.name: each for each in implementations}
        others = [each for each in implementations if each.name not in family.preference]
        targets, left = self.targets(others, options), options
        for each in (named[name] for name in family.preference if name in named):
            if target := self.targets([each], left).get(each):
                targets[each] = target
                left = replace(left, archs=tuple(a for a in left.archs if a not in target.archs))
                if not self.archs_of(each.backend, left):
                    backends = tuple(name for name in left.backends if name != each.backend)
                    left = replace(left, backends=backends)
        return targets

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """What a selector may name. An axis that families share takes the values of each."""
        shared: dict[str, list[Axis]] = {}
        if self._by_op:
            shared["op"] = [Axis.of_names("op", list(self._by_op))]
        for family in self.families:
            for axis in () if family.always else family.axes:
                if axis.name != "op":
                    shared.setdefault(axis.name, []).append(axis)
        return tuple(map(_united, shared.values()))

    def family_of_op(self, op: object) -> Family[Any]:
        if self._by_op:
            return self._by_op[op]
        (only,) = self.families
        return only

    def family_of(self, point: object) -> Family[Any]:
        return self.family_of_op(getattr(point, "op", None))

    def by_family(self, points: Iterable[Any]) -> dict[Family[Any], list[Any]]:
        parts: dict[Family[Any], list[Any]] = {family: [] for family in self.families}
        for point in points:
            parts[self.family_of(point)].append(point)
        return {family: own for family, own in parts.items() if own}

    def split(self, term: Term) -> dict[Family[Any], Term]:
        """The families that a term selects from, each with the term cut down to its own values."""
        families = self._addressed(term)
        given = {*term.named, *term.wildcards}
        for name in sorted(given):
            if not any(name in family.axis for family in families):
                owners = " or ".join(family.name for family in families)
                raise UserError(f"{term.origin}: {name} is not an axis of {owners}")
        if not term.gives("op"):
            families = [f for f in families if given <= f.axis.keys()] or families

        parts = {}
        problems = []
        for family in families:
            try:
                parts[family] = _narrowed(term, family.axis)
            except UserError as error:
                problems.append(f"{term.origin}: for {family.name}, {error}")
                if set(family.ops) & set(term.named.get("op", ())):
                    raise UserError(problems[-1]) from None
        if not parts:
            raise UserError(problems[0])
        return parts

    def passed_over(self, term: Term) -> dict[Family[Any], str]:
        """The families that a term is for but selects nothing from, each with the reason."""
        parts, reasons = self.split(term), {}
        for family in (each for each in self._addressed(term) if each not in parts):
            try:
                _narrowed(term, family.axis)
                lacked = sorted({*term.named, *term.wildcards} - family.axis.keys())
                reasons[family] = f"it has no axis {' or '.join(lacked)}"
            except UserError as error:
                reasons[family] = str(error)
        return reasons

    def _addressed(self, term: Term) -> list[Family[Any]]:
        selectable = [family for family in self.families if not family.always] or [*self.families]
        if not term.gives("op"):
            usual = [f for f in self.families if set(f.ops) & set(self.default_ops)]
            return usual or selectable
        ops, every = set(term.named.get("op", ())), "op" in term.wildcards
        return [f for f in self.families if ops & set(f.ops) or (every and f in selectable)]

    def matcher(self, term: Term) -> Callable[[Any], bool]:
        """Tells the points that an exclusion matches, with its values as each family reads them."""
        parts = {}
        for family in self.families:
            with suppress(UserError):
                parts[family] = _narrowed(term, family.axis)
        return lambda p: (part := parts.get(self.family_of(p))) is not None and part.matches(p)

    def ordered(self, points: Iterable[Any]) -> list[Any]:
        return [p for family, own in self.by_family(points).items() for p in family.ordered(own)]

    def selector(self, points: Iterable[Any]) -> str:
        """A selector of exactly these points, which leans on no default."""
        return "; ".join(family.selector(own) for family, own in self.by_family(points).items())

    def fields(self, point: Any) -> dict[str, object]:
        return self.family_of(point).fields(point)

    def point_of(self, entry: Mapping[str, Any]) -> Any:
        """The point of an entry of a manifest."""
        family = self.family_of_op(entry.get("op"))
        return family.point(**{axis.name: axis.restore(entry[axis.name]) for axis in family.axes})


def _united(axes: Sequence[Axis]) -> Axis:
    def parse(word: str) -> Hashable:
        problems = []
        for axis in axes:
            try:
                return axis.parse(word)
            except UserError as error:
                problems.append(str(error))
        raise UserError("; ".join(dict.fromkeys(problems)))

    return axes[0] if len(axes) == 1 else replace(axes[0], parse=parse)


def _narrowed(term: Term, axes: Mapping[str, Axis]) -> Term:
    """For one family: less the values that its axes lack. Raises if an axis has none left."""
    named = dict(term.named)
    for name in (name for name in term.named if name in axes):
        values, problems = [], []
        for word in term.words.get(name, ()):
            try:
                values.append(axes[name].parse(word))
            except UserError as error:
                problems.append(error)
        if problems and not values and name not in term.wildcards:
            raise problems[0]
        named[name] = tuple(values) if name in term.words else term.named[name]
    if "op" in named and "op" in axes:
        named["op"] = tuple(op for op in named["op"] if op in axes["op"].wildcard)
    return replace(term, named=named)
