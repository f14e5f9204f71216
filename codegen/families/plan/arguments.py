"""The call that makes a plan."""

from ..arguments import COUNT, OPTIONAL_TENSOR, TENSOR, WINDOW, WRITTEN, Call, basic

PLAN = Call(
    "plan_step",
    (
        basic("out", WRITTEN),
        basic("cache_seqlens", TENSOR),
        basic("block_table", TENSOR),
        basic("cu_seqlens_q", OPTIONAL_TENSOR),
        basic("max_seqlen_q", COUNT),
        basic("page_size", COUNT),
        basic("group", COUNT),  # query heads for each KV head
        basic("key_bytes", COUNT),  # of K and V, over all heads
        basic("window_size", WINDOW),
    ),
)

# The int32 words of a plan. csrc/common/plan_params.h has their layout, and asserts these.
HEADER_WORDS, SEQUENCE_WORDS = 8, 32
