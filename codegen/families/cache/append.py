"""The arguments of an append, which compat.flash_attn_with_kvcache makes before it attends.

Any of q, k and v may be left out. Each is [batch, tokens, heads, dim], or [tokens, heads, dim]
with its offsets.
"""

from ..arguments import COUNT, FLAG, OPTIONAL_TENSOR, OPTIONAL_WRITTEN, TENSOR, Call, basic

APPEND = Call(
    "cache_append",
    (
        basic("cache_seqlens", TENSOR),  # without the new tokens
        basic("block_table", OPTIONAL_TENSOR),  # without it, sequence i owns page i
        basic("k", OPTIONAL_TENSOR),
        basic("v", OPTIONAL_TENSOR),
        basic("cu_seqlens_k_new", OPTIONAL_TENSOR),
        basic("k_cache", OPTIONAL_WRITTEN),
        basic("v_cache", OPTIONAL_WRITTEN),
        basic("k_descale", OPTIONAL_TENSOR, scales="k_cache"),  # 1 if it is left out
        basic("v_descale", OPTIONAL_TENSOR, scales="v_cache"),
        basic("q", OPTIONAL_TENSOR),
        basic("cu_seqlens_q", OPTIONAL_TENSOR),
        basic("turned_q", OPTIONAL_WRITTEN),  # [tokens, heads, dim]: q after the rotary embedding
        basic("rotary_cos", OPTIONAL_TENSOR),  # [positions, pairs]
        basic("rotary_sin", OPTIONAL_TENSOR),
        basic("rotary_seqlens", OPTIONAL_TENSOR),  # cache_seqlens if it is left out
        basic("rotary_interleaved", FLAG),  # a pair is dims 2i and 2i + 1, not i and i + pairs
        basic("queries_in_order", FLAG),  # else all sit at their sequence's first new token
        basic("seqused_k", OPTIONAL_WRITTEN),  # the lengths with the new tokens
        basic("equal_offsets", OPTIONAL_WRITTEN),  # those of sequences of queries_each
        basic("queries_each", COUNT),
    ),
)
