"""The writes to, and the gathers from, the FP8 caches that hold their own descales.

Each public function is one of these two calls with a layout, which also picks the errors' names.
"""

from ..arguments import COUNT, FLAG, OPTIONAL_TENSOR, OPTIONAL_WRITTEN, TENSOR, WRITTEN, Call, basic

# Rows of 656 bytes, pages of 584 bytes a token, and the indexer's pages.
SCALED_ROWS, EXPONENT_ROWS, INDEXER_PAGES = range(3)

SCALED_WRITE = Call(
    "scaled_cache_write",
    (
        basic("layout", COUNT),
        basic("values", TENSOR),
        basic("rope", OPTIONAL_TENSOR),  # unless it follows the values
        basic("cache", WRITTEN),
        basic("slot_mapping", TENSOR),
        basic("block_size", COUNT),  # of EXPONENT_ROWS
        basic("quant_block_size", COUNT),  # of INDEXER_PAGES
        basic("powers_of_two", FLAG),
    ),
)

SCALED_GATHER = Call(
    "scaled_cache_gather",
    (
        basic("layout", COUNT),
        basic("cache", TENSOR),
        basic("out", WRITTEN),
        basic("dst_scale", OPTIONAL_WRITTEN),
        basic("block_table", TENSOR),
        basic("starts_or_lengths", TENSOR),
        basic("seq_starts", OPTIONAL_TENSOR),
        basic("gather_lens", OPTIONAL_TENSOR),
        basic("batch_size", COUNT),
        basic("block_size", COUNT),
        basic("offset", COUNT),
    ),
)
