"""The indexer of sparse attention, with DeepGEMM's and vLLM's signatures.

The logit of row m and key n is ``sum over h of weights[m, h] * relu(q[m, h] . k[n]) * scale[n]``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernelcut._ops.indexer import ops

_PAGES_PER_SEGMENT = 4  # the unit of DeepGEMM's schedule
_Result = TypeVar("_Result")


def _also_named(**ours: str) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """DeepGEMM, and the ops beneath vLLM's functions, have other names for the parameters."""

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        @wraps(function)
        def renamed(*arguments: Any, **keywords: Any) -> _Result:
            given = {ours.get(name, name): value for name, value in keywords.items()}
            if len(given) < len(keywords):
                raise TypeError(f"{function.__name__}() got an argument under both of its names")
            return function(*arguments, **given)

        return renamed

    return decorate


_TOP_K_NAMES = {"indices": "raw_topk_indices", "numRows": "num_rows", "topK": "topk_tokens"}


def fp8_mqa_logits(
    q: Tensor,
    kv: Sequence[Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """The fp32 logits [rows, keys] of ``q`` [rows, heads, dim] and ``kv = (k, scale)``.

    Row m is valid from ``cu_seq_len_k_start[m]`` up to ``cu_seq_len_k_end[m]``. The rest is -inf
    with ``clean_logits``, and otherwise not written. A positive ``max_seqlen_k`` gives
    [rows, max_seqlen_k] with each row's first key in column 0, and cannot be cleaned.
    """
    operands = _contiguous(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end)
    return ops.contiguous({**operands, "max_seqlen_k": max_seqlen_k, "clean_logits": clean_logits})


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """The fp32 logits [batch * next_n, max_context_len] of ``q`` [batch, next_n, heads, dim].

    ``kv_cache`` is uint8 [pages, page size, 1, dim + 4]. Each page holds all its keys, and then
    their fp32 scales. ``context_lens`` [batch] counts the keys of a sequence's last row, and each
    earlier row sees one less; [batch, next_n] counts those of each row. ``schedule_meta`` and
    ``indices`` are scheduling hints that the kernels have no need of.
    """
    operands = _paged(q, kv_cache, weights, context_lens, block_table)
    return ops.paged({**operands, "max_context_len": max_context_len, "clean_logits": clean_logits})


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, None],
    kv: Sequence[Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`fp8_mqa_logits` as vLLM calls it, with ``q = (values, None)``. Nothing is cleaned.

    The result is [rows, max_seqlen_k], with each row's first key in column 0.
    """
    if isinstance(max_seqlen_k, bool):  # where an earlier DeepGEMM took clean_logits
        raise TypeError(f"max_seqlen_k must be an integer; got {max_seqlen_k}")
    values, ranges = _fp8_queries(q, logits_dtype), (cu_seqlen_ks, cu_seqlen_ke)
    return fp8_mqa_logits(values, kv, weights, *ranges, False, max_seqlen_k).to(logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor | None,
    max_model_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits` as vLLM calls it, with ``q = (values, None)``. Nothing is cleaned."""
    operands = _fp8_queries(q, logits_dtype), kv_cache, weights, context_lens, block_tables
    return fp8_paged_mqa_logits(*operands, schedule_metadata, max_model_len).to(logits_dtype)


@_also_named(block_kv="block_size")
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_size: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """The int32 (sequence, segment) at which each of ``num_sms`` equal shares starts, and the end.

    It is for callers that keep such a tensor. The kernels share out the keys by themselves.
    """
    if not isinstance(context_lens, Tensor) or context_lens.dtype != torch.int32:
        got = getattr(context_lens, "dtype", type(context_lens).__name__)
        raise TypeError(f"context_lens must be a torch.int32 tensor; got {got}")
    if context_lens.dim() not in (1, 2):
        shape = list(context_lens.shape)
        raise ValueError(f"context_lens must have shape [batch] or [batch, next_n]; got {shape}")
    for name, value in (("block_size", block_size), ("num_sms", num_sms)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1; got {value}")
    lengths = context_lens if context_lens.dim() == 1 else context_lens.amax(1)
    segments = -(-lengths // (block_size * _PAGES_PER_SEGMENT))
    firsts = torch.nn.functional.pad(segments.cumsum(0), (1, 0))
    shares = firsts[-1] * torch.arange(num_sms + 1, device=lengths.device) // num_sms
    sequences = torch.searchsorted(firsts[1:], shares, right=True)
    return torch.stack([sequences, shares - firsts[sequences]], 1).int()


@_also_named(rowStarts="cu_seqlen_ks", rowEnds="cu_seqlen_ke", **_TOP_K_NAMES)
def top_k_per_row_prefill(
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Fills ``raw_topk_indices`` [rows, topk_tokens] with where each row's greatest logits are.

    Only ``logits[m, cu_seqlen_ks[m]:cu_seqlen_ke[m]]`` is read. Indices count from the row's start,
    and ascend; a short row is padded with -1. A tie goes to the earlier key.
    """
    rows = {"cu_seqlen_ks": cu_seqlen_ks, "cu_seqlen_ke": cu_seqlen_ke}
    _top_k(logits, rows, raw_topk_indices, num_rows, (stride0, stride1), topk_tokens)


@_also_named(**_TOP_K_NAMES)
def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """As `top_k_per_row_prefill`, for the rows of `fp8_paged_mqa_logits` and its lengths."""
    rows = {"cu_seqlen_ke": _tensor("seq_lens", seq_lens), "next_n": _given("next_n", next_n)}
    _top_k(logits, rows, raw_topk_indices, num_rows, (stride0, stride1), topk_tokens)


def indexer_topk(
    q: Tensor,
    kv: Sequence[Tensor] | Tensor,
    weights: Tensor,
    cu_seq_len_k_start: Tensor | None = None,
    cu_seq_len_k_end: Tensor | None = None,
    topk: int = 2048,
    *,
    context_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Each row's ``topk`` best keys, as `top_k_per_row_prefill` gives them, in bounded memory.

    Contiguous keys are given as to `fp8_mqa_logits`. Without ranges they are one causal sequence,
    whose last row sees them all. Paged keys are given as to `fp8_paged_mqa_logits`, with
    ``context_lens`` and ``block_table``. A positive ``max_seqlen_k`` bounds the keys of any row,
    which lets more rows share the scratch memory.
    """
    ranges, count = (cu_seq_len_k_start, cu_seq_len_k_end), _given("topk", topk)
    if context_lens is None and block_table is None:
        operands = _contiguous(q, kv, weights, *ranges)
        return ops.contiguous({**operands, "max_seqlen_k": max_seqlen_k, "topk": count})
    if cu_seq_len_k_start is not None or cu_seq_len_k_end is not None:
        raise ValueError(
            "cu_seq_len_k_start and cu_seq_len_k_end must be None for paged keys, "
            "whose ranges come from context_lens"
        )
    operands = _paged(q, _tensor("kv", kv), weights, context_lens, block_table)
    return ops.paged({**operands, "max_context_len": max_seqlen_k, "topk": count})


def _top_k(
    logits: Tensor,
    ranges: Mapping[str, object],
    indices: Tensor,
    rows: int,
    strides: tuple[int, int],
    count: int,
) -> None:
    sizes = {"num_rows": rows, "stride0": strides[0], "stride1": strides[1], "topk_tokens": count}
    ops.top_k({"logits": logits, **ranges, "raw_topk_indices": indices, **sizes})


def _contiguous(
    q: Tensor, kv: object, weights: Tensor, starts: Tensor | None, ends: Tensor | None
) -> dict[str, Any]:
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"kv must be a pair (k, scale) of contiguous keys; got {type(kv).__name__}")
    return {
        "q": q,
        "k": _tensor("kv[0]", kv[0]),
        "scale": _tensor("kv[1]", kv[1]),
        "weights": weights,
        "cu_seq_len_k_start": starts,
        "cu_seq_len_k_end": ends,
    }


def _paged(
    q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor | None, table: Tensor | None
) -> dict[str, Any]:
    return {
        "q": q,
        "kv_cache": cache,
        "weights": weights,
        "context_lens": lengths,
        "block_table": table,
    }


def _fp8_queries(q: object, logits_dtype: torch.dtype) -> Tensor:
    if not isinstance(q, tuple | list) or len(q) != 2:
        raise TypeError(f"q must be a pair (values, None); got {type(q).__name__}")
    if q[1] is not None:
        raise ValueError(
            "q[1] must be None: kernelcut takes FP8 queries whose scales are folded into weights, "
            "and no MXFP8 or MXFP4"
        )
    if logits_dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"logits_dtype must be torch.float32 or torch.bfloat16; got {logits_dtype}")
    return _tensor("q[0]", q[0])


def _tensor(name: str, given: object) -> Tensor:
    """For the arguments that the ops know by another name."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(given).__name__}")
    return given


def _given(name: str, count: int | None) -> int:
    """To the ops, None would ask for another kind of call."""
    if count is None:
        raise TypeError(f"{name} must be an integer; got None")
    return count
