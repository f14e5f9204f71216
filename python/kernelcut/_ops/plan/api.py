"""The planning call, with vLLM's signature."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelcut import _C
from kernelcut._ops.registration import Arguments, define_call, is_traced
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.plan.arguments import HEADER_WORDS, PLAN, SEQUENCE_WORDS


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    has_softcap: bool = False,
    num_splits: int = 0,
    *hints: object,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    **named_hints: object,
) -> Tensor:
    """Finds the pages that a step's sequences share, so that attention reads them once.

    Pass the result as ``scheduler_metadata`` to every layer that has this ``block_table`` and
    ``cu_seqlens_q``. It stays right while ``cache_seqlens`` grow. It is made on the device, and
    nothing waits for it. The heads, dims, dtype and window only tell whether sharing pays.

    ``out`` is an int32 buffer that a graph keeps, of at least ``8 + 32 * batch_size`` elements. It
    is written and returned. With no ``block_table`` there is nothing to plan, and the result is
    empty unless it is ``out``.
    """
    if block_table is None or cache_leftpad is not None or num_splits == 1:
        return cache_seqlens.new_empty(0, dtype=torch.int32) if out is None else _cleared(out)
    if page_size is None:
        raise ValueError("page_size must be the keys in a page when block_table is given; got None")
    if cache_seqlens.shape[:1] != (batch_size,):
        raise ValueError(
            f"cache_seqlens must have shape [{batch_size}], as batch_size says; "
            f"got {list(cache_seqlens.shape)}"
        )
    if not 0 < num_heads_kv <= num_heads_q:
        raise ValueError(
            f"num_heads_kv must be from 1 to num_heads_q, {num_heads_q}; got {num_heads_kv}"
        )
    if out is None:
        out = cache_seqlens.new_empty(plan_words(batch_size), dtype=torch.int32)
    call = {
        "out": out,
        "cache_seqlens": cache_seqlens,
        "block_table": block_table,
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": max_seqlen_q,
        "page_size": page_size,
        "group": num_heads_q // num_heads_kv,
        "key_bytes": num_heads_kv * (headdim + (headdim_v or headdim)) * qkv_dtype.itemsize,
        "window_size": window_size,
    }
    (_op if is_traced() else _run)(call)
    return out


def plan_words(batch_size: int) -> int:
    return HEADER_WORDS + SEQUENCE_WORDS * batch_size


def _cleared(plan: Tensor) -> Tensor:
    """A graph that keeps the buffer must not find the last step's plan in it."""
    plan[:HEADER_WORDS] = 0
    return plan


def _run(call: Arguments) -> None:
    if _C.plan_step(current_router.get(), call) is NotImplemented:  # a backend that takes no plan
        _cleared(call["out"])


_op = define_call(PLAN, _run)
