"""A record for each indexer kernel. One holds the logits, the paged logits and the top-k."""

from __future__ import annotations

from dataclasses import dataclass

from ..attention import Point
from ..implementations import CPU, SM80, SM90, SYCL
from ..records import Record, Wgmma


@dataclass(frozen=True)
class _Tile:
    """Each fills a processor with one block."""

    warps: int  # of a logits block; each takes 16 keys a step
    columns: int  # rows x heads that a block holds while contiguous keys pass
    paged_stages: int  # steps of paged keys in flight
    top_k_blocks: int  # the most that share a row, as a cluster


RECORDS: tuple[Record[Point], ...] = (
    Record(CPU, "cpu/indexer/steps.h", "cpu::indexer::run_steps"),
    Record(
        SM80,
        "cuda/indexer/sm80.cuh",
        "sm80::run_indexer",
        tile=lambda _: _Tile(warps=12, columns=256, paged_stages=1, top_k_blocks=1),
    ),
    Record(
        SM90,
        "cuda/indexer/sm90.cuh",
        "sm90::run_indexer",
        tile=lambda _: _Tile(warps=16, columns=1024, paged_stages=4, top_k_blocks=8),
        products=lambda _: [Wgmma("e4m3", 64, from_registers=True)],
    ),
    Record(SYCL, "sycl/indexer/steps.h", "xpu::indexer::run_steps"),
)
