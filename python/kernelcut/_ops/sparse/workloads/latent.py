"""Calls on a paged latent cache as workloads."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

import kernelcut
from kernelcut._bench.workload import Contender, NotBuilt, Trial
from kernelcut._ops.attention import reference
from kernelcut._ops.attention.workloads import accuracy
from kernelcut._ops.attention.workloads.problem import Problem, make_problem
from kernelcut._ops.attention.workloads.workload import AttentionWorkload
from kernelcut.codegen.families.attention import DTYPES

_CHECKED_ROWS = 8


def _peer(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}_peer")


@dataclass(frozen=True, kw_only=True)
class LatentWorkload(AttentionWorkload):
    peers: tuple[str, ...] = ("flashinfer", "flashmla")
    page: int = 64
    heads: int = 128
    kv_heads: int = 1
    head_dim: tuple[int, int] = (576, 512)

    @property
    def kv_bytes(self) -> int:
        return sum(self.keys) * self.head_dim[0] * DTYPES[self.kv].bits // 8

    def problem(self) -> Problem:
        keys_only = make_problem(replace(self, head_dim=(self.head_dim[0], 0)))
        return replace(keys_only, shape=self, v=keys_only.k[..., : self.head_dim[1]])

    def peer(self, problem: Problem, name: str) -> Iterable[Contender]:
        yield from _peer(name).dense(problem)


@dataclass(frozen=True, kw_only=True)
class SparseWorkload(LatentWorkload):
    """Every query has at least `top_k` keys before it."""

    top_k: int = 2048
    pack: Callable[[Tensor], Tensor] | None = None  # makes a cache that holds its descales

    @property
    def flops(self) -> int:
        return 2 * sum(self.queries) * self.top_k * self.heads * sum(self.head_dim)

    def not_built(self) -> NotBuilt | None:
        point = replace(self.points[0], op="sparse")
        answer = kernelcut.supports(**vars(point), device=self.device)
        return None if answer else NotBuilt(answer.reason, answer.select)

    def problem(self) -> Problem:
        if not self.pack:
            return super().problem()
        plain = replace(self, kv=self.q, pack=None).problem()
        cache = self.pack(plain.k)
        return replace(plain, k=cache, v=cache, kv_storage=cache.flatten())

    def slots(self, problem: Problem, indices: Tensor) -> Tensor:
        """The peers take these, which are looked up for them beforehand."""
        by_sequence = zip(problem.pages, torch.split(indices, list(self.queries)), strict=True)
        pages = torch.cat([pages[own // self.page] for pages, own in by_sequence])
        return pages * self.page + indices % self.page

    def indices(self) -> Tensor:
        """Positions drawn evenly from those that each query sees, in ascending order."""
        draw = partial(torch.randperm, generator=torch.Generator().manual_seed(0))
        lengths = zip(self.queries, self.keys, strict=True)
        rows = [draw(k - later)[: self.top_k] for q, k in lengths for later in range(q)[::-1]]
        return torch.stack(rows).sort().values.to(self.device, torch.int32)

    def prepare(self) -> Trial:
        problem, indices = self.problem(), self.indices()
        operands = problem.q, problem.k, problem.v, indices
        dense_only = "causal", "max_seqlen_q", "max_seqlen_k"
        keywords = {k: v for k, v in problem.keywords().items() if k not in dense_only}
        if self.pack:
            del keywords["k_descale"], keywords["v_descale"]
        rows = range(0, len(indices), max(1, len(indices) // _CHECKED_ROWS))
        expected = cache(partial(reference.sparse_attention, *operands, rows=rows, **keywords))

        def peer(name: str) -> Iterator[Contender]:
            yield from _peer(name).sparse(problem, self.slots(problem, indices))

        return Trial(
            Contender("kernelcut", partial(kernelcut.sparse_attention, *operands, **keywords)),
            peer,
            {},
            our_fault=lambda out: accuracy.our_fault(expected(), out),
            peer_fault=lambda out: accuracy.peer_fault(expected(), out),
        )
