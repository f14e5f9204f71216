"""Checks timed outputs against the float64 reference, on a sample of their rows."""

import random

from torch import Tensor

from kernelcut._ops.attention import reference as _reference
from kernelcut._ops.attention.workloads.problem import Problem

_RANDOM_SEQUENCES = 4
_RANDOM_ROWS = 14
# Peers may round more coarsely than kernelcut does. This only catches a call that is wrong.
_PEER_ERROR_LIMIT = 0.1


def expected_sample(problem: Problem) -> _reference.Expected:
    """The extreme sequences and some others, each at its two ends and some rows between."""
    choose, keys = random.Random(0).choices, problem.shape.keys
    extremes = 0, len(keys) - 1, keys.index(min(keys)), keys.index(max(keys))
    sequences = {*extremes, *choose(range(len(keys)), k=_RANDOM_SEQUENCES)}
    spans = [range(*problem.q_starts[index : index + 2]) for index in sorted(sequences)]
    rows = [row for span in spans for row in (span[0], span[-1], *choose(span, k=_RANDOM_ROWS))]
    return _reference.attention(
        problem.q, problem.k, problem.v, sequences=sequences, rows=rows, **problem.keywords()
    )


def our_fault(expected: _reference.Expected, out: Tensor) -> str | None:
    if mismatches := _reference.compare(expected, out):
        return str(mismatches[0])
    return None if out.isfinite().all() else "out holds NaN or inf outside the sampled rows"


def peer_fault(expected: _reference.Expected, out: Tensor) -> str | None:
    difference = out[expected.rows].double() - expected.out
    error = float((difference.square().sum() / expected.out.square().sum()).sqrt())
    return None if error <= _PEER_ERROR_LIMIT else f"wrong output, with relative error {error:.2g}"
