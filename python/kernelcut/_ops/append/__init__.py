"""The append to a KV cache, with its rotary embedding, that compat runs before attention."""
