"""The kernel families of one extension, and which of them a selector term is for."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .axis import Axis
from .backends import BACKENDS
from .cost import Cost
from .errors import UserError
from .family import Family, Implementation
from .options import Option, Options
from .selector import Term

_BASE_COST = Cost(10, 300, 0.1)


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

    Several families are told apart by their ``op`` axes, and a term that names no op is for the
    first.
    """

    name: str
    families: Sequence[Family[Any]]
    templates: Path  # the folder of the families' templates
    options: Sequence[Option] = ()  # beyond those that every library has
    terms: Callable[[Options], list[Term]] = lambda _: []  # that these options select
    presets: Path | None = None  # a folder of named kernels.toml files
    commands: Sequence[Command] = ()  # beyond plan, explain and generate
    base_cost: Cost = _BASE_COST  # of the build tools and the binding
    backend_costs: Mapping[str, Cost] = field(default_factory=dict)  # of what units share

    def __post_init__(self) -> None:
        if not (self.name.isidentifier() and self.name.isascii()):
            raise UserError(f"a library's name must be a C++ identifier, got {self.name!r}")
        if len(self.families) > 1 and not all(family.ops for family in self.families):
            raise UserError(f"each family of {self.name} needs an op axis, as there are several")
        if len(self._by_op) < sum(len(family.ops) for family in self.families):
            raise UserError(f"two families of {self.name} declare the same op")

    @cached_property
    def _by_op(self) -> dict[Any, Family[Any]]:
        return {op: family for family in self.families for op in family.ops}

    @cached_property
    def implementations(self) -> tuple[Implementation, ...]:
        return tuple(dict.fromkeys(i for family in self.families for i in family.implementations))

    @cached_property
    def backends(self) -> tuple[str, ...]:
        used = {implementation.backend for implementation in self.implementations}
        return tuple(name for name in BACKENDS if name in used)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """What a selector may name. An axis that families share is spelled as in the first."""
        axes = {"op": Axis.of_names("op", self._by_op)} if self._by_op else {}
        for family in self.families:
            for axis in () if family.always else family.axes:
                axes.setdefault(axis.name, axis)
        return tuple(axes.values())

    def family_of_op(self, op: object) -> Family[Any]:
        return self._by_op[op] if self._by_op else self.families[0]

    def family_of(self, point: object) -> Family[Any]:
        return self.family_of_op(getattr(point, "op", None))

    def by_family(self, points: Iterable[Any]) -> dict[Family[Any], list[Any]]:
        parts: dict[Family[Any], list[Any]] = {family: [] for family in self.families}
        for point in points:
            parts[self.family_of(point)].append(point)
        return {family: own for family, own in parts.items() if own}

    def split(self, term: Term) -> dict[Family[Any], Term]:
        """The families that a term selects from, each with the term cut down to its own ops."""
        if not term.gives("op"):
            parts = {self.families[0]: term}
        else:
            parts = {}
            for family in self.families:
                ops = tuple(op for op in term.named.get("op", ()) if op in family.ops)
                if ops or ("op" in term.wildcards and not family.always):
                    parts[family] = replace(term, named={**term.named, "op": ops})
        known = {axis.name for family in parts for axis in family.axes}
        for name in (*term.named, *term.wildcards):
            if name not in known:
                families = " or ".join(family.name for family in parts)
                raise UserError(f"{term.origin}: {name} is not an axis of {families}")
        return parts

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
        values = {axis.name: entry[axis.name] for axis in family.axes}
        return family.point(
            **{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        )
