"""Why a point is unsupported, left out, or served by another point's kernel."""

from __future__ import annotations

from dataclasses import replace

from ... import Fold, Unsupported
from ..dims import FEW_ROWS, HEAD_DIM_STEP, ROPE_DIMS
from ..dtypes import CACHE_ONLY, FP8, HALVES
from ..records import KernelLimit
from .axes import WIDE_TILE, HeadDim, Point, format_head_dim

# Smallest first.
TILE_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), WIDE_TILE)
MAX_HEAD_DIM = WIDE_TILE[1]


def tile_dims(head_dim: HeadDim) -> HeadDim:
    """The smallest tile that holds a head, or its own dims if none does."""
    qk, v = head_dim
    return next((tile for tile in TILE_DIMS if qk <= tile[0] and v <= tile[1]), head_dim)


def is_wide(point: Point) -> bool:
    return tile_dims(point.head_dim) == WIDE_TILE


UNSUPPORTED: tuple[Unsupported[Point], ...] = (
    Unsupported(
        "kv-dtype",
        "KV has the query's dtype, or an FP8 dtype, int8 or nvfp4 under a 16-bit query",
        lambda p, _: p.kv != p.q and not (p.q in HALVES and p.kv in (*FP8, *CACHE_ONLY)),
    ),
    Unsupported(
        "cache-only-dtype",
        "int8 and nvfp4 are dtypes of KV alone",
        lambda p, _: p.q in CACHE_ONLY,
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
        f"no kernel takes a head dim above {MAX_HEAD_DIM} ({format_head_dim(WIDE_TILE)} as qk/v)",
        lambda p, _: tile_dims(p.head_dim) not in TILE_DIMS,
    ),
    Unsupported(
        "nvfp4-head-dim",
        "nvfp4 has a scale for each 16 dims, so head dims are multiples of 16",
        lambda p, _: p.kv == "nvfp4" and any(dim % 16 for dim in p.head_dim),
    ),
    Unsupported(
        "nvfp4-cuda-head-dim",
        "on CUDA, nvfp4 takes head dims of 64, 128, 192 and 256",
        lambda p, backend: (
            backend == "cuda"
            and p.kv == "nvfp4"
            and any(dim % 64 or dim > 256 for dim in p.head_dim)
        ),
    ),
    Unsupported(
        "sycl-kv-dtype",
        "no SYCL kernel reads int8 or nvfp4",
        lambda p, backend: backend == "sycl" and p.kv in CACHE_ONLY,
    ),
)

ROPE_LIMIT: KernelLimit[Point] = KernelLimit(
    "q-v-rope-dim",
    f"with q_v, a CUDA kernel takes a head dim of at most {ROPE_DIMS} for q and k",
    lambda p, features: "q_v" in features and p.head_dim[0] - p.head_dim[1] > ROPE_DIMS,
)

WIDE_LIMIT: KernelLimit[Point] = KernelLimit(
    "q-v-wide-only",
    f"a CUDA kernel takes q_v only if it and q have over {TILE_DIMS[-2][0]} dims together",
    lambda p, features: "q_v" in features and not is_wide(p),
)

Q_V_LIMITS = (ROPE_LIMIT, WIDE_LIMIT)

USUAL_LIMITS: tuple[KernelLimit[Point], ...] = (
    *Q_V_LIMITS,
    KernelLimit(
        "one-kind-of-scale",
        "no two of q_v, scales by token and an nvfp4 cache go together",
        lambda p, features: len(features & {"q_v", "token_scales"}) + (p.kv == "nvfp4") > 1,
    ),
)

MLA_LIMIT: KernelLimit[Point] = KernelLimit(
    "mla-head-dim",
    f"the mla kernels take head dim {format_head_dim(WIDE_TILE)} alone, but for rows of 584 bytes",
    lambda p, features: p.head_dim != WIDE_TILE and "exponent_rows" not in features,
)

FEW_ROWS_LIMIT: KernelLimit[Point] = KernelLimit(
    "mla-few-rows",
    f"the mla_few_rows kernel takes up to {FEW_ROWS} pairs of a query and a head in a sequence",
    lambda _, features: "few_rows" not in features,
)

PAGE_FOLD: Fold[Point] = Fold(
    "page-at-run-time",
    "one kernel serves contiguous KV and every page size",
    lambda p: replace(p, page=None),
)

FOLDS: tuple[Fold[Point], ...] = (
    Fold(
        "head-dim-tile",
        "a head dim runs on the smallest tile that holds it: "
        + ", ".join(map(format_head_dim, TILE_DIMS)),
        lambda p: replace(p, head_dim=tile_dims(p.head_dim)),
    ),
    PAGE_FOLD,
)
