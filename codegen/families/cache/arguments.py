"""The arguments of ``reshape_and_cache``. A graph writes the keys and the values in a call each."""

from ..arguments import COUNT, OPTIONAL_TENSOR, OPTIONAL_WRITTEN, TENSOR, Call, basic

WRITE = Call(
    "reshape_and_cache",
    (
        basic("key", OPTIONAL_TENSOR),
        basic("value", OPTIONAL_TENSOR),
        basic("key_cache", OPTIONAL_WRITTEN),
        basic("value_cache", OPTIONAL_WRITTEN),
        basic("slot_mapping", TENSOR),
        basic("kv_cache_dtype", COUNT),  # which of its names; Python views the caches by it
        basic("k_scale", OPTIONAL_TENSOR, scales="key_cache"),
        basic("v_scale", OPTIONAL_TENSOR, scales="value_cache"),
        # A 3-D k_scale or v_scale comes as one of these, which a graph must know to be written.
        basic("k_scale_cache", OPTIONAL_WRITTEN, scales="key_cache"),
        basic("v_scale_cache", OPTIONAL_WRITTEN, scales="value_cache"),
    ),
)
