"""The axes that users select on, with their spellings and defaults."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ... import Axis, Context, UserError, unknown
from ..dims import HEAD_DIM_STEP, LATENT_DIMS, ROPE_DIMS
from ..dtypes import DTYPES, FP8, HALVES, dtype_axis, dtype_name
from ..fp8 import adds_fp8

OPS = ("prefill", "decode")
# The largest, which serves every head dim above 256.
WIDE_TILE = (LATENT_DIMS + ROPE_DIMS, LATENT_DIMS)

HeadDim = tuple[int, int]


@dataclass(frozen=True)
class Point:
    op: str
    q: str
    kv: str
    o: str
    head_dim: HeadDim  # of Q and K, and of V
    page: int | None  # None for contiguous KV

    @property
    def dtypes(self) -> tuple[str, str, str]:
        return self.q, self.kv, self.o


def make_point(
    *,
    op: str,
    q: object,
    kv: object = None,
    o: object = None,
    head_dim: int | str | Sequence[int],
    page: int | str | None = None,
) -> Point:
    """A point from values in any spelling. Whether it is valid is for the rules to say."""
    query = dtype_name(q)
    dims = "/".join(map(str, head_dim)) if isinstance(head_dim, tuple | list) else str(head_dim)
    return Point(
        _parse_op(str(op).lower()),
        query,
        query if kv is None else dtype_name(kv),
        DTYPES[query].output if o is None else dtype_name(o),
        _parse_head_dim(dims),
        _parse_page(str(page).lower()),
    )


def format_head_dim(head_dim: HeadDim, separator: str = "/") -> str:
    qk, v = head_dim
    return str(qk) if qk == v else f"{qk}{separator}{v}"


def _parse_op(word: str) -> str:
    if word not in OPS:
        raise unknown("op", word, OPS)
    return word


_POSITIVE = "0*([1-9][0-9]{0,8})"


def _parse_head_dim(word: str) -> HeadDim:
    match = re.fullmatch(f"{_POSITIVE}(?:/{_POSITIVE})?", word)
    if not match:
        raise UserError(f"head_dim must be a size such as 128, or qk/v as in 192/128, got {word!r}")
    return int(match[1]), int(match[2] or match[1])


def _parse_selectable_head_dim(word: str) -> HeadDim:
    """A slip here would only be pruned, so a selector refuses it outright."""
    head_dim = _parse_head_dim(word)
    if any(d % HEAD_DIM_STEP or d > top for d, top in zip(head_dim, WIDE_TILE, strict=True)):
        raise UserError(
            f"head_dim must be a multiple of {HEAD_DIM_STEP} up to {WIDE_TILE[1]} "
            f"({format_head_dim(WIDE_TILE)} as qk/v), got {word}"
        )
    return head_dim


def _parse_page(word: str) -> int | None:
    if word == "none":
        return None
    if not re.fullmatch(_POSITIVE, word):
        raise UserError(f"page must be none or a positive size, got {word!r}")
    return int(word)


def _default_q(context: Context) -> Sequence[str]:
    return HALVES + FP8 if adds_fp8(context.settings) else HALVES


def _default_kv(context: Context) -> Sequence[str]:
    q = context.chosen["q"]
    return (q, *FP8) if q in HALVES and adds_fp8(context.settings) else (q,)


def _default_o(context: Context) -> Sequence[str]:
    q = context.chosen["q"]
    added_by_fp8_on = q in FP8 and q not in context.term.named.get("q", ())
    return HALVES if added_by_fp8_on and adds_fp8(context.settings) else (DTYPES[q].output,)


AXES = (
    Axis("op", _parse_op, OPS, lambda _: OPS),
    dtype_axis("q", _default_q),
    dtype_axis("kv", _default_kv),
    dtype_axis("o", _default_o),
    Axis(
        "head_dim",
        _parse_selectable_head_dim,
        ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512), WIDE_TILE),
        lambda _: ((64, 64), (128, 128)),
        format_head_dim,
    ),
    Axis(
        "page",
        _parse_page,
        (None, 1, 16, 32, 64, 128, 256),
        lambda _: (None, 16),
        lambda page: str(page).lower(),
    ),
)
