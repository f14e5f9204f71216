"""Heads of 512, as in the global layers of Gemma 4."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch.nn.attention import SDPBackend

from kernelcut._bench.workload import Contender, like
from kernelcut._ops.attention.workloads.contenders import sdpa_contender
from kernelcut._ops.attention.workloads.problem import Problem
from kernelcut._ops.attention.workloads.workload import AttentionWorkload


@dataclass(frozen=True, kw_only=True)
class WideWorkload(AttentionWorkload):
    heads: int = 16
    kv_heads: int = 2
    head_dim: tuple[int, int] = (512, 512)
    peers: tuple[str, ...] = ()

    def peer(self, problem: Problem, name: str) -> Iterable[Contender]:
        """torch's one fused kernel for such heads. It has no GQA, so it gets repeated K and V."""
        k, v = (
            problem.batched(x).transpose(1, 2).repeat_interleave(self.heads // self.kv_heads, 1)
            for x in (problem.k, problem.v)
        )
        yield sdpa_contender(name, SDPBackend.EFFICIENT_ATTENTION, problem, k, v)


def _decode(name: str, batch: int, length: int) -> WideWorkload:
    title = f"head dim 512, decode {batch} x {length}"
    queries, keys = (1,) * batch, (length,) * batch
    return WideWorkload(name=name, title=title, bound="memory", queries=queries, keys=keys, page=16)


_L1 = _decode("L1", 64, 4096)
_L4 = WideWorkload(
    name="L4",
    title="head dim 512, prefill 4 x 4096",
    bound="compute",
    queries=(4096,) * 4,
    keys=(4096,) * 4,
    peers=("efficient",),
)

WORKLOADS = (
    _L1,
    _decode("L2", 1, 32768),
    like(_L1, "L3", "e4m3 KV", kv="e4m3"),
    _L4,
    like(_L4, "L5", "e4m3 KV", kv="e4m3", peers=()),
)
