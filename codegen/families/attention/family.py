"""Ties attention's axes, rules and templates together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ...axis import Axis, camel
from ...cost import Cost
from ...family import Family, Feature, Implementation, Kernel, NotSelected, Source, Unsupported
from ..dtypes import DTYPES
from ..fp8 import FP8_NOT_REQUESTED, FP8_OFF
from ..implementations import CPU, SM80, SM90, SYCL
from . import costs, rules
from .axes import AXES, HEAD_DIM_STEP, WIDE_TILE, Point, format_head_dim, make_point
from .sycl_tiles import sycl_tile
from .tiles import WideTile, tile_for

# The header and the function template that a unit instantiates.
_LAUNCHERS = {
    ("cpu", "prefill"): ("cpu/attention/prefill.h", "cpu::prefill"),
    ("cpu", "decode"): ("cpu/attention/decode.h", "cpu::decode"),
    ("sm80", "prefill"): ("cuda/prefill_sm80/kernel.cuh", "sm80::prefill"),
    ("sm80", "decode"): ("cuda/decode/kernel.cuh", "cuda::decode"),
    ("sm90", "prefill"): ("cuda/prefill_sm90/kernel.cuh", "sm90::prefill"),
    ("sm90", "decode"): ("cuda/decode/kernel.cuh", "cuda::decode"),
    ("sycl", "prefill"): ("sycl/attention/prefill.h", "xpu::prefill"),
    ("sycl", "decode"): ("sycl/attention/decode.h", "xpu::decode"),
}

_HEAD_DIMS = range(HEAD_DIM_STEP, WIDE_TILE[0] + 1, HEAD_DIM_STEP)


def _design(point: Point) -> str:
    """The op whose kernel a point runs on. Each token of a sparse call is a decode."""
    return "decode" if point.op == "sparse" else point.op


class Attention(Family[Point]):
    name = "attention"
    signature = "void(const AttentionParams&, LaunchContext&)"
    header = "common/attention_params.h"
    template = "attention_unit.j2"
    point = Point
    axes: Sequence[Axis] = AXES
    implementations: Sequence[Implementation] = (CPU, SM80, SM90, SYCL)
    unsupported: Sequence[Unsupported[Point]] = (*rules.UNSUPPORTED, rules.SYCL_HEAD_DIM)
    not_selected: Sequence[NotSelected[Point]] = (FP8_OFF, FP8_NOT_REQUESTED)
    folds = rules.FOLDS
    features: Sequence[Feature] = rules.FEATURES
    limits = rules.LIMITS

    def make_point(self, **values: Any) -> Point:
        return make_point(**values)

    def kernel_name(self, point: Point, implementation: str) -> str:
        dims = format_head_dim(self.fold(point).head_dim, "v")
        return "_".join((point.op, implementation, *point.dtypes, f"d{dims}"))

    def describe(self, kernel: Kernel[Point]) -> dict[str, object]:
        tile = kernel.point.head_dim
        # Pairs with other V dims fold into the tile too, but are too many to list.
        head_dims = [(dim, min(dim, tile[1])) for dim in _HEAD_DIMS]
        return {
            **self.fields(replace(kernel.point, page=kernel.requested[0].page)),
            "serves": {
                "head_dim": [
                    dims
                    for dims in head_dims
                    if self.fold(replace(kernel.point, head_dim=dims)) == kernel.point
                ],
                "page": "any",
            },
        }

    def cost(self, kernel: Kernel[Point]) -> Cost:
        units = costs.WIDE_UNITS if rules.is_wide(kernel.point) else costs.UNITS
        return units[kernel.implementation.name, _design(kernel.point)]

    def unit(self, kernel: Kernel[Point]) -> Source:
        point, implementation = kernel.point, kernel.implementation.name
        design = _design(point)
        header, launcher = _LAUNCHERS[implementation, design]
        tile = None
        if kernel.implementation.backend == "cuda":
            q_bits, kv_bits = DTYPES[point.q].bits, DTYPES[point.kv].bits
            tile = tile_for(implementation, design, q_bits, kv_bits, point.head_dim)
        constants = {**asdict(tile), "hopper": implementation == "sm90"} if tile else {}
        if isinstance(tile, WideTile):
            header, launcher = f"cuda/wide/{design}.cuh", f"wide::{design}"
            constants["sparse"] = point.op == "sparse"
        if implementation == SYCL.name:
            constants = asdict(sycl_tile(point.op, point.head_dim))
        return Source(
            self.template,
            {
                **self.fields(point),
                "name": kernel.name,
                "header": header,
                "launcher": launcher,
                "has_mla": isinstance(tile, WideTile) and implementation == "sm90",
                "dtypes": DTYPES,
                "tile": tile,
                "constants": {f"k{camel(name)}": int(value) for name, value in constants.items()},
            },
        )


FAMILY = Attention()
