"""Latent attention at 576/512, over whole sequences (M) and over top-k indices (S)."""

import random
from dataclasses import replace

from kernelcut._bench.workload import like
from kernelcut._ops.sparse.workloads.latent import LatentWorkload, SparseWorkload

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

WORKLOADS = (
    _M1,
    _M2,
    replace(_M1, name="M3", title="MLA decode 1 x 32768", queries=(1,), keys=(32768,)),
    replace(_M1, name="M4", title="MLA decode 128 x 128..8192", queries=(1,) * 128, keys=_RAGGED),
    like(_M2, "M5", "4 queries each", queries=(4,) * 64),
    _S1,
    replace(
        _S1, name="S2", title="sparse MLA, 1024 x 2048 of 16384", queries=(1024,), keys=(16384,)
    ),
    # These are read against the rows that they vary.
    like(_M1, "M6", "e4m3 cache", kv="e4m3", peers=()),
    like(_M2, "M7", "e4m3 cache", kv="e4m3", peers=()),
    like(_S1, "S3", "e4m3 cache", kv="e4m3", peers=()),
)
