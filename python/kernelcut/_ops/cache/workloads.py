"""Writes of new K and V to shuffled pages, against a copy of as many bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import kernelcut
from kernelcut._bench import ceilings
from kernelcut._bench.workload import Bound, Contender, Trial, Workload
from kernelcut._ops.cache import reference


@dataclass(frozen=True, kw_only=True)
class CacheWrite(Workload):
    dtype: torch.dtype
    tokens: int = 16384
    kv_heads: int = 8
    head_dim: int = 128
    page: int = 16
    bound: Bound = "memory"
    peers: tuple[str, ...] = ("torch",)

    @property
    def work(self) -> int:
        return 2 * self.tokens * self.kv_heads * self.head_dim * (2 + self.dtype.itemsize)

    def prepare(self) -> Trial:
        generator = torch.Generator(self.device).manual_seed(0)
        shape = (2, self.tokens, self.kv_heads, self.head_dim)
        new = torch.randn(shape, dtype=torch.bfloat16, generator=generator, device=self.device)
        pages = torch.randperm(self.tokens // self.page, generator=generator, device=self.device)
        slots = (pages[:, None] * self.page + torch.arange(self.page, device=self.device)).flatten()
        scale = torch.tensor(0.25, device=self.device)
        cache, peer_cache = (torch.empty_like(new, dtype=self.dtype) for _ in range(2))
        paged = cache.view(2, -1, self.page, self.kv_heads, self.head_dim)

        def write() -> Tensor:
            kernelcut.reshape_and_cache(
                new[0], new[1], paged[0], paged[1], slots, "auto", scale, scale
            )
            return cache

        def write_in_torch() -> Tensor:
            rows = new
            if self.dtype != new.dtype:
                largest = torch.finfo(self.dtype).max
                rows = (new / scale).clamp_(-largest, largest).to(self.dtype)
            peer_cache.view(torch.int64).index_copy_(1, slots, rows.view(torch.int64))
            return peer_cache

        def peer(name: str) -> Iterator[Contender]:
            yield Contender(name, write_in_torch)

        def fault(written: Tensor) -> str | None:
            wanted = reference.stored(new, self.dtype, scale).view(torch.uint8)
            wrong = int((written.view(torch.uint8)[:, slots] != wanted).sum())
            return f"{wrong} bytes of the cache are wrong" if wrong else None

        return Trial(
            Contender("kernelcut", write),
            peer,
            {"copy": partial(ceilings.copy, self.work, self.device)},
            our_fault=fault,
            peer_fault=fault,
        )


WORKLOADS = (
    CacheWrite(name="W1", title="cache 16384 tokens", dtype=torch.bfloat16),
    CacheWrite(name="W2", title="cache 16384 tokens as e4m3", dtype=torch.float8_e4m3fn),
)
