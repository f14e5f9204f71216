"""The rows by which C++ picks a kernel of a tuned family for a shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..declare.family import Family
from ..declare.tuning import MOST_SIZE
from ..plan.planning import Plan


@dataclass(frozen=True)
class Row:
    implementation: str
    point: Any  # folded, with the winner on its tuned axes
    arch: str
    limits: Sequence[int]


def rows_of(plan: Plan, family: Family[Any]) -> list[Row]:
    """Sorted as pick() searches them. Every built point has some, tuned or not."""
    assert family.tuning
    sizes = family.tuning.sizes
    built: dict[tuple[str, Any], set[Any]] = defaultdict(set)
    for kernel in plan.all_kernels:
        if kernel.family is family:
            built[kernel.implementation.name, family.untuned(kernel.point)].add(kernel.point)
    rows: dict[tuple[str, Any], list[Row]] = defaultdict(list)
    # Where a call rounds up to what is built, the rows of another point would stand in its way.
    winners = (*plan.tuned.winners, *(() if family.to_built else plan.tuned.spare))
    for each in (each for each in winners if each.family is family):
        for pick in each.picks:
            limits = [pick.up_to.get(size, MOST_SIZE) for size in sizes]
            point = replace(each.point, **pick.values)
            rows[each.implementation, each.point].append(
                Row(each.implementation, point, each.arch, limits)
            )
    for (name, untuned), points in built.items():
        candidates = (replace(untuned, **values) for values in family.candidates)
        usual = next((point for point in candidates if point in points), None)
        usual = usual or min(points, key=family.encode)
        rows[name, untuned].append(Row(name, usual, "", [MOST_SIZE] * len(sizes)))
    ranks = plan.library.implementation_names
    order = sorted(rows, key=lambda key: (ranks.index(key[0]), family.encode(key[1])))
    return [row for key in order for row in rows[key]]
