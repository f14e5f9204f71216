"""The attributes that a family sets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from .axis import Axis
from .backend import USUAL
from .implementation import Implementation
from .rules import Fold, Limit, NotSelected, P, RoundUp, Unsupported
from .tuning import Tuning


@dataclass(frozen=True)
class Feature:
    """An argument of a call that no selector names, but that a limit may depend on."""

    name: str
    used: Callable[[Any], bool] = lambda value: value is not None and value is not False


class FamilyAttributes(Generic[P]):
    """A family must set those that have no default, but for ``point``."""

    name: str
    axes: Sequence[Axis]
    signature: str  # the C++ function type of every launcher
    header: str  # declares the types of the signature
    template: str  # of a unit, which defines the launcher `name`

    point: Callable[..., P]  # a frozen dataclass, made from the axes unless it is set
    implementations: Sequence[Implementation] = tuple(Implementation(name, name) for name in USUAL)
    unsupported: Sequence[Unsupported[P]] = ()
    not_selected: Sequence[NotSelected[P]] = ()
    folds: Sequence[Fold[P] | RoundUp] = ()
    # For each point and arch, only the first of these implementations that can serve it is built.
    preference: Sequence[str] = ()
    derived: Mapping[str, Callable[[P], object]] = {}  # values that follow from a point, by name
    tuning: Tuning | None = None
    features: Sequence[Feature] = ()
    limits: Sequence[Limit[P]] = ()
    unit_by: Sequence[str] | None = None  # kernels that agree on these axes share a unit
    always = False  # every build has all its valid points, whatever is selected
