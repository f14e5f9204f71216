"""The merge calls. The extension validates them, and says when the reference is to serve one."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from kernelcut import _C
from kernelcut._ops.merge import reference
from kernelcut._ops.registration import Arguments, eager_or_op
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.merge.arguments import PAIR, STACK, TERM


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
    _pair_op(
        {
            "output": output,
            "prefix_output": prefix_output,
            "prefix_lse": prefix_lse,
            "suffix_output": suffix_output,
            "suffix_lse": suffix_lse,
            "output_lse": output_lse,
            "prefill_tokens_with_context": prefill_tokens_with_context,
            "output_scale": output_scale,
            "lse_base": lse_base,
        }
    )


def merge_states(v: Tensor, s: Tensor, *, lse_base: str) -> tuple[Tensor, Tensor]:
    """Merges outputs ``v`` [tokens, states, heads, dim] by LSEs ``s`` [tokens, states, heads].

    Returns the output [tokens, heads, dim] and its LSE [tokens, heads]. ``lse_base`` is "e" or "2".
    It has no default, because FlashInfer's function of this name takes 2 and the rest here take e.
    """
    return _stack_op({"v": v, "s": s, "lse_base": lse_base})


def keep_term(out: Tensor, lses: Tensor, index: int, lse_base: str) -> Tensor:
    """Turns the output of state ``index`` into its term of the merged sum. Gives the merged LSE."""
    call = {"out": out, "lses": lses, "cp_rank": index, "lse_base": lse_base}
    return _term_op(call)


def _pair(call: Arguments) -> None:
    if _C.merge_attn_states(current_router.get(), call) is not NotImplemented:
        return
    sides = call["prefix_output"], call["prefix_lse"], call["suffix_output"], call["suffix_lse"]
    expected = reference.merge_pair(*sides, call["prefill_tokens_with_context"], call["lse_base"])
    call["output"].copy_(expected.scaled(call["output"].dtype, call["output_scale"])[0])
    if call["output_lse"] is not None:
        call["output_lse"].copy_(expected.lse.T)


def _stack(call: Arguments) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = _C.merge_states(current_router.get(), call)
    if result is not NotImplemented:
        return result
    expected = reference.merge(call["v"].movedim(1, 0), call["s"].movedim(1, 0), call["lse_base"])
    out, lse = _new_stack_results(call)
    return out.copy_(expected.out), lse.copy_(expected.lse)


def _term(call: Arguments) -> Tensor:
    lse: Tensor = _C.correct_attn_out(current_router.get(), call)
    if lse is not NotImplemented:
        return lse
    expected = reference.term(call["out"], call["lses"], call["cp_rank"], call["lse_base"])
    call["out"].copy_(expected.out)
    return _new_term_lse(call).copy_(expected.lse)


def _new_stack_results(call: Arguments) -> tuple[Tensor, Tensor]:
    tokens, _, heads, dim = call["v"].shape
    return call["v"].new_empty(tokens, heads, dim), call["s"].new_empty(tokens, heads)


def _new_term_lse(call: Arguments) -> Tensor:
    lse: Tensor = call["lses"].new_empty(call["out"].shape[:2])
    return lse


_pair_op = eager_or_op(PAIR, _pair)
_stack_op: Callable[[Arguments], tuple[Tensor, Tensor]] = eager_or_op(
    STACK, _stack, _new_stack_results
)
_term_op: Callable[[Arguments], Tensor] = eager_or_op(TERM, _term, _new_term_lse)
