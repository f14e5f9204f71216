"""Heads of 512, as in the full layers of Gemma 4."""

from dataclasses import dataclass

from kernelcut._bench.workload import Bound, like
from kernelcut._ops.attention.workloads.workload import AttentionWorkload


@dataclass(frozen=True, kw_only=True)
class WideWorkload(AttentionWorkload):
    heads: int = 16
    kv_heads: int = 2
    head_dim: tuple[int, int] = (512, 512)
    page: int | None = 64
    peers: tuple[str, ...] = ("fa4",)


def _row(name: str, title: str, bound: Bound, batch: int, queries: int, keys: int) -> WideWorkload:
    return WideWorkload(
        name=name,
        title=f"head dim 512, {title}",
        bound=bound,
        queries=(queries,) * batch,
        keys=(keys,) * batch,
    )


def _with_more_heads(row: WideWorkload) -> WideWorkload:
    return like(row, row.name, "32/4 heads", heads=32, kv_heads=4)


_L1 = _row("L1", "decode 64 x 4096", "memory", 64, 1, 4096)
_L4 = _row("L4", "prefill 4 x 4096", "compute", 4, 4096, 4096)
_LONG_CACHES = [
    _with_more_heads(_row("L6", "2048 queries over 32768", "compute", 1, 2048, 32768)),
    _with_more_heads(_row("L7", "64 queries over 65536", "compute", 1, 64, 65536)),
    _with_more_heads(_row("L8", "16 x 4 drafts over 8192", "memory", 16, 4, 8192)),
    _with_more_heads(_row("L9", "decode 32 x 8192", "memory", 32, 1, 8192)),
]

WORKLOADS = (
    _L1,
    _row("L2", "decode 1 x 32768", "memory", 1, 1, 32768),
    like(_L1, "L3", "e4m3 KV", kv="e4m3"),
    _L4,
    like(_L4, "L5", "e4m3 KV", kv="e4m3"),
    *_LONG_CACHES,
    *(like(row, f"L{10 + at}", "e4m3 KV", kv="e4m3") for at, row in enumerate(_LONG_CACHES)),
)
