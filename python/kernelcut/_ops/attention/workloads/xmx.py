"""Workloads for the kernels on the matrix engine, beside the plain SYCL ones and torch's SDPA."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import kernelcut
from kernelcut._bench.workload import Contender, Trial
from kernelcut._ops.attention.workloads import accuracy
from kernelcut._ops.attention.workloads.problem import Problem
from kernelcut._ops.attention.workloads.workload import AttentionWorkload
from kernelcut._runtime.routing import use_implementation
from kernelcut.codegen.families.attention import Point
from kernelcut.codegen.families.attention.axes import format_head_dim

# A batch and its sequences' length, by op. The emulation gets only enough to show that it runs.
_ON_A_GPU = {"prefill": (4, 4096), "decode": (32, 4096)}
_EMULATED = {"prefill": (1, 32), "decode": (2, 128)}


@dataclass(frozen=True, kw_only=True)
class XmxWorkload(AttentionWorkload):
    """The host makes its tensors, times its calls and checks them, as Arc has no float64."""

    device: str = "cpu"
    peers: tuple[str, ...] = ("plain", "sdpa")
    runs_on: str

    def not_built(self) -> None:
        """Each is made from a built kernel."""

    def prepare(self) -> Trial:
        problem = self.problem()
        expected = cache(partial(accuracy.expected_sample, problem))
        call = {"q": problem.q, "k": problem.k, "v": problem.v, **problem.keywords()}
        call = {name: x.to(self.runs_on) if torch.is_tensor(x) else x for name, x in call.items()}
        attend = self._awaited(partial(kernelcut.flash_attn_varlen_func, **call))
        plain = Contender("plain SYCL", attend, partial(use_implementation, "sycl"))
        return Trial(
            Contender("kernelcut", attend, partial(use_implementation, "xmx")),
            lambda peer: [plain] if peer == "plain" else self._sdpa(problem),
            {},
            our_fault=lambda out: accuracy.our_fault(expected(), out.cpu()),
            peer_fault=lambda out: accuracy.peer_fault(expected(), out.cpu()),
        )

    def _sdpa(self, problem: Problem) -> Iterator[Contender]:
        """It has no paging and no FP8, so it gets a copy of K and V in the query's dtype."""
        q = problem.batched(problem.q).transpose(1, 2).to(self.runs_on)
        sequences = map(problem.sequence_kv, range(len(self.keys)))
        k, v = (
            torch.stack([each.to(q.dtype) for each in rows]).transpose(1, 2).contiguous()
            for rows in zip(*sequences, strict=True)
        )
        operands = q, k.to(self.runs_on), v.to(self.runs_on)
        call = partial(
            scaled_dot_product_attention, *operands, is_causal=q.shape[2] > 1, enable_gqa=True
        )
        yield Contender(
            "sdpa", self._awaited(call), to_our_layout=lambda out: out.transpose(1, 2).flatten(0, 1)
        )

    def _awaited(self, call: Callable[..., object]) -> Callable[[], Tensor]:
        def run() -> Tensor:
            out = call()
            assert isinstance(out, Tensor)
            if out.is_xpu:
                torch.xpu.synchronize()
            return out

        return run


def workload_for(point: Point, name: str, device: str) -> XmxWorkload:
    batch, length = (_EMULATED if device == "cpu" else _ON_A_GPU)[point.op]
    decodes = point.op == "decode"
    shape = f"{point.q} over {point.kv}, head dim {format_head_dim(point.head_dim)}"
    workload = XmxWorkload(
        name=name,
        title=f"{point.op} {batch} x {length}, {shape}",
        bound="compute",
        queries=(length,) * batch,
        keys=(length,) * batch,
        head_dim=point.head_dim,
        q=point.q,
        kv=point.kv,
        runs_on=device,
    )
    return replace(workload, bound="memory", queries=(1,) * batch, page=16) if decodes else workload
