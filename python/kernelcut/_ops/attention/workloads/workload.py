"""A call of ``flash_attn_varlen_func`` as a workload."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial

import kernelcut
from kernelcut._bench import ceilings
from kernelcut._bench.workload import Contender, NotBuilt, Trial, Workload
from kernelcut._ops.attention.workloads import accuracy, contenders
from kernelcut._ops.attention.workloads.problem import Problem, make_problem
from kernelcut._ops.attention.workloads.shape import Shape
from kernelcut.codegen.families.attention import FAMILY


@dataclass(frozen=True, kw_only=True)
class AttentionWorkload(Shape, Workload):
    peers: tuple[str, ...] = ("sdpa", "fa2", "cudnn", "fa3", "flashinfer", "vllm", "xqa")

    @property
    def work(self) -> int:
        return self.flops if self.bound == "compute" else self.kv_bytes

    def not_built(self) -> NotBuilt | None:
        answers = {p: kernelcut.supports(**vars(p), device=self.device) for p in self.points}
        missing = [point for point, answer in answers.items() if not answer]
        if not missing:
            return None
        first = answers[missing[0]]
        return NotBuilt(first.reason, first.select and FAMILY.selector(missing))

    def problem(self) -> Problem:
        return make_problem(self)

    def ours(self, problem: Problem) -> Contender:
        return contenders.ours(problem)

    def peer(self, problem: Problem, name: str) -> Iterable[Contender]:
        return contenders.PEERS[name](problem)

    def prepare(self) -> Trial:
        problem = self.problem()
        expected = cache(partial(accuracy.expected_sample, problem))
        read = partial(ceilings.read, problem.kv_storage, self.kv_bytes)
        return Trial(
            self.ours(problem),
            partial(self.peer, problem),
            {"read": read} if self.bound == "memory" else {},
            our_fault=lambda out: accuracy.our_fault(expected(), out),
            peer_fault=lambda out: accuracy.peer_fault(expected(), out),
        )
