"""The sparse-attention indexer. One kernel holds its logits, its paged logits and its top-k."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace

from ...axis import Axis, Settings, camel
from ...cost import Cost
from ...family import Family, Fold, Kernel, NotSelected, Source, Unsupported
from ...selector import Term
from ..attention import FAMILY as ATTENTION, Point
from ..dtypes import dtype_axis
from ..fp8 import FP8_OFF, adds_fp8
from ..implementations import CPU, SM80, SM90

HEAD_DIMS = (32, 64, 128)
_GPU_PAGE_STEP = 16  # a warp's keys lie in one page


@dataclass(frozen=True)
class _Tile:
    warps: int  # of a logits block; each takes 16 keys a step
    columns: int  # rows x heads that a block holds while contiguous keys pass
    paged_stages: int  # steps of paged keys in flight
    top_k_blocks: int  # the most that share a row, as a cluster


# Each fills a processor with one block.
_TILES = {
    "sm80": _Tile(warps=12, columns=256, paged_stages=1, top_k_blocks=1),
    "sm90": _Tile(warps=16, columns=1024, paged_stages=4, top_k_blocks=8),
}

# The header and the function template that a unit instantiates.
_LAUNCHERS = {
    "cpu": ("cpu/indexer/steps.h", "cpu::indexer::run_steps"),
    "sm80": ("cuda/indexer/sm80.cuh", "sm80::run_indexer"),
    "sm90": ("cuda/indexer/sm90.cuh", "sm90::run_indexer"),
}

# Of head dim 128, measured as those of attention are.
_COSTS = {
    "cpu": Cost(1.0, 95, 0.02),
    "sm80": Cost(4.3, 200, 0.24),
    "sm90": Cost(3.5, 200, 0.21),
}

_SHARED_AXES = {axis.name: axis for axis in ATTENTION.axes}


def _is_unasked(_: Point, term: Term, settings: Settings) -> bool:
    named = {value for values in term.named.values() for value in values}
    return not adds_fp8(settings) and named.isdisjoint({"indexer", "e4m3"})


class Indexer(Family[Point]):
    name = "indexer"
    signature = "void(const IndexerParams&, LaunchContext&)"
    header = "common/indexer_params.h"
    template = "indexer_unit.j2"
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
    implementations = (CPU, SM80, SM90)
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
        Unsupported[Point](
            "indexer-page",
            f"on a GPU, the indexer's pages hold a multiple of {_GPU_PAGE_STEP} keys",
            lambda p, backend: backend == "cuda" and (p.page or 0) % _GPU_PAGE_STEP != 0,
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

    def cost(self, kernel: Kernel[Point]) -> Cost:
        return _COSTS[kernel.implementation.name]

    def unit(self, kernel: Kernel[Point]) -> Source:
        implementation = kernel.implementation.name
        header, launcher = _LAUNCHERS[implementation]
        tile = asdict(_TILES[implementation]) if implementation in _TILES else {}
        constants = {"head_dim": kernel.point.head_dim[0], **tile}
        return Source(
            self.template,
            {
                "name": kernel.name,
                "implementation": implementation,
                "header": header,
                "launcher": launcher,
                "constants": {f"k{camel(name)}": value for name, value in constants.items()},
            },
        )


FAMILY = Indexer()
