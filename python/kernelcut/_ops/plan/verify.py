"""The calls that prove a planning kernel. Attention's own trials prove that plans are followed."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from kernelcut._ops.plan.api import get_scheduler_metadata, plan_words
from kernelcut._ops.plan.contents import SharedRun, members, shared_runs
from kernelcut._verify.forms import Api
from kernelcut._verify.manners import in_every_manner
from kernelcut._verify.witness import Check, watched

_RUN_STEP = 64
_VAST_HEADS = 1 << 20  # a key is then so large that any sharing pays
_HINTS = (
    *("cu_seqlens_k_new", "cache_leftpad", "max_seqlen_k_new", "causal", "has_softcap"),
    *("num_splits", "hints", "named_hints", "qkv_dtype", "headdim_v"),
)


@dataclass(frozen=True)
class Batch:
    """Prefixes nest: each level divides a group in ``branches`` that share ``keys`` more."""

    levels: tuple[tuple[int, int], ...]  # branches and keys
    samples: int  # sequences under each last branch
    page: int = 16
    loners: int = 3  # sequences that share nothing, or have too many queries to
    queries: int | None = None  # of every sequence, in place of cu_seqlens_q
    window: int | None = None
    keeps_buffer: bool = False


def apis(kernel: object) -> list[Api]:
    required = ("block_table", "page_size")
    return [Api(get_scheduler_metadata, exempt=_HINTS, required=required, written=("out",))]


def checks(kernel: object, selected: object, device: str) -> Iterator[Check]:
    def check(batch: Batch) -> Check:
        return Check(str(batch), partial(faults, batch, device))

    nested = Batch(((1, 1024), (4, 2048)), samples=3)
    for batch in (
        Batch((), samples=1, loners=40),
        Batch(((1, 700),), samples=2, page=1, loners=0),
        Batch(((5, 1000),), samples=7, page=24, queries=2),
        Batch(((2, 4096), (3, 4096), (2, 4096)), samples=2, page=256, keeps_buffer=True),
        Batch(((1, 4096),), samples=9, window=5000),
        Batch(((130, 512),), samples=9, page=128),  # more sequences than a GPU's block has threads
        nested,
    ):
        yield check(batch)
    yield from in_every_manner(check(replace(nested, keeps_buffer=True)), device)


def faults(batch: Batch, device: str) -> list[str]:
    rows, expected = _draw_tables(batch)
    draw = random.Random(1)
    queries = [batch.queries or draw.randint(1, 8) for _ in rows]
    keys = [len(row) * batch.page - draw.randrange(batch.page) for row in rows]
    if batch.queries is None and batch.loners and expected:  # a prompt over a prefix is no member
        rows.append(rows[min(expected[0].sequences)])
        queries.append(9)
        keys.append(len(rows[-1]) * batch.page)

    def integers(values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    width, starts = max(map(len, rows)) + 2, [0, *accumulate(queries)]
    plan = watched(
        get_scheduler_metadata,
        *(len(rows), max(queries), max(keys), _VAST_HEADS, _VAST_HEADS, 128, integers(keys)),
        cu_seqlens_q=None if batch.queries else integers(starts),
        page_size=batch.page,
        window_size=batch.window and (batch.window, 0),
        block_table=integers([row + [0] * (width - len(row)) for row in rows]),
        out=integers([-1] * (plan_words(len(rows)) + 5)) if batch.keeps_buffer else None,
    )
    found = shared_runs(plan) or []
    sharers = {index for run in found for index in run.sequences}
    wanted = {(token, i) for i in sharers for token in range(starts[i], starts[i + 1])}
    return [
        *(f"it misplaces the row and sequence {each}" for each in wanted ^ set(members(plan))),
        *(f"it lacks {run}" for run in expected if run not in found),
        *(f"it has {run}" for run in found if run not in expected),
    ]


def _draw_tables(batch: Batch) -> tuple[list[list[int]], list[SharedRun]]:
    """Rows in a random order, whose pages differ first just where a shared run is to end."""
    draw = random.Random(0)
    fresh = iter(draw.sample(range(1, 1 << 30), 1 << 16))

    def pages(keys: int) -> list[int]:
        return [next(fresh) for _ in range(keys // batch.page)]

    prefixes: list[list[list[int]]] = [[[]]]
    for branches, keys in batch.levels:
        prefixes.append([above + pages(keys) for above in prefixes[-1] for _ in range(branches)])
    starts = prefixes[-1] * batch.samples + [[]] * batch.loners
    rows = [start + pages(2 * batch.page + draw.randint(8, 200)) for start in starts]
    draw.shuffle(rows)

    runs, begin = [], 0
    for level in prefixes[1:]:
        end = len(level[0]) * batch.page // _RUN_STEP * _RUN_STEP
        for prefix in level:
            members = (i for i, row in enumerate(rows) if row[: len(prefix)] == prefix)
            runs.append(SharedRun(frozenset(members), range(begin, end)))
        begin = end
    return rows, runs
