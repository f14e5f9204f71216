"""Refuses a family that cannot work, when it is made."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import UserError, unknown
from . import names
from .attributes import FamilyAttributes
from .axis import Axis, camel
from .implementation import Implementation
from .rules import Fold, RoundUp, Rule, Unsupported
from .tuning import Tuning

# Of difflib. A name this like one of a family's own is taken for a slip.
_ALIKE = 0.85

_LISTS: dict[str, tuple[type, ...]] = {
    "axes": (Axis,),
    "implementations": (Implementation,),
    "unsupported": (Unsupported,),
    "folds": (Fold, RoundUp),
}


_RULE_LISTS = ("unsupported", "not_selected", "folds", "limits")


def check_family(family: FamilyAttributes[Any], base: type) -> None:
    """``base`` is the class that libraries derive their families from."""
    try:
        _check_spelling(family, base)
        _check_attributes(family, base)
        _check_implementations(family)
        _check_axes(family)
        _check_rules(family)
        _check_derived(family)
        _check_tuning(family)
    except UserError as error:
        name = getattr(family, "name", type(family).__name__)
        raise UserError(f"family {name}: {error}") from None


def _check_spelling(family: FamilyAttributes[Any], base: type) -> None:
    """A family may have attributes of its own, so only those that look like slips are refused."""
    known = {*dir(base), *FamilyAttributes.__annotations__}
    subclasses = (each for each in type(family).__mro__ if each not in base.__mro__)
    own = {name for holder in (family, *subclasses) for name in vars(holder) if name[0] != "_"}
    used = {id(item) for name in _RULE_LISTS for item in _items(getattr(family, name))}
    for name in sorted(own):
        value = inspect.getattr_static(family, name)
        if name not in known:
            if meant := difflib.get_close_matches(name.lower(), known - own, 1, _ALIKE):
                raise UserError(f"it sets {name}, which means nothing (did you mean {meant[0]}?)")
            if isinstance(value, Tuning) and family.tuning is None:
                raise UserError(f"it sets {name}, which means nothing (did you mean tuning?)")
            for rule in _items(vars(type(family)).get(name)):
                if isinstance(rule, Rule) and id(rule) not in used:
                    raise UserError(f"rule {rule.name} is in {name}, which nothing reads")
        elif callable(getattr(base, name, None)) and not callable(getattr(family, name)):
            raise UserError(f"{name} is a method, and cannot be set to a {type(value).__name__}")


def _items(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else ()


def _check_attributes(family: FamilyAttributes[Any], base: Any) -> None:
    has_own_unit = inspect.getattr_static(family, "unit") is not base.unit
    needed = ["name", "axes", "signature", "header", *([] if has_own_unit else ["template"])]
    if missing := [name for name in needed if not hasattr(family, name)]:
        raise UserError(f"it must set {', '.join(missing)}")
    for attribute, kinds in _LISTS.items():
        items = getattr(family, attribute)
        if not (isinstance(items, Sequence) and all(isinstance(item, kinds) for item in items)):
            raise UserError(f"{attribute} must be a list of {kinds[0].__name__}")
    if not (family.axes and family.implementations):
        raise UserError("it needs an axis and an implementation")


def _check_implementations(family: FamilyAttributes[Any]) -> None:
    implementations = [each.name for each in family.implementations]
    for name in (family.name, *implementations):
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UserError(f"{name!r} cannot be part of a C++ name")
    names.check_distinct("implementations", implementations, camel)
    for name in family.preference:
        if name not in implementations:
            raise UserError(f"preference: {unknown('implementation', str(name), implementations)}")
    names.check_distinct("entries of preference", family.preference)
    hosts = {each.name: each for each in family.implementations if not each.units_of}
    for each in (each for each in family.implementations if each.units_of):
        host = hosts.get(each.units_of)
        if host is None:
            raise UserError(f"units_of: {unknown('implementation', each.units_of, hosts)}")
        if (each.backend, each.flags) != (host.backend, host.flags):
            raise UserError(f"units_of: {each.name} needs the backend and flags of {host.name}")


def _check_axes(family: FamilyAttributes[Any]) -> None:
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


def _check_rules(family: FamilyAttributes[Any]) -> None:
    axes = [axis.name for axis in family.axes]
    for rule in family.unsupported:
        _check_function(f"rule {rule.name}", rule.applies, "point", "backend")
    for fold in family.folds:
        if isinstance(fold, Fold):
            _check_function(f"rule {fold.name}", fold.into, "point")
        elif fold.axis not in axes:
            raise UserError(f"rule {fold.name}: {unknown('axis', fold.axis, axes)}")


def _check_derived(family: FamilyAttributes[Any]) -> None:
    if not isinstance(family.derived, Mapping):
        raise UserError("derived must map names to functions of a point")
    taken = [*(axis.name for axis in family.axes), *names.TEMPLATE_VARIABLES]
    for name, function in family.derived.items():
        if name in taken or not str(name).isidentifier():
            raise UserError(f"a derived value cannot be called {name!r}")
        _check_function(f"derived value {name}", function, "point")


def _check_tuning(family: FamilyAttributes[Any]) -> None:
    if not isinstance(family.tuning, Tuning | None):
        raise UserError("tuning must be a Tuning")
    axes = [axis.name for axis in family.axes if axis.name != "op"]
    rounded = [fold.axis for fold in family.folds if isinstance(fold, RoundUp)]
    for name in family.tuning.axes if family.tuning else ():
        if name not in axes:
            raise UserError(f"tuning: {unknown('axis', name, axes)}")
        if name in rounded:
            raise UserError(f"tuning: {name} is rounded up, so a call chooses it and no tuning can")


def _check_function(what: str, function: Any, *parameters: str) -> None:
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise UserError(f"{what} needs a function of ({', '.join(parameters)})") from None
