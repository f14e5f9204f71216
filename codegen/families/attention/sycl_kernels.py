"""The records of the SYCL kernels. Each field of a tile becomes a constant of the unit's config."""

from __future__ import annotations

from dataclasses import dataclass

from ..dtypes import FP8, HALVES
from ..implementations import SYCL, XMX
from ..records import Record
from ..rows import ROW_FEATURES
from .arguments import MASKS
from .axes import Point
from .rules import Q_V_LIMITS, is_wide

_DENSE = frozenset(
    {
        *("seqused_k", "causal", "window_size", "softcap", "alibi_slopes", "s_aux"),
        *("num_splits", "return_softmax_lse"),
        *(mask.name for mask in MASKS),
    }
)
_LATENT = ROW_FEATURES | {"q_v", "separate_v", "kv_heads", "few_rows", "vast"}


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


@dataclass(frozen=True)
class _XmxTile:
    block_rows: int  # a multiple of 16
    value_parts: int  # the sub-groups that share a row, each with its own dims of V
    block_keys: int = 32


_XMX_DIMS_PER_LANE = 64  # twice as many spill


def _xmx_tile(point: Point) -> _XmxTile:
    """Decode has few rows, so it takes more parts in order to have work-items for the loads."""
    qk, v = point.head_dim
    if point.op == "decode":
        return _XmxTile(block_rows=16, value_parts=4)
    rows = 128 if qk <= 128 else 64 if v <= 192 else 48
    return _XmxTile(rows, value_parts=-(-v // _XMX_DIMS_PER_LANE))


def _suits_xmx(point: Point) -> bool:
    return point.q in HALVES and point.kv in (*HALVES, *FP8) and not is_wide(point)


SYCL_RECORDS: tuple[Record[Point], ...] = (
    Record(
        SYCL,
        "sycl/attention/kernel.h",
        "xpu::attend",
        accepts=_DENSE | _LATENT,
        beyond=Q_V_LIMITS,
        tile=_tile,
        constants=lambda point: {"sparse": point.op == "sparse"},
    ),
    Record(
        XMX,
        "sycl/xmx/kernel.h",
        "xmx::attend",
        accepts=_DENSE,
        serves=_suits_xmx,
        tile=_xmx_tile,
    ),
)
