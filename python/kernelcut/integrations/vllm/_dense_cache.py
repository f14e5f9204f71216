"""What a dense layer keeps in vLLM's cache of [pages, KV heads, page size, a token's row]."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcut._ops.cache import nvfp4
from kernelcut.integrations.vllm import _common as common

NVFP4 = "nvfp4"
# A row of these ends in its key's and its value's fp32 scale, padded to keep the rows aligned.
TOKEN_SCALED = {"fp8_per_token_head": torch.float8_e4m3fn, "int8_per_token_head": torch.int8}
_SCALES_BYTES = 16


class Views(NamedTuple):
    keys: Tensor  # [pages, page size, KV heads, dim]
    values: Tensor
    k_scale: Tensor
    v_scale: Tensor


class DenseCache(NamedTuple):
    dtype_name: str  # vLLM's
    head_size: int

    def row_bytes(self) -> int | None:
        """None when vLLM's own count, a key and a value, is right."""
        if self.dtype_name in TOKEN_SCALED:
            return 2 * self.head_size + _SCALES_BYTES
        return 2 * nvfp4.row_bytes(self.head_size) if self.dtype_name == NVFP4 else None

    def call(self) -> dict[str, Any]:
        """The arguments of ``ask`` for reading it."""
        if self.dtype_name in TOKEN_SCALED:
            return {"kv": TOKEN_SCALED[self.dtype_name], "token_scales": True}
        return {"kv": NVFP4 if self.dtype_name == NVFP4 else common.cache_dtype(self.dtype_name)}

    def views(self, cache: Tensor, layer: Any) -> Views:
        rows, dim = common.typed_cache(cache, self.dtype_name).transpose(1, 2), self.head_size
        if self.dtype_name in TOKEN_SCALED:
            keys, values, tail = rows.view(TOKEN_SCALED[self.dtype_name]).tensor_split(
                (dim, 2 * dim), -1
            )
            scales = tail.view(torch.float32)
            return Views(keys, values, scales[..., 0], scales[..., 1])
        if self.dtype_name == NVFP4:
            keys, values = _halves_of_pages(cache)
        else:
            keys, values = rows.tensor_split((dim,), -1)
        return Views(keys, values, layer._k_scale, layer._v_scale)


def _halves_of_pages(cache: Tensor) -> tuple[Tensor, ...]:
    """NVFP4 keeps a page's scales after its values, so keys and values each need half a page."""
    pages, heads, page_size, row = cache.shape
    in_memory_order = cache if cache.stride(1) > cache.stride(2) else cache.transpose(1, 2)
    halves = in_memory_order.view(pages, -1).view(pages, 2, heads, page_size, row // 2)
    return halves.transpose(2, 3).unbind(1)
