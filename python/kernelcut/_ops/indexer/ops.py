"""The three ways that an indexer call runs: on a kernel, on the reference, or in a graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernelcut import _C
from kernelcut._ops import registration
from kernelcut._ops.indexer import reference
from kernelcut._runtime.manifest import inventory
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.indexer.family import FAMILY, HEAD_DIMS

_Result = TypeVar("_Result")


def _define(
    schema: str, eager: Callable[..., _Result], fake: Callable[..., Tensor] | None = None
) -> Callable[..., _Result]:
    op: Callable[..., _Result] = registration.define(schema, eager, fake)
    return lambda *arguments: op(*arguments) if is_compiling() else eager(*arguments)


def _contiguous(*arguments: Any) -> Tensor:
    result: Tensor = _C.indexer_contiguous(current_router.get(), *arguments)
    if result is not NotImplemented:
        return result
    *tensors, max_seqlen_k, _, topk = arguments
    scores = reference.contiguous_scores(*tensors)
    return _from_scores(scores.from_start(max_seqlen_k) if max_seqlen_k else scores, topk)


def _paged(*arguments: Any) -> Tensor:
    result: Tensor = _C.indexer_paged(current_router.get(), *arguments)
    if result is not NotImplemented:
        return result
    q, kv_cache, weights, lengths, table, width, _, topk = arguments
    width = width if topk is None else table.shape[1] * kv_cache.shape[1]
    return _from_scores(reference.paged_scores(q, kv_cache, weights, lengths, table, width), topk)


def _from_scores(scores: reference.Scores, topk: int | None) -> Tensor:
    return scores.cleaned().float() if topk is None else scores.top_k(topk)


def _top_k(*arguments: Any) -> None:
    if _C.indexer_top_k(current_router.get(), any_head_dim(), *arguments) is None:
        return
    logits, starts, ends, next_n, indices, rows, _, _, k = arguments
    if next_n is not None:
        ends = reference.decode_ends(ends, next_n)
        starts = torch.zeros_like(ends)
    indices[:rows] = reference.Scores(logits[:rows], starts[:rows], ends[:rows]).top_k(k)


@cache
def any_head_dim() -> int:
    """Every indexer kernel holds the same top-k, so any that is built will do."""
    built = (k.point.head_dim[0] for k in inventory().kernels.values() if k.family is FAMILY)
    return max(built, default=max(HEAD_DIMS))


def _new_result(weights: Tensor, columns: int, topk: int | None) -> Tensor:
    if topk is None:
        return weights.new_empty((weights.shape[0], columns))
    return weights.new_empty((weights.shape[0], topk), dtype=torch.int32)


def _fake_contiguous(*arguments: Any) -> Tensor:
    _, k, _, weights, _, _, max_seqlen_k, _, topk = arguments
    return _new_result(weights, max_seqlen_k or k.shape[0], topk)


def _fake_paged(*arguments: Any) -> Tensor:
    _, _, weights, _, _, max_context_len, _, topk = arguments
    return _new_result(weights, max_context_len, topk)


# These two give logits, or with a `topk`, indices.
contiguous = _define(
    "indexer_contiguous(Tensor q, Tensor k, Tensor scale, Tensor weights, Tensor? starts, "
    "Tensor? ends, SymInt max_seqlen_k, bool clean_logits, SymInt? topk) -> Tensor",
    _contiguous,
    _fake_contiguous,
)
paged = _define(
    "indexer_paged(Tensor q, Tensor kv_cache, Tensor weights, Tensor context_lens, "
    "Tensor block_table, SymInt max_context_len, bool clean_logits, SymInt? topk) -> Tensor",
    _paged,
    _fake_paged,
)
# With `next_n` there are no starts, and the ends are the lengths of sequences.
top_k = _define(
    "indexer_top_k(Tensor logits, Tensor? starts, Tensor ends, SymInt? next_n, Tensor(a!) indices, "
    "SymInt rows, SymInt stride0, SymInt stride1, SymInt k) -> ()",
    _top_k,
)
