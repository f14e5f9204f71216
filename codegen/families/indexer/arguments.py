"""The indexer's calls. Those that take queries give logits, or with a ``topk``, indices."""

from ..arguments import (
    COUNT,
    FLAG,
    INTEGER,
    OPTIONAL_COUNT,
    OPTIONAL_TENSOR,
    TENSOR,
    WRITTEN,
    Call,
    basic,
)

CONTIGUOUS = Call(
    "indexer_contiguous",
    (
        basic("q", TENSOR),
        basic("k", TENSOR),
        basic("scale", TENSOR),
        basic("weights", TENSOR),
        basic("cu_seq_len_k_start", OPTIONAL_TENSOR),
        basic("cu_seq_len_k_end", OPTIONAL_TENSOR),
        basic("max_seqlen_k", COUNT),
        basic("clean_logits", FLAG),
        basic("topk", OPTIONAL_COUNT),
    ),
    "Tensor",
)

PAGED = Call(
    "indexer_paged",
    (
        basic("q", TENSOR),
        basic("kv_cache", TENSOR),
        basic("weights", TENSOR),
        basic("context_lens", TENSOR),
        basic("block_table", TENSOR),
        basic("max_context_len", COUNT),  # with a topk, it is max_seqlen_k
        basic("clean_logits", FLAG),
        basic("topk", OPTIONAL_COUNT),
    ),
    "Tensor",
)

TOP_K = Call(
    "indexer_top_k",
    (
        basic("logits", TENSOR),
        basic("cu_seqlen_ks", OPTIONAL_TENSOR),
        basic("cu_seqlen_ke", TENSOR),  # with a next_n, it is seq_lens
        basic("next_n", OPTIONAL_COUNT),
        basic("raw_topk_indices", WRITTEN),
        basic("num_rows", COUNT),
        basic("stride0", INTEGER),
        basic("stride1", INTEGER),
        basic("topk_tokens", COUNT),
    ),
)
