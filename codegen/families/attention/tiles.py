"""Tile shapes of the CUDA kernels. Tuning edits these tables and nothing else.

Each field becomes a constant of the unit's config: ``block_keys`` is ``kBlockKeys``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from .axes import WIDE_TILE


@dataclass(frozen=True)
class Sm80PrefillTile:
    warps: int
    row_tiles: int  # of 16 rows, for each warp
    block_keys: int


@dataclass(frozen=True)
class Sm90PrefillTile:
    consumers: int  # warpgroups of 64 rows
    block_keys: int
    stages: int  # tiles of K, and of V, in shared memory
    query_stages: int  # 2 loads the next item's queries ahead
    overlap: bool = False  # a warpgroup's softmax runs beside its own product with V
    # Products that V's dims are cut into. One must fit the registers that a thread starts with.
    value_parts: int = 1


@dataclass(frozen=True)
class DecodeTile:
    warps: int
    block_keys: int
    stages: int  # tiles that each warp has in flight
    registers: int = 255  # with 8 warps, 192 leave room for the combine kernel to start early


@dataclass(frozen=True)
class WideTile:
    row_groups: int  # of 16 rows
    slices: int  # warps that share the dims of a row group
    block_keys: int
    slots: int  # tiles of K or V in shared memory
    streams: bool = False  # tells L2 that keys are read once


Tile = Sm80PrefillTile | Sm90PrefillTile | DecodeTile | WideTile

# A row is: head dim -> (16-bit Q and KV, 16-bit Q over FP8 KV, FP8 Q and KV).
_T = TypeVar("_T")
_Table = dict[tuple[int, int], tuple[_T, _T, _T]]

_A, _H, _D = Sm80PrefillTile, Sm90PrefillTile, DecodeTile

_SM80_PREFILL: _Table[Sm80PrefillTile] = {
    (64, 64): (_A(4, 2, 64), _A(4, 2, 64), _A(4, 2, 64)),
    (96, 96): (_A(4, 2, 64), _A(4, 2, 64), _A(4, 2, 64)),
    (128, 128): (_A(4, 2, 64), _A(4, 2, 64), _A(4, 2, 64)),
    (192, 128): (_A(4, 2, 32), _A(4, 2, 32), _A(4, 2, 32)),
    (192, 192): (_A(4, 1, 64), _A(4, 1, 64), _A(4, 1, 64)),
    (256, 256): (_A(4, 1, 64), _A(4, 1, 64), _A(4, 1, 64)),
}

_SM90_PREFILL: _Table[Sm90PrefillTile] = {
    (64, 64): (_H(3, 128, 3, 2), _H(3, 96, 3, 2), _H(3, 96, 3, 2)),
    (96, 96): (_H(3, 64, 4, 2), _H(2, 128, 2, 1), _H(3, 64, 4, 2)),
    (128, 128): (_H(3, 64, 4, 2), _H(2, 128, 2, 1), _H(3, 64, 4, 2)),
    (192, 128): (_H(2, 128, 2, 1, True), _H(2, 80, 2, 1), _H(2, 96, 2, 1)),
    (192, 192): (_H(2, 96, 2, 1), _H(2, 64, 2, 1), _H(2, 80, 2, 1)),
    (256, 256): (_H(2, 64, 2, 1, True), _H(2, 48, 2, 1, False, 2), _H(2, 64, 2, 1, False, 2)),
}

_SM80_DECODE: _Table[DecodeTile] = {
    (64, 64): (_D(4, 32, 2), _D(4, 32, 2), _D(4, 32, 2)),
    (96, 96): (_D(4, 16, 2), _D(4, 32, 2), _D(4, 32, 2)),
    (128, 128): (_D(4, 16, 2), _D(4, 32, 2), _D(4, 32, 2)),
    (192, 128): (_D(2, 16, 3), _D(4, 16, 2), _D(4, 16, 2)),
    (192, 192): (_D(2, 16, 2), _D(4, 16, 2), _D(4, 16, 2)),
    (256, 256): (_D(2, 16, 2), _D(4, 16, 2), _D(4, 16, 2)),
}

_SM90_DECODE: _Table[DecodeTile] = {
    (64, 64): (_D(8, 32, 2, 192), _D(8, 32, 2, 192), _D(8, 32, 2, 192)),
    (96, 96): (_D(8, 16, 2, 192), _D(8, 32, 2, 192), _D(8, 32, 2, 192)),
    (128, 128): (_D(8, 16, 2, 192), _D(8, 32, 2, 192), _D(8, 32, 2, 192)),
    (192, 128): (_D(4, 16, 3), _D(4, 32, 2), _D(4, 32, 2)),
    (192, 192): (_D(4, 16, 3), _D(4, 32, 2), _D(4, 32, 2)),
    (256, 256): (_D(4, 16, 2), _D(4, 32, 2), _D(4, 32, 2)),
}


# By implementation and op: (16-bit KV, FP8 KV). Two decode blocks fit an A100's or H100's SM.
_WIDE = {
    ("sm80", "prefill"): (WideTile(2, 4, 16, 3), WideTile(2, 4, 16, 4)),
    ("sm90", "prefill"): (WideTile(4, 2, 32, 3), WideTile(4, 2, 32, 4)),
    ("sm80", "decode"): (WideTile(1, 4, 16, 3, True), WideTile(1, 4, 16, 5, True)),
    ("sm90", "decode"): (WideTile(1, 4, 16, 4, True), WideTile(1, 4, 32, 4, True)),
}


def tile_for(
    implementation: str, op: str, q_bits: int, kv_bits: int, head_dim: tuple[int, int]
) -> Tile:
    """The tile of one CUDA kernel, where ``head_dim`` is already folded."""
    if head_dim == WIDE_TILE:
        return _WIDE[implementation, op][kv_bits == 8]
    column = (kv_bits == 8) + (q_bits == 8)
    if op == "decode":
        return (_SM90_DECODE if implementation == "sm90" else _SM80_DECODE)[head_dim][column]
    return (_SM90_PREFILL if implementation == "sm90" else _SM80_PREFILL)[head_dim][column]
