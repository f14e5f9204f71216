"""The merge calls. The extension validates them, and says when the reference is to serve one."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcut import _C
from kernelcut._ops import registration
from kernelcut._ops.merge import reference
from kernelcut._runtime.routing import current_router


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
    *,
    lse_base: str = "e",
) -> None:
    """Merges attention over two disjoint sets of keys into ``output`` and ``output_lse``.

    Outputs are [tokens, heads, dim], and each LSE is fp32 [heads, tokens] in base ``lse_base``.
    Either infinity marks an empty side, and two of them give 0 with an LSE of -inf. Tokens from
    ``prefill_tokens_with_context`` on take the suffix alone. An FP8 ``output`` is divided by
    ``output_scale``. The results may be written over one of the sides.
    """
    (_pair_op if torch.compiler.is_compiling() else _pair)(
        output,
        prefix_output,
        prefix_lse,
        suffix_output,
        suffix_lse,
        output_lse,
        prefill_tokens_with_context,
        output_scale,
        lse_base,
    )


def merge_states(v: Tensor, s: Tensor, *, lse_base: str) -> tuple[Tensor, Tensor]:
    """Merges outputs ``v`` [tokens, states, heads, dim] by LSEs ``s`` [tokens, states, heads].

    Returns the output [tokens, heads, dim] and its LSE [tokens, heads]. ``lse_base`` is "e" or "2".
    It has no default, because FlashInfer's function of this name takes 2 and the rest here take e.
    """
    return (_stack_op if torch.compiler.is_compiling() else _stack)(v, s, lse_base)


def keep_term(out: Tensor, lses: Tensor, index: int, lse_base: str) -> Tensor:
    """Turns the output of state ``index`` into its term of the merged sum. Gives the merged LSE."""
    return (_term_op if torch.compiler.is_compiling() else _term)(out, lses, index, lse_base)


def _pair(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None,
    tokens_with_prefix: int | None,
    scale: Tensor | None,
    base: str,
) -> None:
    sides = prefix_output, prefix_lse, suffix_output, suffix_lse
    router = current_router.get()
    result = _C.merge_pair(router, output, *sides, output_lse, tokens_with_prefix, scale, base)
    if result is NotImplemented:
        expected = reference.merge_pair(*sides, tokens_with_prefix, base)
        output.copy_(expected.scaled(output.dtype, scale)[0])
        if output_lse is not None:
            output_lse.copy_(expected.lse.T)


def _stack(v: Tensor, s: Tensor, base: str) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = _C.merge_stack(current_router.get(), v, s, base)
    if result is not NotImplemented:
        return result
    expected = reference.merge(v.movedim(1, 0), s.movedim(1, 0), base)
    out, lse = _new_stack_results(v, s, base)
    return out.copy_(expected.out), lse.copy_(expected.lse)


def _term(out: Tensor, lses: Tensor, index: int, base: str) -> Tensor:
    lse: Tensor = _C.merge_term(current_router.get(), out, lses, index, base)
    if lse is not NotImplemented:
        return lse
    expected = reference.term(out, lses, index, base)
    out.copy_(expected.out)
    return _new_term_lse(out, lses, index, base).copy_(expected.lse)


def _new_stack_results(v: Tensor, s: Tensor, base: str) -> tuple[Tensor, Tensor]:
    tokens, _, heads, dim = v.shape
    return v.new_empty(tokens, heads, dim), s.new_empty(tokens, heads)


def _new_term_lse(out: Tensor, lses: Tensor, index: int, base: str) -> Tensor:
    return lses.new_empty(out.shape[:2])


_pair_op = registration.define(
    "merge_attn_states(Tensor(a!) output, Tensor prefix_output, Tensor prefix_lse, "
    "Tensor suffix_output, Tensor suffix_lse, Tensor(b!)? output_lse, "
    "SymInt? prefill_tokens_with_context, Tensor? output_scale, str lse_base) -> ()",
    _pair,
)
_stack_op = registration.define(
    "merge_states(Tensor v, Tensor s, str lse_base) -> (Tensor, Tensor)", _stack, _new_stack_results
)
_term_op = registration.define(
    "correct_attn_out(Tensor(a!) out, Tensor lses, SymInt cp_rank, str lse_base) -> Tensor",
    _term,
    _new_term_lse,
)
