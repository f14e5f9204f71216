"""Which axes of a family are chosen by measuring, and on which shapes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from ..errors import UserError
from . import names

MOST_SIZE = 2**63 - 1  # of a shape, which C++ holds as a long long

Shape = Mapping[str, int]
_Paths = Sequence[str | PathLike[str]]


@dataclass(frozen=True, init=False)
class Tuning:
    """``shapes`` lists sizes by name, or gives the values of each size, for all their combinations.

    ``benchmark`` is a header that defines ``<Family>Benchmark``. The candidates are built with it,
    and with ``sources``, ``include_dirs`` and ``flags``. Paths start at the library's templates.
    """

    axes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    benchmark: str
    include_dirs: _Paths
    sources: _Paths
    flags: Sequence[str]

    def __init__(
        self,
        axes: str | Iterable[str],
        shapes: Iterable[Shape] | Mapping[str, Iterable[int]],
        benchmark: str,
        *,
        include_dirs: _Paths = (),
        sources: _Paths = (),
        flags: Sequence[str] = (),
    ) -> None:
        if isinstance(shapes, Mapping):
            rows = itertools.product(*map(_listed, shapes.values()))
            shapes = [dict(zip(shapes, row, strict=True)) for row in rows]
        vars(self).update(
            axes=_listed(axes),
            shapes=tuple(shapes),
            benchmark=benchmark,
            include_dirs=_listed(include_dirs),
            sources=_listed(sources),
            flags=tuple(flags.split() if isinstance(flags, str) else flags),
        )
        self._check()

    @property
    def sizes(self) -> tuple[str, ...]:
        return tuple(self.shapes[0])

    def _check(self) -> None:
        if not (self.axes and self.shapes and self.shapes[0]):
            raise UserError("tuning needs an axis and a shape")
        for shape in self.shapes:
            if not isinstance(shape, Mapping) or shape.keys() != self.shapes[0].keys():
                raise UserError(f"every shape of a tuning names the same sizes, but one is {shape}")
            if not all(map(is_size, shape.values())):
                raise UserError(f"the sizes of a shape are integers from 0 up, got {shape}")
        for size in self.sizes:
            names.check_identifier("a size of a shape", size)


def is_size(value: object) -> bool:
    return type(value) is int and 0 <= value <= MOST_SIZE


def _listed(items: Any) -> tuple[Any, ...]:
    return (items,) if isinstance(items, str | int | PathLike) else tuple(items)
