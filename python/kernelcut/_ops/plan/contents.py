"""Reads a plan on the host, as csrc/common/plan_params.h lays it out."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from kernelcut.codegen.families.plan.arguments import HEADER_WORDS

_RECORD_WORDS = 8  # of a sequence, and of a run


@dataclass(frozen=True)
class SharedRun:
    sequences: frozenset[int]
    keys: range


def members(plan: Tensor) -> list[tuple[int, int]]:
    """Each query that is in a run: its row of q, and its sequence."""
    _, batch, _, _, count = plan[:5].tolist()
    pairs = plan[HEADER_WORDS + 2 * _RECORD_WORDS * batch :][: 2 * count].view(-1, 2)
    return [(token, sequence) for token, sequence in pairs.tolist()]


def shared_runs(plan: Tensor) -> list[SharedRun] | None:
    """None if the tensor holds no plan, as on a backend that takes none."""
    words = plan.tolist()
    if not words or not words[0]:
        return None
    _, batch, _, count, *_ = words[:HEADER_WORDS]
    runs_at, sequence_of_member = (
        HEADER_WORDS + _RECORD_WORDS * batch,
        [s for _, s in members(plan)],
    )
    runs = []
    for at in range(runs_at, runs_at + _RECORD_WORDS * count, _RECORD_WORDS):
        _, begin, end, _, first, size = words[at : at + 6]
        sequences = frozenset(sequence_of_member[first : first + size])
        runs.append(SharedRun(sequences, range(begin, end)))
    return runs
