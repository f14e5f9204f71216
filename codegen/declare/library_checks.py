"""Refuses families that cannot work together, or with their library's backends."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..errors import UserError, unknown
from . import names
from .axis import camel
from .backend import Backend
from .family import Family
from .implementation import Implementation


def check_families(
    library: str, families: Sequence[Family[Any]], default_ops: Sequence[Hashable]
) -> None:
    names.check_identifier("a library's name", library)
    if not families or not all(hasattr(family, "ops") for family in families):
        raise UserError(f"{library} needs a list of families, each an instance of its class")
    names.check_distinct(f"families of {library}", [f.name for f in families], camel)
    if len(families) > 1 and not all(family.ops for family in families):
        raise UserError(
            f"each family of {library} needs an op axis, as there are several: "
            'list Axis.of_names("op", [name]) first'
        )
    ops = [op for family in families for op in family.ops]
    if len(set(ops)) < len(ops):
        raise UserError(f"two families of {library} declare the same op")
    for op in default_ops:
        if op not in ops:
            raise UserError(f"default_ops: {unknown('op', str(op), list(map(str, ops)))}")

    backend_of: dict[str, str] = {}
    for each in (each for family in families for each in family.implementations):
        if backend_of.setdefault(each.name, each.backend) != each.backend:
            raise UserError(f"implementation {each.name} has two backends")
    for rule in (rule for f in families for rule in (*f.unsupported, *f.folds)):
        for name in rule.on or ():
            if name not in backend_of:
                raise UserError(f"rule {rule.name}: {unknown('implementation', name, backend_of)}")


def check_archs(
    library: str,
    families: Sequence[Family[Any]],
    backend: Callable[[str], Backend],
    oldest_arch: object,
) -> None:
    implementations = [each for family in families for each in family.implementations]
    for each in implementations:
        try:
            _check_listed(each, backend(each.backend))
        except UserError as error:
            raise UserError(f"implementation {each.name}: {error}") from None
    schemes = filter(None, (backend(each.backend).archs for each in implementations))
    if oldest_arch and not any(scheme.owns(oldest_arch) for scheme in schemes):
        raise UserError(f"oldest_arch: no backend of {library} has {oldest_arch}")


def _check_listed(implementation: Implementation, backend: Backend) -> None:
    for word in implementation.archs:
        if backend.archs is None:
            raise UserError(f"the {backend.name} backend has no archs")
        backend.archs.parse(word)
