"""The three ways that a dense or sparse call runs: on a kernel, on the reference, or in a graph."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernelcut import _C
from kernelcut._ops import registration
from kernelcut._ops.attention import reference as _reference
from kernelcut._ops.sparse import scaled_rows
from kernelcut._runtime.routing import current_router

# The arguments of _C.attention, in order, with their types in an op's schema.
_ARGUMENTS = {
    "q": "Tensor",
    "k": "Tensor",
    "v": "Tensor",
    "max_seqlen_q": "SymInt",
    "cu_seqlens_q": "Tensor?",
    "max_seqlen_k": "SymInt",
    "cu_seqlens_k": "Tensor?",
    "seqused_k": "Tensor?",
    "softmax_scale": "float?",
    "causal": "bool",
    "window_size": "SymInt[]?",
    "softcap": "float?",
    "alibi_slopes": "Tensor?",
    "block_table": "Tensor?",
    "return_softmax_lse": "bool",
    "out": "Tensor(a!)",
    "q_descale": "Tensor?",
    "k_descale": "Tensor?",
    "v_descale": "Tensor?",
    "num_splits": "SymInt",
    "s_aux": "Tensor?",
    "lse_base": "str",
    "q_v": "Tensor?",
    "indices": "Tensor?",
}
_WITH_LSE = list(_ARGUMENTS).index("return_softmax_lse")


def attend(*arguments: Any) -> Any:
    return _traced(arguments) if is_compiling() else _eager(arguments)


def _eager(arguments: tuple[Any, ...]) -> Any:
    result = _C.attention(current_router.get(), *arguments)
    if result is NotImplemented:
        return _on_reference(dict(zip(_ARGUMENTS, arguments, strict=True)))
    return result


def _traced(arguments: tuple[Any, ...]) -> Any:
    call = dict(zip(_ARGUMENTS, arguments, strict=True))
    call.update(unused_descales(call["q"], call["k"], call["v"]))
    if call["out"] is None:
        call["out"] = new_out(call["q"], call["v"])
    lse = _op(*call.values())
    return (call["out"], lse) if call["return_softmax_lse"] else call["out"]


def unused_descales(q: Tensor, k: Tensor, v: Tensor) -> dict[str, None]:
    """What an op must get for the descales that an eager call ignores, whatever they are."""
    operands = {"q_descale": q, "k_descale": k, "v_descale": v}
    return {name: None for name, operand in operands.items() if operand.dtype.itemsize > 1}


def new_out(q: Tensor, v: Tensor) -> Tensor:
    dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    dim = scaled_rows.LATENT_DIMS if scaled_rows.is_cache(v) else v.shape[-1]
    return q.new_empty((*q.shape[:2], dim), dtype=dtype)


def _on_reference(call: dict[str, Any]) -> Any:
    q = call["q"]
    out = new_out(q, call["v"]) if call["out"] is None else call["out"]
    lse = q.new_full((q.shape[1], q.shape[0]), -math.inf, dtype=torch.float32)
    starts = call["cu_seqlens_q"]
    if len(q) if starts is None else starts[-1] > starts[0]:
        reference = _reference.attention if call["indices"] is None else _reference.sparse_attention
        expected = reference(**{**call, "softcap": call["softcap"] or 0.0})
        out[expected.rows] = expected.out.to(out.dtype)
        lse[:, expected.rows] = expected.lse.T.float()
    return (out, lse) if call["return_softmax_lse"] else out


def _run(*arguments: Any) -> Tensor:
    """Writes ``out``, and gives the LSE, or an empty tensor if that is not wanted."""
    result = _eager(arguments)
    lse: Tensor = result[1] if arguments[_WITH_LSE] else _fake(*arguments)
    return lse


def _fake(*arguments: Any) -> Tensor:
    q: Tensor = arguments[0]
    shape = (q.shape[1], q.shape[0]) if arguments[_WITH_LSE] else (0,)
    return q.new_empty(shape, dtype=torch.float32)


_PARAMETERS = ", ".join(f"{kind} {name}" for name, kind in _ARGUMENTS.items())
_op = registration.define(f"attention({_PARAMETERS}) -> Tensor", _run, _fake)
