"""Checks the candidates of one point on every shape, and times those that are right."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..declare.family import Kernel
from ..declare.tuning import Shape
from .bench import Bench, CandidateFailed

# Long enough for the clock, and short enough that some turns meet no other process.
_TURN_SECONDS = 0.0005
_MOST_CALLS = 10_000
# After a few turns, a candidate this much slower than the best on a shape takes no more there.
_FEW_TURNS, _HOPELESS = 3, 1.5


class Race:
    def __init__(
        self, bench: Bench, kernels: Sequence[Kernel[Any]], shapes: Sequence[Shape]
    ) -> None:
        self._bench, self._kernels, self._shapes = bench, kernels, shapes
        self.dropped: dict[str, str] = {}  # why, by the kernel's name

    def run(self, turns: int) -> dict[str, list[float]]:
        """The least time of each right candidate on each shape. One that fails any is dropped."""
        for at in range(len(self._shapes)):
            for kernel in self._left(at):
                with self._dropping(kernel, at):
                    self._bench.check(kernel)
        times = [self._time(at, turns) for at in range(len(self._shapes))]
        right = (kernel.name for kernel in self._kernels if kernel.name not in self.dropped)
        return {name: [each[name] for each in times] for name in right}

    def _time(self, at: int, turns: int) -> dict[str, float]:
        """In turns, so that a slow moment of the machine falls on all alike."""
        left = self._left(at)
        least: dict[str, float] = {}
        for turn in range(turns):
            for kernel in left:
                before = least.get(kernel.name, math.inf)
                if turn >= _FEW_TURNS and before > _HOPELESS * min(least.values(), default=0):
                    continue
                calls = min(math.ceil(_TURN_SECONDS / max(before, 1e-9)), _MOST_CALLS) or 1
                with self._dropping(kernel, at):
                    least[kernel.name] = min(before, self._bench.seconds(kernel, calls))
            left = [kernel for kernel in left if kernel.name not in self.dropped]
            least = {name: time for name, time in least.items() if name not in self.dropped}
        return least

    def _left(self, at: int) -> list[Kernel[Any]]:
        """Turns the bench to a shape, and gives the candidates that are still in the race."""
        self._bench.prepare(self._kernels[0], at)
        return [kernel for kernel in self._kernels if kernel.name not in self.dropped]

    @contextmanager
    def _dropping(self, kernel: Kernel[Any], at: int) -> Iterator[None]:
        try:
            yield
        except CandidateFailed as error:
            shape = " ".join(f"{name}={size}" for name, size in self._shapes[at].items())
            self.dropped[kernel.name] = f"{error}, at {shape}"
