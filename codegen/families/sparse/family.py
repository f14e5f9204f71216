"""Attention over the keys that each token names, which runs on attention's wide decode kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ... import Axis, Fold, NotSelected, Unsupported
from ..attention import rules
from ..attention.arguments import LATENT_FORMS
from ..attention.axes import AXES, WIDE_TILE, Point, format_head_dim, make_point
from ..attention.family import Attention
from ..dtypes import CACHE_ONLY, FP8
from ..records import KernelLimit

_, *_DTYPE_AXES, _HEAD_DIM, _PAGE = AXES

# The call has no mask and no bias: the indexer supplies causality.
_TAKEN = {"seqused_k", "q_v", "s_aux", "num_splits", "return_softmax_lse"}
_TAKEN |= {form.name for form in LATENT_FORMS}


class Sparse(Attention):
    name = "sparse"
    axes = (
        Axis.of_names("op", ["sparse"]),
        *_DTYPE_AXES,
        replace(_HEAD_DIM, wildcard=(WIDE_TILE,), default=lambda _: (WIDE_TILE,)),
        _PAGE,
    )
    records = tuple(
        replace(each, accepts=frozenset(each.accepts) & _TAKEN) for each in Attention.records
    )
    unsupported = (
        Unsupported(
            "sparse-query-dtype", "sparse attention takes no FP8 query", lambda p, _: p.q in FP8
        ),
        Unsupported(
            "sparse-kv-dtype",
            "sparse attention reads no int8 or nvfp4",
            lambda p, _: p.kv in CACHE_ONLY,
        ),
        *rules.UNSUPPORTED,
    )
    not_selected: Sequence[NotSelected[Point]] = (
        *Attention.not_selected,
        NotSelected(
            "sparse-not-requested",
            f"op=* takes sparse attention only at head dim {format_head_dim(WIDE_TILE)}",
            lambda p, term, _: p.op not in term.named["op"] and p.head_dim != WIDE_TILE,
        ),
    )
    folds = (
        Fold(
            "sparse-tile",
            f"one sparse kernel serves every head dim up to {format_head_dim(WIDE_TILE)}",
            lambda p: replace(p, head_dim=WIDE_TILE),
        ),
        rules.PAGE_FOLD,
    )

    def usual_limits(self) -> Sequence[KernelLimit[Point]]:
        return (rules.ROPE_LIMIT,)

    def make_point(self, **values: Any) -> Point:
        usual = {"q": "bf16", "head_dim": WIDE_TILE}
        given = {name: value for name, value in values.items() if value is not None}
        return replace(make_point(**{**usual, **given, "op": "decode"}), op="sparse")


FAMILY = Sparse()
