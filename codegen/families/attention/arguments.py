"""The arguments of an attention call, dense or sparse."""

from __future__ import annotations

from ... import Feature
from ..arguments import (
    COUNT,
    FLAG,
    INTEGER,
    LSE_BASE,
    NUMBER,
    OPTIONAL_COUNT,
    OPTIONAL_TENSOR,
    OPTIONAL_WRITTEN,
    TENSOR,
    WINDOW,
    Argument,
    Call,
    Use,
    basic,
)
from ..rows import ROW_LAYOUTS

# What csrc/common/mask.h applies. A kernel that is built on it accepts them all.
MASKS = (
    Argument("attention_chunk", OPTIONAL_COUNT, use=Use(bool, "{0}.value_or(0) != 0")),
    Argument("dynamic_causal", OPTIONAL_TENSOR),
    Argument("key_ranges", OPTIONAL_TENSOR),
    Argument("attn_mask", OPTIONAL_TENSOR),
    Argument("cp_world_size", OPTIONAL_COUNT, use=Use(lambda n: (n or 1) > 1, "{0} > 1")),
    Argument("cp_rank", OPTIONAL_COUNT, use=Use(bool, "{0} > 0")),
    Argument("cp_tot_seqused_k", OPTIONAL_TENSOR),
)

ATTENTION = Call(
    "attention",
    (
        basic("q", TENSOR),
        basic("k", TENSOR),
        basic("v", TENSOR),
        Argument("causal", FLAG),
        Argument("window_size", WINDOW),
        basic("max_seqlen_q", COUNT),
        basic("cu_seqlens_q", OPTIONAL_TENSOR),
        basic("max_seqlen_k", COUNT),
        basic("cu_seqlens_k", OPTIONAL_TENSOR),
        Argument("seqused_k", OPTIONAL_TENSOR),
        basic("block_table", OPTIONAL_TENSOR),
        basic("indices", OPTIONAL_TENSOR),  # makes the call sparse, and cu_seqlens_q optional
        Argument("q_v", OPTIONAL_TENSOR),
        basic("q_descale", OPTIONAL_TENSOR, scales="q"),
        basic("k_descale", OPTIONAL_TENSOR, scales="k"),
        basic("v_descale", OPTIONAL_TENSOR, scales="v"),
        basic("descales_are_optional", FLAG),  # a missing one is then 1
        basic("softmax_scale", NUMBER),
        Argument("softcap", NUMBER),
        Argument("alibi_slopes", OPTIONAL_TENSOR),
        Argument("s_aux", OPTIONAL_TENSOR),
        Argument("num_splits", INTEGER, use=Use(lambda splits: splits == 1, "{0} == 1")),
        Argument("return_softmax_lse", FLAG),
        basic("lse_base", LSE_BASE),
        basic("out", OPTIONAL_WRITTEN),
        *MASKS,
        basic("scheduler_metadata", OPTIONAL_TENSOR),  # a plan, which any kernel may ignore
        basic("out_is_new", FLAG),  # a graph allocated it, so its padding rows are to be cleared
    ),
    "Tensor",
)

TOKEN_SCALES = Feature("token_scales")  # k_descale or v_descale has a value for each token and head

# How a call at MLA's head dims can differ from MLA. At other head dims, no call has these.
LATENT_FORMS = (
    Feature("separate_v"),  # v is no view of k, and there is no q_v
    *(Feature(each.feature) for each in ROW_LAYOUTS.values()),  # the cache holds its own descales
    Feature("kv_heads", lambda heads: heads is not None and heads > 1),
    Feature("few_rows"),  # the heads times the usual count of queries are at most FEW_ROWS
    Feature("vast"),  # about 2^42 pairs of a row and a key
)
