"""Decodes that begin with the same pages, with a plan and without, and planning itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernelcut
from kernelcut._bench.workload import Contender, Trial, like
from kernelcut._ops.attention.workloads.problem import Problem, make_problem
from kernelcut._ops.attention.workloads.workload import AttentionWorkload
from kernelcut._ops.plan.contents import shared_runs


@dataclass(frozen=True, kw_only=True)
class _SharedPages(AttentionWorkload):
    groups: int
    shared: int  # keys, at the start of each sequence of a group
    planned: bool = True

    @property
    def kv_bytes(self) -> int:
        """Of the distinct pages."""
        spared = (len(self.keys) - self.groups) * self.shared
        return super().kv_bytes * (sum(self.keys) - spared) // sum(self.keys)

    def problem(self) -> Problem:
        assert self.page
        problem, count = make_problem(self), self.shared // self.page
        size = len(self.keys) // self.groups
        pages = [
            torch.cat([problem.pages[index // size * size][:count], own[count:]])
            for index, own in enumerate(problem.pages)
        ]
        return replace(problem, pages=pages)

    def planning(self, problem: Problem) -> partial[Tensor]:
        given: dict[str, Any] = problem.keywords()
        return partial(
            kernelcut.get_scheduler_metadata,
            *(len(self.keys), max(self.queries), max(self.keys), self.heads, self.kv_heads),
            *(self.head_dim[0], given["seqused_k"], problem.k.dtype, self.head_dim[1]),
            cu_seqlens_q=given["cu_seqlens_q"],
            page_size=self.page,
            block_table=given["block_table"],
        )

    def ours(self, problem: Problem) -> Contender:
        ours = super().ours(problem)
        if not self.planned:
            return ours
        call: Callable[..., Tensor] = ours.call
        return replace(ours, call=partial(call, scheduler_metadata=self.planning(problem)()))


@dataclass(frozen=True, kw_only=True)
class _Planning(_SharedPages):
    """The call that a step makes once."""

    peers: tuple[str, ...] = ()

    @property
    def work(self) -> int:
        assert self.page
        return 4 * len(self.keys) * max(1, self.shared // self.page)  # of the table

    def prepare(self) -> Trial:
        one_dim = replace(self, heads=self.heads // self.kv_heads, kv_heads=1, head_dim=(8, 8))
        call = self.planning(one_dim.problem())

        def fault(plan: Tensor) -> str | None:
            found, wanted = len(shared_runs(plan) or ()), self.groups * bool(self.shared)
            return None if found == wanted else f"{found} runs, where {wanted} are shared"

        return Trial(Contender("kernelcut", call), lambda _: (), {}, fault, fault)


def _groups(name: str, groups: int, size: int, shared: int, own: int) -> _SharedPages:
    who = f"{groups} groups of {size}" if groups > 1 else str(size)
    return _SharedPages(
        name=name,
        title=f"{who} share {shared} keys, and own {own}",
        bound="memory",
        queries=(1,) * groups * size,
        keys=(shared + own,) * groups * size,
        page=16,
        groups=groups,
        shared=shared,
    )


def _planning(name: str, batch: _SharedPages) -> _Planning:
    return replace(_Planning(**vars(batch)), name=name, title=f"planning: {batch.title}", peers=())


_C2 = _groups("C2", 1, 64, 8192, 512)
_PLANNED = (
    _groups("C1", 16, 8, 4096, 1024),
    _C2,
    like(_groups("C3", 8, 16, 16384, 256), "C3", "28/4 heads", heads=28, kv_heads=4),
    _groups("C4", 1, 8, 32768, 256),
    like(_C2, "C5", "e4m3 KV", kv="e4m3"),
)
_NOTHING_SHARED = _groups("C6", 1, 64, 0, 4096)

WORKLOADS = (
    *_PLANNED,
    replace(_NOTHING_SHARED, title="D1 with a plan that finds nothing"),
    *(like(each, f"N{each.name[1:]}", "with no plan", planned=False) for each in _PLANNED[:4]),
    _planning("J1", _groups("", 1, 128, 0, 4096)),
    _planning("J2", _groups("", 1, 64, 32768, 64)),
)
