"""The three ways that a dense or sparse call runs: on a kernel, on the reference, or in a graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelcut import _C
from kernelcut._ops.attention import reference
from kernelcut._ops.cache import nvfp4
from kernelcut._ops.registration import Arguments, define_call, is_traced, with_defaults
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
    result = _C.attention(current_router.get(), call, None)
    return _on_reference(call) if result is NotImplemented else result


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


_op = define_call(ATTENTION, _run, _fake)
