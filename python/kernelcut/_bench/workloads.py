"""The shapes that are timed. All are causal."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from kernelcut.codegen import attention

# What a workload's time is set against: its arithmetic, its KV bytes, or nothing on the device.
Bound = Literal["compute", "memory", "host"]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    bound: Bound
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    page: int | None = None
    heads: int = 32
    kv_heads: int = 8
    head_dim: tuple[int, int] = (128, 128)
    q: str = "bf16"
    kv: str = "bf16"
    device: str = "cuda"

    @property
    def flops(self) -> int:
        pairs = sum(q * k - q * (q - 1) // 2 for q, k in zip(self.queries, self.keys, strict=True))
        return 2 * pairs * self.heads * sum(self.head_dim)

    @property
    def kv_bytes(self) -> int:
        elements = sum(self.keys) * self.kv_heads * sum(self.head_dim)
        return elements * attention.DTYPES[self.kv].bits // 8

    @property
    def points(self) -> list[attention.Point]:
        """What a build must serve for each sequence to get its own kind of kernel."""
        ops = {"decode" if count == 1 else "prefill" for count in self.queries}
        return [
            attention.make_point(
                op=op, q=self.q, kv=self.kv, head_dim=self.head_dim, page=self.page
            )
            for op in attention.OPS
            if op in ops
        ]


def _prefill(name: str, batch: int, length: int) -> Workload:
    lengths = (length,) * batch
    return Workload(name, f"prefill {batch} x {length}", "compute", lengths, lengths)


def _decode(name: str, batch: int, length: int) -> Workload:
    return Workload(
        name, f"decode {batch} x {length}", "memory", (1,) * batch, (length,) * batch, 16
    )


def _mixed(name: str, chunk: int, decodes: int, length: int) -> Workload:
    title = f"a {chunk}-query chunk and {decodes} decodes over {length}"
    return Workload(
        name, title, "compute", (chunk,) + (1,) * decodes, (length,) * (decodes + 1), 16
    )


def _like(base: Workload, name: str, difference: str) -> Workload:
    return replace(base, name=name, title=f"{base.title}, {difference}")


def _host_cost(small: Workload) -> Workload:
    return replace(small, title=f"host cost: {small.title}", bound="host")


_P1, _P2 = _prefill("P1", 4, 4096), _prefill("P2", 1, 16384)
_D1, _D2 = _decode("D1", 64, 4096), _decode("D2", 1, 32768)
_RAGGED = tuple(random.Random(0).choices(range(128, 8193), k=256))
_D4 = Workload("D4", "decode 256 x 128..8192", "memory", (1,) * 256, _RAGGED, 16)

WORKLOADS = {
    workload.name: workload
    for workload in (
        _P1,
        _P2,
        _prefill("P3", 32, 512),
        replace(_like(_P1, "P4", "head dim 64"), head_dim=(64, 64)),
        replace(_like(_P1, "P5", "head dim 256, 16/8 heads"), head_dim=(256, 256), heads=16),
        replace(
            _like(_P1, "P6", "head dim 192/128, 32/32 heads"), head_dim=(192, 128), kv_heads=32
        ),
        replace(_like(_P2, "P7", "e4m3 Q, K and V"), q="e4m3", kv="e4m3"),
        Workload("P8", "paged chunks 8 x 512 over 8192", "compute", (512,) * 8, (8192,) * 8, 16),
        _mixed("X1", 2048, 63, 4096),
        _D1,
        _D2,
        _decode("D3", 8, 1024),
        _D4,
        replace(_like(_D1, "F1", "e4m3 KV"), kv="e4m3"),
        replace(_like(_D2, "F2", "e4m3 KV"), kv="e4m3"),
        replace(_like(_D4, "F4", "e4m3 KV"), kv="e4m3"),
        _host_cost(_decode("H1", 8, 256)),
        _host_cost(_prefill("H2", 1, 128)),
        _host_cost(_mixed("H3", 128, 7, 256)),
        replace(_prefill("C1", 1, 1024), device="cpu"),
        replace(_decode("C2", 8, 2048), device="cpu"),
    )
}
