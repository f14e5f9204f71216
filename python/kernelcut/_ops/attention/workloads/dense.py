"""Prefill, decode and mixed batches. All are causal."""

import random
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kernelcut._bench import ceilings
from kernelcut._bench.workload import Trial, like
from kernelcut._ops.attention.workloads.workload import AttentionWorkload


@dataclass(frozen=True, kw_only=True)
class _NarrowWindow(AttentionWorkload):
    """It sees so few keys that Q and the output are most of its bytes."""

    @property
    def work(self) -> int:
        return self.kv_bytes + sum(self.queries) * self.heads * sum(self.head_dim) * 2

    def prepare(self) -> Trial:
        copy = partial(ceilings.copy, self.work, self.device)
        return replace(super().prepare(), ceilings={"copy": copy})


def _prefill(name: str, batch: int, length: int) -> AttentionWorkload:
    title, lengths = f"prefill {batch} x {length}", (length,) * batch
    return AttentionWorkload(name=name, title=title, bound="compute", queries=lengths, keys=lengths)


def _decode(name: str, batch: int, length: int) -> AttentionWorkload:
    title, queries, keys = f"decode {batch} x {length}", (1,) * batch, (length,) * batch
    return AttentionWorkload(
        name=name, title=title, bound="memory", queries=queries, keys=keys, page=16
    )


def _follow_up(name: str, batch: int, queries: int, length: int) -> AttentionWorkload:
    title = f"{batch} x {queries} queries over {length}"
    return replace(_decode(name, batch, length), title=title, queries=(queries,) * batch)


def _mixed(name: str, chunk: int, decodes: int, length: int) -> AttentionWorkload:
    return replace(
        _decode(name, decodes + 1, length),
        title=f"a {chunk}-query chunk and {decodes} decodes over {length}",
        bound="compute",
        queries=(chunk,) + (1,) * decodes,
    )


def _host_cost(small: AttentionWorkload) -> AttentionWorkload:
    return replace(small, title=f"host cost: {small.title}", bound="host")


_P1, _P2 = _prefill("P1", 4, 4096), _prefill("P2", 1, 16384)
_P8 = replace(
    _prefill("P8", 8, 8192), title="paged chunks 8 x 512 over 8192", queries=(512,) * 8, page=16
)
_D1, _D2 = _decode("D1", 64, 4096), _decode("D2", 1, 32768)
_E1 = _follow_up("E1", 1, 32, 65536)
_RAGGED = tuple(random.Random(0).choices(range(128, 8193), k=256))
_D4 = replace(_decode("D4", 256, 8192), title="decode 256 x 128..8192", keys=_RAGGED)
_WITH_FA4 = (*AttentionWorkload.peers, "fa4")
_ALL_FP8: dict[str, Any] = {"q": "e4m3", "kv": "e4m3", "peers": _WITH_FA4}

WORKLOADS = (
    _P1,
    _P2,
    _prefill("P3", 32, 512),
    like(_P1, "P4", "head dim 64", head_dim=(64, 64)),
    like(_P1, "P5", "head dim 256, 16/8 heads", head_dim=(256, 256), heads=16),
    like(_P1, "P6", "head dim 192/128, 32/32 heads", head_dim=(192, 128), kv_heads=32),
    like(_P2, "P7", "e4m3 Q, K and V", q="e4m3", kv="e4m3"),
    _P8,
    _mixed("X1", 2048, 63, 4096),
    _D1,
    _D2,
    _decode("D3", 8, 1024),
    _D4,
    like(_D1, "F1", "e4m3 KV", kv="e4m3"),
    like(_D2, "F2", "e4m3 KV", kv="e4m3"),
    like(_D4, "F4", "e4m3 KV", kv="e4m3"),
    like(_decode("F5", 4, 1000), "F5", "e4m3 Q, K and V", **_ALL_FP8),
    like(
        _follow_up("F6", 32, 4, 16384),
        "F6",
        "e4m3 Q, K and V, 64/4 heads",
        heads=64,
        kv_heads=4,
        **_ALL_FP8,
    ),
    _E1,
    _follow_up("E2", 8, 16, 8192),
    like(_follow_up("E3", 32, 8, 4096), "E3", "64/8 heads", heads=64),
    _prefill("E4", 1, 512),
    like(_P1, "E5", "softcap 50, 32/16 heads", softcap=50.0, kv_heads=16),
    like(_D2, "E6", "num_splits=1", num_splits=1, peers=("default",)),
    like(
        _NarrowWindow(**vars(_P1)),
        "E8",
        "window of 128, 64/8 heads of 64",
        bound="memory",
        window=128,
        heads=64,
        head_dim=(64, 64),
    ),
    like(_P1, "E9", "softcap 50, 16/8 heads of 256", softcap=50.0, heads=16, head_dim=(256, 256)),
    like(_prefill("E10", 1, 2048), "E10", "8/1 heads", heads=8, kv_heads=1, peers=_WITH_FA4),
    *(
        like(row, f"Z{number}", "num_splits=1", num_splits=1, peers=("vllm",))
        for number, row in enumerate((_D1, _P8, _E1, _D2), start=1)
    ),
    # These are read against the rows that they vary.
    like(_P8, "V1", "e4m3 KV", kv="e4m3", peers=()),
    like(_P8, "V2", "pages of one key", page=1, peers=()),
    like(_D1, "V3", "4 queries each", queries=(4,) * 64, peers=()),
    like(_D1, "V4", "8 queries each", queries=(8,) * 64, peers=()),
    _host_cost(_decode("H1", 8, 256)),
    _host_cost(_prefill("H2", 1, 128)),
    _host_cost(_mixed("H3", 128, 7, 256)),
    replace(_prefill("U1", 1, 1024), device="cpu"),
    replace(_decode("U2", 8, 2048), device="cpu"),
)
