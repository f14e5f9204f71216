"""Why a point is unsupported, left out, or served by another point's kernel."""

from __future__ import annotations

from dataclasses import replace

from ...family import Fold, NotSelected, Unsupported
from ...selector import Settings, Term
from ..dtypes import FP8, HALVES
from .axes import HEAD_DIM_STEP, HeadDim, Point, adds_fp8, format_head_dim

# Smallest first.
TILE_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))
MAX_HEAD_DIM = max(TILE_DIMS[-1])


def tile_dims(head_dim: HeadDim) -> HeadDim:
    """The smallest tile that holds a head, or its own dims if none does."""
    qk, v = head_dim
    return next((tile for tile in TILE_DIMS if qk <= tile[0] and v <= tile[1]), head_dim)


def _has_unnamed_fp8(point: Point, term: Term, settings: Settings) -> bool:
    named = {value for values in term.named.values() for value in values}
    return not adds_fp8(settings) and any(d in FP8 and d not in named for d in point.dtypes)


UNSUPPORTED: tuple[Unsupported[Point], ...] = (
    Unsupported(
        "kv-dtype",
        "KV has the query's dtype, or an FP8 dtype under a 16-bit query",
        lambda p, _: p.kv != p.q and not (p.q in HALVES and p.kv in FP8),
    ),
    Unsupported(
        "output-dtype",
        "the output has the query's dtype, or is fp16 or bf16 for an FP8 query",
        lambda p, _: p.o not in (HALVES if p.q in FP8 else (p.q,)),
    ),
    Unsupported(
        "fp32-cpu-only",
        "fp32 kernels exist on the CPU only",
        lambda p, backend: p.q == "fp32" and backend != "cpu",
    ),
    Unsupported(
        "head-dim-step",
        f"head dims are multiples of {HEAD_DIM_STEP}",
        lambda p, _: any(dim % HEAD_DIM_STEP for dim in p.head_dim),
    ),
    Unsupported(
        "head-dim-limit",
        f"no kernel takes a head dim above {MAX_HEAD_DIM}",
        lambda p, _: max(p.head_dim) > MAX_HEAD_DIM,
    ),
)

NOT_SELECTED: tuple[NotSelected[Point], ...] = (
    NotSelected(
        "fp8-off",
        "fp8=off forbids FP8 kernels",
        lambda p, _, settings: settings.get("fp8") == "off" and any(d in FP8 for d in p.dtypes),
    ),
    NotSelected(
        "fp8-not-requested",
        "a wildcard takes an FP8 dtype only with fp8=on, or where its term names that dtype",
        _has_unnamed_fp8,
    ),
)

FOLDS: tuple[Fold[Point], ...] = (
    Fold(
        "head-dim-tile",
        "a head dim runs on the smallest tile that holds it: "
        + ", ".join(map(format_head_dim, TILE_DIMS)),
        lambda p: replace(p, head_dim=tile_dims(p.head_dim)),
    ),
    Fold(
        "page-at-run-time",
        "one kernel serves contiguous KV and every page size",
        lambda p: replace(p, page=None),
    ),
)
