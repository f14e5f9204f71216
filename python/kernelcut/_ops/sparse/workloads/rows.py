"""Latent attention at 576/512, over whole sequences (M) and over top-k indices (S)."""

import random
from dataclasses import replace
from functools import partial
from typing import Any

from kernelcut._bench.workload import like
from kernelcut._ops.sparse import scaled_rows
from kernelcut._ops.sparse.workloads.latent import LatentWorkload, SparseWorkload
from kernelcut._ops.sparse.workloads.step import StepWorkload
from kernelcut.codegen.families.rows import EXPONENT_ROWS

_M1 = LatentWorkload(
    name="M1", title="MLA decode 64 x 4096", bound="compute", queries=(1,) * 64, keys=(4096,) * 64
)
_M2 = like(_M1, "M2", "16 heads", heads=16, bound="memory")
_RAGGED = tuple(random.Random(0).choices(range(128, 8193), k=128))
_S1 = SparseWorkload(
    name="S1",
    title="sparse MLA decode, 2048 of 64 x 16384",
    bound="compute",
    queries=(1,) * 64,
    keys=(16384,) * 64,
)
_S2 = replace(
    _S1, name="S2", title="sparse MLA, 1024 x 2048 of 16384", queries=(1024,), keys=(16384,)
)
_FP8: dict[str, Any] = {"kv": "e4m3", "peers": ("flashmla",)}
_PACK_V4 = partial(scaled_rows.pack, layout=EXPONENT_ROWS)
_S4 = like(_S1, "S4", "656-byte rows", pack=scaled_rows.pack, **_FP8)

WORKLOADS = (
    _M1,
    _M2,
    replace(_M1, name="M3", title="MLA decode 1 x 32768", queries=(1,), keys=(32768,)),
    replace(_M1, name="M4", title="MLA decode 128 x 128..8192", queries=(1,) * 128, keys=_RAGGED),
    like(_M2, "M5", "4 queries each", queries=(4,) * 64),
    _S1,
    _S2,
    like(_M1, "M6", "e4m3 cache", **_FP8),
    like(_M2, "M7", "e4m3 cache", **_FP8),
    like(_M1, "M8", "e4m3 queries and cache", q="e4m3", **_FP8),
    like(_M2, "M9", "e4m3 queries and cache", q="e4m3", **_FP8),
    like(_S1, "S3", "e4m3 cache", kv="e4m3", peers=()),  # which no peer takes
    _S4,
    replace(
        _S4,
        name="S5",
        title="S4 with 128 sequences of 2 queries",
        queries=(2,) * 128,
        keys=(16384,) * 128,
    ),
    like(_S2, "S6", "16 heads", heads=16),
    like(_S4, "S7", "16 heads", heads=16),
    like(_S1, "S8", "584-byte rows", head_dim=(512, 512), pack=_PACK_V4, **_FP8),
    StepWorkload(
        name="S9", title="GLM-5's whole decode step, 64 x 32768", sequences=64, keys=32768
    ),
    StepWorkload(name="S10", title="S9 with 4 sequences", sequences=4, keys=32768),
)
