"""A GPU kernel that only reads, with none of the serial tail that a full reduction has."""

import torch
import triton
import triton.language as tl

_BLOCK = 8192


@triton.jit  # type: ignore[untyped-decorator]
def _sum_blocks(words: tl.tensor, sums: tl.tensor, count: tl.tensor, block: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + index, mask=index < count, other=0.0)))


def read(words: torch.Tensor) -> torch.Tensor:
    sums = words.new_empty(triton.cdiv(len(words), _BLOCK))
    _sum_blocks[(len(sums),)](words, sums, len(words), block=_BLOCK, num_warps=8)
    return sums
