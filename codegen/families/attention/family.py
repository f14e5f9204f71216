"""Ties attention's axes, rules, arguments and kernels together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import Axis, Kernel, NotSelected, Unsupported
from ..dims import HEAD_DIM_STEP
from ..fp8 import FP8_NOT_REQUESTED, FP8_OFF
from ..records import KernelLimit, Record, RecordedFamily
from . import rules
from .arguments import ATTENTION, LATENT_FORMS, TOKEN_SCALES
from .axes import AXES, WIDE_TILE, Point, format_head_dim, make_point
from .kernels import RECORDS

_HEAD_DIMS = range(HEAD_DIM_STEP, WIDE_TILE[0] + 1, HEAD_DIM_STEP)


class Attention(RecordedFamily[Point]):
    name = "attention"
    params = "AttentionParams"
    header = "common/attention_params.h"
    point = Point
    axes: Sequence[Axis] = AXES
    calls = (ATTENTION,)
    forms = (*LATENT_FORMS, TOKEN_SCALES)
    records: Sequence[Record[Point]] = RECORDS
    unsupported: Sequence[Unsupported[Point]] = rules.UNSUPPORTED
    not_selected: Sequence[NotSelected[Point]] = (FP8_OFF, FP8_NOT_REQUESTED)
    folds = rules.FOLDS
    unit_by = ("q", "kv", "o", "head_dim")  # so prefill, decode and their variants share a unit

    def usual_limits(self) -> Sequence[KernelLimit[Point]]:
        return rules.USUAL_LIMITS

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

    def types(self, point: Point) -> Mapping[str, str]:
        return {"Q": point.q, "KV": point.kv, "O": point.o}

    def constants(self, point: Point) -> Mapping[str, int]:
        return {"head_dim_q_k": point.head_dim[0], "head_dim_v": point.head_dim[1]}


FAMILY = Attention()
