"""The calls that the merge kernel serves: two states, a stack, and one term of a stack."""

from ..arguments import (
    COUNT,
    LSE_BASE,
    OPTIONAL_COUNT,
    OPTIONAL_TENSOR,
    OPTIONAL_WRITTEN,
    TENSOR,
    WRITTEN,
    Argument,
    Call,
    basic,
)

PAIR = Call(
    "merge_attn_states",
    (
        basic("output", WRITTEN),
        basic("prefix_output", TENSOR),
        basic("prefix_lse", TENSOR),
        basic("suffix_output", TENSOR),
        basic("suffix_lse", TENSOR),
        Argument("output_lse", OPTIONAL_WRITTEN),
        Argument("prefill_tokens_with_context", OPTIONAL_COUNT),
        Argument("output_scale", OPTIONAL_TENSOR),
        basic("lse_base", LSE_BASE),
    ),
)

STACK = Call(
    "merge_states",
    (basic("v", TENSOR), basic("s", TENSOR), basic("lse_base", LSE_BASE)),
    "(Tensor, Tensor)",
)

TERM = Call(
    "correct_attn_out",
    (
        basic("out", WRITTEN),
        basic("lses", TENSOR),
        basic("cp_rank", COUNT),
        basic("lse_base", LSE_BASE),
    ),
    "Tensor",
)
