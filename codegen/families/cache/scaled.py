"""The writes to, and the gathers from, the FP8 caches that hold their own descales."""

from ..arguments import COUNT, FLAG, OPTIONAL_COUNT, OPTIONAL_TENSOR, TENSOR, WRITTEN, Call, basic

CONCAT_ROWS = Call(
    "concat_rows",
    (
        basic("kv_c", TENSOR),
        basic("k_pe", TENSOR),  # with no dims, it stands for zeros
        basic("kv_cache", WRITTEN),
        basic("slot_mapping", TENSOR),
    ),
)

INSERT_ROWS = Call(
    "insert_rows",
    (
        basic("k", TENSOR),
        basic("k_cache", WRITTEN),
        basic("slot_mapping", TENSOR),
        basic("block_size", OPTIONAL_COUNT),
        basic("bytes_per_token", OPTIONAL_COUNT),
    ),
)

INSERT_INDEX_KEYS = Call(
    "insert_index_keys",
    (
        basic("k", TENSOR),
        basic("kv_cache", WRITTEN),
        basic("slot_mapping", TENSOR),
        basic("quant_block_size", COUNT),
        basic("powers_of_two", FLAG),
    ),
)

GATHER_ROWS = Call(
    "gather_rows",
    (
        basic("src_cache", TENSOR),
        basic("dst", WRITTEN),
        basic("block_table", TENSOR),
        basic("workspace_starts", TENSOR),
        basic("batch_size", COUNT),
        basic("seq_starts", OPTIONAL_TENSOR),
    ),
)

GATHER_LAST_ROWS = Call(
    "gather_last_rows",
    (
        basic("out", WRITTEN),
        basic("k_cache", TENSOR),
        basic("seq_lens", TENSOR),
        basic("gather_lens", OPTIONAL_TENSOR),
        basic("block_table", TENSOR),
        basic("block_size", COUNT),
        basic("offset", COUNT),
    ),
)

GATHER_INDEX_KEYS = Call(
    "gather_index_keys",
    (
        basic("kv_cache", TENSOR),
        basic("dst_k", WRITTEN),
        basic("dst_scale", WRITTEN),
        basic("block_table", TENSOR),
        basic("cu_seq_lens", TENSOR),
    ),
)

CALLS = (
    CONCAT_ROWS,
    INSERT_ROWS,
    INSERT_INDEX_KEYS,
    GATHER_ROWS,
    GATHER_LAST_ROWS,
    GATHER_INDEX_KEYS,
)
