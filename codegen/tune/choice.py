"""From the times of candidates to a few winners, and the range of shapes that each serves."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ..declare.tuning import Shape

# By candidate, on each shape.
Times = Mapping[str, Sequence[float]]

# A smaller gain is as likely to be noise, and is not worth a kernel or a range.
_CLOSE = math.log(1.02)


def choose(shapes: Sequence[Shape], times: Times, most: int) -> list[tuple[Shape, str]]:
    """Upper limits on the sizes, each with its winner. A shape takes the first that holds it."""
    losses = _losses(times)
    kept = _losses({name: times[name] for name in _fewest(losses, most)})
    picks: list[tuple[Shape, str]] = []
    for limits, name in _ranges(shapes, kept, range(len(shapes)), {}):
        while picks and picks[-1][1] == name and is_within(picks[-1][0], limits):
            picks.pop()
        picks.append((limits, name))
    return picks


def is_within(shape: Shape, limits: Shape) -> bool:
    return all(shape.get(size, math.inf) <= limit for size, limit in limits.items())


def _losses(times: Times) -> Times:
    """The logarithm of each time over the best on its shape, so that every shape counts alike."""
    logs = {name: [math.log(max(time, 1e-12)) for time in own] for name, own in times.items()}
    best = [min(column) for column in zip(*logs.values(), strict=True)]
    return {
        name: [x - least for x, least in zip(own, best, strict=True)] for name, own in logs.items()
    }


def _fewest(losses: Times, most: int) -> list[str]:
    """Adds the candidate that gains most, until every shape has one close to its best."""

    def left(names: Sequence[str]) -> list[float]:
        return [min(column) for column in zip(*(losses[name] for name in names), strict=True)]

    def best_beside(names: list[str]) -> str:
        return min(losses, key=lambda name: sum(loss**2 for loss in left([*names, name])))

    kept = [best_beside([])]
    while len(kept) < most and max(left(kept)) > _CLOSE:
        kept.append(best_beside(kept))
        # An early choice that was fair everywhere may now be best nowhere.
        for _ in range(len(kept)):
            kept = [*kept[1:], best_beside(kept[1:])]
    return kept


def _ranges(
    shapes: Sequence[Shape], losses: Times, rows: Sequence[int], limits: Shape
) -> Iterator[tuple[Shape, str]]:
    """The leaves of a decision tree, the smaller sizes first, so that they need no lower limits."""

    def best(own: Sequence[int]) -> tuple[float, str]:
        return min((sum(loss[at] for at in own), name) for name, loss in losses.items())

    def parts(cut: tuple[str, int]) -> list[list[int]]:
        size, limit = cut
        return [[at for at in rows if (shapes[at][size] > limit) is side] for side in (False, True)]

    # A size between two measured ones goes with the larger, whose tile holds it too.
    cuts = [
        (size, limit)
        for size in shapes[0]
        for limit in sorted({shapes[at][size] for at in rows})[:-1]
    ]
    _, winner = best(rows)
    if not cuts or max(losses[winner][at] for at in rows) <= _CLOSE:
        yield limits, winner
        return
    cut = min(cuts, key=lambda cut: sum(best(part)[0] for part in parts(cut)))
    smaller, larger = parts(cut)
    yield from _ranges(shapes, losses, smaller, {**limits, cut[0]: cut[1]})
    yield from _ranges(shapes, losses, larger, limits)
