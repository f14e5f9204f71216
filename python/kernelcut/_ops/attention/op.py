"""The three ways that a dense or sparse call runs: on a kernel, on the reference, or in a graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from kernelcut import _C
from kernelcut._ops.attention import reference
from kernelcut._ops.cache import nvfp4
from kernelcut._ops.gradients import GradientError
from kernelcut._ops.registration import (
    Arguments,
    define_call,
    is_traced,
    taking_gradients,
    with_defaults,
)
from kernelcut._ops.sparse import scaled_rows
from kernelcut._runtime.dtypes import USUAL_OUTPUT, is_quantised
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.attention.arguments import ATTENTION
from kernelcut.codegen.families.dims import LATENT_DIMS


def attend(call: Arguments) -> Any:
    """Takes any of ATTENTION's arguments."""
    if is_traced():
        return _traced(call)
    # As eager() does, whose frame would cost each call.
    try:
        result = _C.attention(current_router.get(), call, None)
    except GradientError:
        return _traced(call)
    return _on_reference(call) if result is NotImplemented else result


def attend_in_place(call: Arguments, heads_first: bool) -> bool:
    """The quick way for an eager call whose q, k, v and out are whole batches, with no lengths.

    They are [batch, tokens, heads, dim], or [batch, heads, tokens, dim]. It declines a call that
    needs a copy or is wrong, and the caller's general way then serves that or explains it.
    """
    if is_traced():
        return False
    q, k = call["q"], call["k"]
    if not q.is_cpu:
        if not (q.dim() == k.dim() == 4 and q.numel()):
            return False
        tokens = 2 if heads_first else 1
        call |= whole_rows(q, q.shape[tokens], k.shape[tokens])
    try:
        return _C.batched_attention(current_router.get(), call, heads_first) is not NotImplemented
    except (TypeError, ValueError):
        return False


def whole_rows(batched: Tensor, queries: int, keys: int) -> Arguments:
    """The lengths of a batch in which every row is one sequence."""
    return {
        "cu_seqlens_q": equal_offsets(batched, queries),
        "seqused_k": batched.new_full((batched.shape[0],), keys, dtype=torch.int32),
    }


def equal_offsets(batched: Tensor, tokens: int) -> Tensor:
    count = batched.shape[0] + 1
    if not is_traced() and batched.is_cpu:
        return _offsets_on_cpu(count, tokens)
    if tokens == 0:
        return batched.new_zeros(count, dtype=torch.int32)
    return torch.arange(0, count * tokens, tokens, dtype=torch.int32, device=batched.device)


@lru_cache(maxsize=64)
def _offsets_on_cpu(count: int, tokens: int) -> Tensor:
    """A GPU's cannot be kept: it belongs to a stream, or to a graph that has yet to fill it."""
    return torch.arange(count, dtype=torch.int32, device="cpu") * tokens


def eager(call: Arguments, before_launch: Callable[[], object] | None = None) -> Any:
    """``before_launch`` is called once the call has passed its checks and found its kernel."""
    result = _C.attention(current_router.get(), call, before_launch)
    return _on_reference(call) if result is NotImplemented else result


def _traced(call: Arguments) -> Any:
    if call.get("out") is None:
        call = {**call, "out": new_out(call["q"], call["v"]), "out_is_new": True}
    lse = _op(call)
    return (call["out"], lse) if call.get("return_softmax_lse") else call["out"]


def unused_descales(q: Tensor, k: Tensor, v: Tensor) -> dict[str, None]:
    """What an op must get for the descales that an eager call ignores, whatever they are."""
    operands = {"q_descale": q, "k_descale": k, "v_descale": v}
    return {name: None for name, operand in operands.items() if not is_quantised(operand)}


def new_out(q: Tensor, v: Tensor) -> Tensor:
    dim = LATENT_DIMS if scaled_rows.is_cache(v) else v.shape[-1]
    if nvfp4.is_cache(v):
        dim = nvfp4.head_dim(v)
    return q.new_empty((*q.shape[:2], dim), dtype=USUAL_OUTPUT.get(q.dtype, q.dtype))


def _on_reference(given: Arguments) -> Any:
    call = with_defaults(ATTENTION, given)
    q = call["q"]
    out = new_out(q, call["v"]) if call["out"] is None else call["out"]
    del call["descales_are_optional"]
    if call.pop("out_is_new") or call["out"] is None:
        out.zero_()
    lse = q.new_full((q.shape[1], q.shape[0]), -math.inf, dtype=torch.float32)
    starts = call["cu_seqlens_q"]
    if len(q) if starts is None else starts[-1] > starts[0]:
        compute = reference.attention if call["indices"] is None else reference.sparse_attention
        expected = compute(**{**call, "softcap": call["softcap"] or 0.0})
        out[expected.rows] = expected.out.to(out.dtype)
        lse[:, expected.rows] = expected.lse.T.float()
    return (out, lse) if call["return_softmax_lse"] else out


def _run(call: Arguments) -> Tensor:
    """Writes ``out``, and gives the LSE, or an empty tensor if that is not wanted."""
    result = eager(call)
    lse: Tensor = result[1] if call["return_softmax_lse"] else _fake(call)
    return lse


def _fake(call: Arguments) -> Tensor:
    q: Tensor = call["q"]
    shape = (q.shape[1], q.shape[0]) if call["return_softmax_lse"] else (0,)
    return q.new_empty(shape, dtype=torch.float32)


_op = taking_gradients(ATTENTION, define_call(ATTENTION, _run, _fake))
