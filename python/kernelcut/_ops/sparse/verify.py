"""The checks of a sparse kernel, which are attention's with other scenarios."""

from __future__ import annotations

from collections.abc import Iterator

from kernelcut._ops.attention.verify.checks import call as call, checks as checks
from kernelcut.codegen.families.attention import Point
from kernelcut.codegen.families.sparse import FAMILY


def sample_points() -> Iterator[Point]:
    return FAMILY.points(page=16)
