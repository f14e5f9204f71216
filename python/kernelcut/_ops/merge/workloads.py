"""Merges of attention states, against a copy of as many bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import kernelcut
from kernelcut._bench import ceilings
from kernelcut._bench.workload import Bound, Contender, Trial, Workload
from kernelcut._ops.merge import reference

_CHECKED_TOKENS = slice(None, None, 61)


def _merge_pair(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    kernelcut.merge_attn_states(out, outs[0], lses[0], outs[1], lses[1], lse)
    return out


def _merge_in_torch(outs: Tensor, lses: Tensor) -> Tensor:
    return (outs * lses.softmax(0).mT[..., None]).sum(0).to(outs.dtype)


@dataclass(frozen=True, kw_only=True)
class Merge(Workload):
    states: int
    tokens: int
    heads: int = 32
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    bound: Bound = "memory"
    peers: tuple[str, ...] = ("torch",)

    @property
    def work(self) -> int:
        return (
            (self.states + 1) * self.tokens * self.heads * (self.head_dim * self.dtype.itemsize + 4)
        )

    def prepare(self) -> Trial:
        generator = torch.Generator(self.device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=self.device)
        outs = normal((self.states, self.tokens, self.heads, self.head_dim), dtype=self.dtype)
        lses = normal((self.states, self.heads, self.tokens))

        def merge_stack() -> Tensor:
            return kernelcut.merge_states(outs.movedim(0, 1), lses.movedim(2, 0), lse_base="e")[0]

        def peer(name: str) -> Iterator[Contender]:
            yield Contender(name, partial(_merge_in_torch, outs, lses))

        def fault(out: Tensor) -> str | None:
            sample = outs[:, _CHECKED_TOKENS], lses.mT[:, _CHECKED_TOKENS]
            wrong = reference.merge(*sample, "e").fault(out[_CHECKED_TOKENS], None)
            return wrong or (None if out.isfinite().all() else "out holds NaN or inf")

        pair = partial(_merge_pair, outs, lses, outs[0].clone(), lses[0].clone())
        return Trial(
            Contender("kernelcut", pair if self.states == 2 else merge_stack),
            peer,
            {"copy": partial(ceilings.copy, self.work, self.device)},
            our_fault=fault,
            peer_fault=fault,
        )


WORKLOADS = (
    Merge(name="G1", title="merge 2 states of 16384 x 32 x 128", states=2, tokens=16384),
    Merge(name="G2", title="merge 8 states of 4096 x 32 x 128", states=8, tokens=4096),
    Merge(
        name="G3",
        title="merge 2 states of 16384 x 32 x 128, fp32",
        states=2,
        tokens=16384,
        dtype=torch.float32,
    ),
)
