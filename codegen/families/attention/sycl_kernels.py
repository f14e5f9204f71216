"""The records of the SYCL kernels. Each field of a tile becomes a constant of the unit's config."""

from __future__ import annotations

from dataclasses import dataclass

from ...cost import Cost
from ..implementations import SYCL
from ..records import Record
from .arguments import MASKS
from .axes import Point
from .rules import is_wide

_DENSE = frozenset(
    {
        *("seqused_k", "causal", "window_size", "softcap", "alibi_slopes", "s_aux"),
        *("num_splits", "return_softmax_lse"),
        *(mask.name for mask in MASKS),
    }
)
_LATENT = frozenset({"q_v", "separate_v", "scaled_rows", "exponent_rows", "kv_heads", "vast"})


@dataclass(frozen=True)
class _Tile:
    sub_groups: int  # of 16 work-items
    block_keys: int  # a multiple of 16
    sub_group_rows: int = 2


def _tile(point: Point) -> _Tile:
    """Wider heads get smaller tiles, to stay within 64 KB of local memory."""
    if is_wide(point):
        return _Tile(sub_groups=16, block_keys=16, sub_group_rows=1)
    block_keys = 32 if max(point.head_dim) <= 128 else 16
    if point.op == "decode":
        return _Tile(sub_groups=4, block_keys=block_keys)
    return _Tile(sub_groups=16 if max(point.head_dim) <= 192 else 8, block_keys=block_keys)


SYCL_RECORDS: tuple[Record[Point], ...] = (
    Record(
        SYCL,
        "sycl/attention/kernel.h",
        "xpu::attend",
        Cost(3.3, 230, 0.065),
        accepts=_DENSE | _LATENT,
        tile=_tile,
        constants=lambda point: {"sparse": point.op == "sparse"},
    ),
)
