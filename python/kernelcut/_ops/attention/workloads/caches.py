"""F1 over the other quantised caches (Q). These rows are read against F1."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import kernelcut
from kernelcut._ops.attention.workloads import dense
from kernelcut._ops.attention.workloads.problem import Problem, make_problem
from kernelcut._ops.attention.workloads.workload import AttentionWorkload
from kernelcut._ops.cache import nvfp4
from kernelcut._runtime.dtypes import TORCH_DTYPES


@dataclass(frozen=True)
class _ScaledProblem(Problem):
    scales: dict[str, Tensor] = field(default_factory=dict)

    def descales(self) -> dict[str, Tensor]:
        return self.scales


@dataclass(frozen=True, kw_only=True)
class _Quantised(AttentionWorkload):
    """A bf16 cache as reshape_and_cache quantises it: with scales by token, or to NVFP4."""

    @property
    def kv_bytes(self) -> int:
        row_bytes = (
            nvfp4.row_bytes(dim) if self.kv == "nvfp4" else dim + 4 for dim in self.head_dim
        )
        return sum(self.keys) * self.kv_heads * sum(row_bytes)

    def problem(self) -> Problem:
        source = make_problem(replace(self, kv="bf16"))
        *rows, dim = source.k.shape
        is_nvfp4 = self.kv == "nvfp4"
        shape = (2, *rows, nvfp4.row_bytes(dim) if is_nvfp4 else dim)
        caches = source.k.new_empty(shape, dtype=TORCH_DTYPES[self.kv])
        k_scale, v_scale = torch.ones((2, 1) if is_nvfp4 else (2, *rows), device=self.device)
        k, v = source.k.flatten(0, 1), source.v.flatten(0, 1)
        slots, kind = torch.arange(len(k), device=self.device), "nvfp4" if is_nvfp4 else "auto"
        kernelcut.reshape_and_cache(k, v, caches[0], caches[1], slots, kind, k_scale, v_scale)
        stored = replace(source, shape=self, k=caches[0], v=caches[1], kv_storage=caches.flatten())
        return _ScaledProblem(**vars(stored), scales={"k_descale": k_scale, "v_descale": v_scale})


def _over(name: str, kv: str, cache: str) -> _Quantised:
    (row,) = (each for each in dense.WORKLOADS if each.name == "D1")
    changes: dict[str, Any] = {
        "name": name,
        "title": f"{row.title}, {cache}",
        "kv": kv,
        "peers": (),
    }
    return _Quantised(**vars(row) | changes)


WORKLOADS = (
    _over("Q1", "e4m3", "e4m3 KV with scales by token"),
    _over("Q2", "int8", "int8 KV with scales by token"),
    _over("Q3", "nvfp4", "NVFP4 KV"),
)
