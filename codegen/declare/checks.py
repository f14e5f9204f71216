"""Refuses a declaration that cannot work, when it is made."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import UserError, unknown
from . import names
from .axis import Axis, camel
from .implementation import Implementation
from .rules import Fold, RoundUp, Unsupported

if TYPE_CHECKING:
    from .family import Family
    from .library import Library

_LISTS: dict[str, tuple[type, ...]] = {
    "axes": (Axis,),
    "implementations": (Implementation,),
    "unsupported": (Unsupported,),
    "folds": (Fold, RoundUp),
}


def check_family(family: Family[Any]) -> None:
    try:
        _check_attributes(family)
        _check_axes(family)
        _check_rules(family)
    except UserError as error:
        name = getattr(family, "name", type(family).__name__)
        raise UserError(f"family {name}: {error}") from None


def _check_attributes(family: Family[Any]) -> None:
    has_own_unit = type(family).unit.__qualname__ != "Family.unit"
    needed = ["name", "axes", "signature", "header", *([] if has_own_unit else ["template"])]
    if missing := [name for name in needed if not hasattr(family, name)]:
        raise UserError(f"it must set {', '.join(missing)}")
    for attribute, kinds in _LISTS.items():
        items = getattr(family, attribute)
        if not (isinstance(items, Sequence) and all(isinstance(item, kinds) for item in items)):
            raise UserError(f"{attribute} must be a list of {kinds[0].__name__}")
    if not (family.axes and family.implementations):
        raise UserError("it needs an axis and an implementation")
    implementations = [each.name for each in family.implementations]
    for name in (family.name, *implementations):
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UserError(f"{name!r} cannot be part of a C++ name")
    names.check_distinct("implementations", implementations, camel)


def _check_axes(family: Family[Any]) -> None:
    axes = [axis.name for axis in family.axes]
    names.check_distinct("axes", axes, camel)
    for name in axes:
        names.check_axis(name)
    for name in family.unit_by or ():
        if name not in axes:
            raise UserError(f"unit_by: {unknown('axis', name, axes)}")
    if family.unit_by is not None and "kernels" in axes:
        raise UserError("with unit_by, an axis cannot be called 'kernels'")
    point: Any = getattr(family, "point", None)
    if point and not (dataclasses.is_dataclass(point) and point.__hash__):
        raise UserError("point must be a frozen dataclass")


def _check_rules(family: Family[Any]) -> None:
    axes = [axis.name for axis in family.axes]
    for rule in family.unsupported:
        _check_function(rule.name, rule.applies, "point", "backend")
    for fold in family.folds:
        if isinstance(fold, Fold):
            _check_function(fold.name, fold.into, "point")
        elif fold.axis not in axes:
            raise UserError(f"rule {fold.name}: {unknown('axis', fold.axis, axes)}")


def _check_function(rule: str, function: Any, *parameters: str) -> None:
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise UserError(f"rule {rule} needs a function of ({', '.join(parameters)})") from None


def check_library(library: Library) -> None:
    names.check_identifier("a library's name", library.name)
    families = library.families
    if not families or not all(hasattr(family, "ops") for family in families):
        raise UserError(f"{library.name} needs a list of families, each an instance of its class")
    names.check_distinct(f"families of {library.name}", [f.name for f in families], camel)
    if len(families) > 1 and not all(family.ops for family in families):
        raise UserError(
            f"each family of {library.name} needs an op axis, as there are several: "
            'list Axis.of_names("op", [name]) first'
        )
    ops = [op for family in families for op in family.ops]
    if len(set(ops)) < len(ops):
        raise UserError(f"two families of {library.name} declare the same op")
    for op in library.default_ops:
        if op not in ops:
            raise UserError(f"default_ops: {unknown('op', str(op), list(map(str, ops)))}")

    backend_of: dict[str, str] = {}
    for each in (each for family in families for each in family.implementations):
        _check_implementation(library, each)
        if backend_of.setdefault(each.name, each.backend) != each.backend:
            raise UserError(f"implementation {each.name} has two backends")
    for rule in (rule for f in families for rule in (*f.unsupported, *f.folds)):
        for name in rule.on or ():
            if name not in backend_of:
                raise UserError(f"rule {rule.name}: {unknown('implementation', name, backend_of)}")
    schemes = filter(None, (library.backend(name).archs for name in library.backends))
    if library.oldest_arch and not any(scheme.owns(library.oldest_arch) for scheme in schemes):
        raise UserError(f"oldest_arch: no backend of {library.name} has {library.oldest_arch}")


def _check_implementation(library: Library, implementation: Implementation) -> None:
    try:
        scheme = library.backend(implementation.backend).archs
        for word in implementation.archs:
            if scheme is None:
                raise UserError(f"the {implementation.backend} backend has no archs")
            scheme.parse(word)
    except UserError as error:
        raise UserError(f"implementation {implementation.name}: {error}") from None
