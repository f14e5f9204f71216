"""Attention that leaves out each sequence's first keys, by reading pages of one token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelcut._ops.attention import op as attention
from kernelcut._ops.attention.token_pages import as_token_pages, page_steps
from kernelcut._ops.registration import Arguments, define_call, is_traced
from kernelcut.codegen.families.arguments import TENSOR, Call, basic
from kernelcut.codegen.families.attention.arguments import ATTENTION
from kernelcut.compat._layout import CacheLayout

_PAST_PADDING = Call(
    "attention_past_padding",
    (
        *(each for each in ATTENTION.arguments if not each.kind.is_written),
        basic("leftpad", TENSOR),
    ),
    "(Tensor, Tensor)",
)


def attend_past_padding(call: Arguments, leftpad: Tensor, before_launch: Callable[[], None]) -> Any:
    if is_traced():
        before_launch()
        # An op of its own, because inductor in torch 2.11 drops the offset of a view's as_strided.
        out, lse = _op(call | {"leftpad": leftpad})
    else:
        out, lse = _attend(call | {"leftpad": leftpad}, before_launch)
    return (out, lse) if call["return_softmax_lse"] else out


def _attend(call: Arguments, before_launch: Callable[[], None] | None = None) -> Any:
    k, v, leftpad = call["k"], call["v"], call.pop("leftpad")
    if page_steps(v) != page_steps(k):  # one table must lead to both
        raise ValueError(
            "v_cache must be laid out like k_cache when cache_leftpad is given; "
            f"got strides {list(v.stride())} and {list(k.stride())}"
        )
    cache = CacheLayout(k, v, call["block_table"])
    sequences = torch.arange(len(leftpad), device=k.device)[:, None]
    positions = leftpad[:, None] + torch.arange(cache.capacity, device=k.device)
    by_token = {
        "k": as_token_pages(k),
        "v": as_token_pages(v),
        "seqused_k": call["seqused_k"] - leftpad,
        "block_table": cache.addresses(sequences, positions, *page_steps(k)).int(),
        "return_softmax_lse": True,
    }
    return attention.eager(call | by_token, before_launch)


def _fake(call: Arguments) -> tuple[Tensor, Tensor]:
    q = call["q"]
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
    return attention.new_out(q, call["v"]), lse


_op = define_call(_PAST_PADDING, _attend, _fake)
