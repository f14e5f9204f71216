"""Tile shapes of the CUDA kernels. Tuning edits these tables and nothing else.

Each field becomes a constant of the unit's config: ``block_keys`` is ``kBlockKeys``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar


@dataclass(frozen=True)
class Sm80PrefillTile:
    warps: int
    row_tiles: int  # of 16 rows, for each warp
    block_keys: int


@dataclass(frozen=True)
class Sm90PrefillTile:
    consumers: int  # warpgroups of 64 rows
    block_keys: int
    stages: int
    query_stages: int
    overlap: int
    query_in_registers: int = 0
    turns: int = 1


@dataclass(frozen=True)
class DecodeTile:
    warps: int
    block_keys: int
    stages: int
    hopper: int = 0  # starts early, and runs beside the prefill kernel of a mixed batch
    registers: int = 255  # 192 leave room for the combine kernel to start early


Tile = Sm80PrefillTile | Sm90PrefillTile | DecodeTile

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
    (64, 64): (_H(3, 128, 3, 2, 0), _H(2, 128, 3, 2, 1), _H(2, 128, 3, 2, 1)),
    (96, 96): (_H(2, 128, 2, 2, 1), _H(2, 128, 2, 1, 0), _H(2, 128, 2, 2, 0)),
    (128, 128): (_H(3, 64, 4, 2, 0), _H(2, 128, 2, 1, 0), _H(2, 128, 2, 2, 0)),
    (192, 128): (_H(2, 128, 2, 1, 0), _H(2, 80, 2, 1, 0), _H(2, 96, 2, 1, 0)),
    (192, 192): (_H(2, 96, 2, 1, 0), _H(2, 64, 2, 1, 0), _H(2, 80, 2, 1, 0)),
    (256, 256): (_H(2, 80, 2, 1, 0), _H(2, 48, 2, 1, 0), _H(2, 64, 2, 1, 0)),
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
    (64, 64): (_D(8, 32, 3, 1), _D(8, 32, 3, 1), _D(8, 32, 3, 1)),
    (96, 96): (_D(8, 16, 3, 1), _D(8, 32, 3, 1), _D(8, 32, 3, 1)),
    (128, 128): (_D(4, 32, 2, 1), _D(8, 32, 2, 1, 192), _D(8, 32, 2, 1, 192)),
    (192, 128): (_D(8, 16, 2, 1), _D(8, 16, 3, 1), _D(8, 16, 3, 1)),
    (192, 192): (_D(4, 16, 4, 1), _D(8, 16, 2, 1), _D(8, 16, 2, 1)),
    (256, 256): (_D(4, 16, 3, 1), _D(8, 16, 2, 1), _D(8, 16, 2, 1)),
}


def tile_for(
    implementation: str, op: str, q_bits: int, kv_bits: int, head_dim: tuple[int, int]
) -> Tile:
    """The tile of one CUDA kernel, where ``head_dim`` is already folded."""
    column = (kv_bits == 8) + (q_bits == 8)
    if op == "decode":
        return (_SM90_DECODE if implementation == "sm90" else _SM80_DECODE)[head_dim][column]
    return (_SM90_PREFILL if implementation == "sm90" else _SM80_PREFILL)[head_dim][column]
