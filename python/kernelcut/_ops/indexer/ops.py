"""The three ways that an indexer call runs: on a kernel, on the reference, or in a graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from kernelcut import _C
from kernelcut._ops.indexer import reference
from kernelcut._ops.registration import Arguments, eager_or_op, with_defaults
from kernelcut._runtime.manifest import inventory
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.indexer.arguments import CONTIGUOUS, PAGED, TOP_K
from kernelcut.codegen.families.indexer.family import FAMILY, HEAD_DIMS


def _contiguous(call: Arguments) -> Tensor:
    result: Tensor = _C.indexer_contiguous(current_router.get(), call)
    if result is not NotImplemented:
        return result
    *tensors, max_seqlen_k, _, topk = with_defaults(CONTIGUOUS, call).values()
    scores = reference.contiguous_scores(*tensors)
    return _from_scores(scores.from_start(max_seqlen_k) if max_seqlen_k else scores, topk)


def _paged(call: Arguments) -> Tensor:
    result: Tensor = _C.indexer_paged(current_router.get(), call)
    if result is not NotImplemented:
        return result
    q, kv_cache, weights, lengths, table, width, _, topk = with_defaults(PAGED, call).values()
    width = width if topk is None else table.shape[1] * kv_cache.shape[1]
    return _from_scores(reference.paged_scores(q, kv_cache, weights, lengths, table, width), topk)


def _from_scores(scores: reference.Scores, topk: int | None) -> Tensor:
    return scores.cleaned().float() if topk is None else scores.top_k(topk)


def _top_k(call: Arguments) -> None:
    if _C.indexer_top_k(current_router.get(), any_head_dim(), call) is None:
        return
    logits, starts, ends, next_n, indices, rows, _, _, k = with_defaults(TOP_K, call).values()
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


def _fake_contiguous(call: Arguments) -> Tensor:
    return _new_result(call["weights"], call["max_seqlen_k"] or call["k"].shape[0], call["topk"])


def _fake_paged(call: Arguments) -> Tensor:
    return _new_result(call["weights"], call["max_context_len"], call["topk"])


contiguous: Callable[[Arguments], Tensor] = eager_or_op(CONTIGUOUS, _contiguous, _fake_contiguous)
paged: Callable[[Arguments], Tensor] = eager_or_op(PAGED, _paged, _fake_paged)
top_k: Callable[[Arguments], None] = eager_or_op(TOP_K, _top_k)
