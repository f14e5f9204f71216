"""The sparse-attention indexer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ... import Axis, Fold, Kernel, NotSelected, Settings, Term, Unsupported
from ..attention import FAMILY as ATTENTION, Point
from ..dtypes import dtype_axis
from ..fp8 import FP8_OFF, adds_fp8
from ..records import RecordedFamily
from .arguments import CONTIGUOUS, PAGED, TOP_K
from .kernels import RECORDS

HEAD_DIMS = (32, 64, 128)


_SHARED_AXES = {axis.name: axis for axis in ATTENTION.axes}


def _is_unasked(_: Point, term: Term, settings: Settings) -> bool:
    named = {value for values in term.named.values() for value in values}
    return not adds_fp8(settings) and named.isdisjoint({"indexer", "e4m3"})


class Indexer(RecordedFamily[Point]):
    name = "indexer"
    params = "IndexerParams"
    header = "common/indexer_params.h"
    point = Point
    axes = (
        Axis.of_names("op", ["indexer"]),
        dtype_axis("q", lambda _: ["e4m3"], ["e4m3"]),
        dtype_axis("kv", lambda _: ["e4m3"], ["e4m3"]),
        dtype_axis("o", lambda _: ["fp32"], ["fp32"]),
        replace(
            _SHARED_AXES["head_dim"],
            wildcard=tuple((dim, dim) for dim in HEAD_DIMS),
            default=lambda _: [(128, 128)],
        ),
        replace(_SHARED_AXES["page"], default=lambda _: [None, 64]),
    )
    calls = (CONTIGUOUS, PAGED, TOP_K)
    records = RECORDS
    unsupported = (
        Unsupported[Point](
            "indexer-dtypes",
            "the indexer takes e4m3 queries and keys, and gives fp32",
            lambda p, _: p.dtypes != ("e4m3", "e4m3", "fp32"),
        ),
        Unsupported[Point](
            "indexer-head-dim",
            f"the indexer's head dim is one of {', '.join(map(str, HEAD_DIMS))}",
            lambda p, _: p.head_dim not in [(dim, dim) for dim in HEAD_DIMS],
        ),
    )
    not_selected = (
        FP8_OFF,
        NotSelected[Point](
            "indexer-not-requested",
            "the indexer is FP8, so op=* takes it only with fp8=on, or where its term names e4m3",
            _is_unasked,
        ),
    )
    folds = (
        Fold[Point](
            "indexer-page-at-run-time",
            "one indexer kernel serves contiguous keys and every page size",
            lambda p: replace(p, page=None),
        ),
    )

    def kernel_name(self, point: Point, implementation: str) -> str:
        return "_".join((self.name, implementation, *point.dtypes, f"d{point.head_dim[0]}"))

    def describe(self, kernel: Kernel[Point]) -> dict[str, object]:
        serves = {"head_dim": [kernel.point.head_dim], "page": "any"}
        return {**self.fields(kernel.requested[0]), "serves": serves}

    def constants(self, point: Point) -> Mapping[str, int]:
        return {"head_dim": point.head_dim[0]}


FAMILY = Indexer()
