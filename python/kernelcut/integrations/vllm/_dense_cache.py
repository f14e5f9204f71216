"""What a dense layer keeps in vLLM's cache of [pages, KV heads, page size, a token's row]."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.kv_cache_interface import AttentionSpec, MultiComponentSpec

from kernelcut.integrations.vllm import _common as common

NVFP4 = "nvfp4"
# A row of these ends in its key's and its value's fp32 scale, padded to keep the rows aligned.
TOKEN_SCALED = {"fp8_per_token_head": torch.float8_e4m3fn, "int8_per_token_head": torch.int8}
_SCALES_BYTES = 16
_DIM_STEP = 8  # of the head dims that the kernels take
_BLOCK = 16  # dims that share a scale in NVFP4, and that keep a row of any dtype aligned


class Views(NamedTuple):
    keys: Tensor  # [pages, page size, KV heads, dim]
    values: Tensor
    k_scale: Tensor
    v_scale: Tensor


class DenseCache(NamedTuple):
    dtype_name: str  # vLLM's
    dims: tuple[int, int]  # of a key and of a value, with their padding

    @staticmethod
    def of(dtype_name: str, k_dim: int, v_dim: int) -> DenseCache:
        """Zeros pad a head that the kernels do not take, and change no score."""
        step = _BLOCK if dtype_name == NVFP4 else _DIM_STEP
        if k_dim % step or v_dim % step:
            k_dim, v_dim = round_up(k_dim, _BLOCK), round_up(v_dim, _BLOCK)
        return DenseCache(dtype_name, (k_dim, v_dim))

    def call(self) -> dict[str, Any]:
        """The arguments of ``ask`` for reading it."""
        if self.dtype_name in TOKEN_SCALED:
            return {"kv": TOKEN_SCALED[self.dtype_name], "token_scales": True}
        return {"kv": NVFP4 if self.dtype_name == NVFP4 else common.cache_dtype(self.dtype_name)}

    def views(self, cache: Tensor, layer: Any) -> Views:
        if self.dtype_name == NVFP4:
            keys, values = _nvfp4_views(cache, self.dims)
            return Views(keys, values, layer._k_scale, layer._v_scale)
        rows, k_dim = common.typed_cache(cache, self.dtype_name).transpose(1, 2), self.dims[0]
        if self.dtype_name in TOKEN_SCALED:
            rows = rows.view(TOKEN_SCALED[self.dtype_name])
            keys, values, tail = rows.tensor_split((k_dim, sum(self.dims)), -1)
            scales = tail.view(torch.float32)
            return Views(keys, values, scales[..., 0], scales[..., 1])
        keys, values = rows.tensor_split((k_dim,), -1)
        return Views(keys, values, layer._k_scale, layer._v_scale)


def customize_spec(spec: Any) -> Any:
    """vLLM counts a key and a value for each token and head, with no padding and no scales."""
    name = spec.kv_quant_mode.name.lower()
    dims = DenseCache.of(name, spec.head_size, spec.head_size_v).dims
    if name == NVFP4:
        slot_bytes = cdiv(sum(map(_nvfp4_bytes, dims)), 2)
        slots = {"num_head_slots": 2 * spec.num_kv_heads, "state_content_bytes": slot_bytes}
        return Nvfp4Spec(**_fields_of(spec) | slots)
    if name in TOKEN_SCALED:
        return replace(spec, state_content_bytes=sum(dims) + _SCALES_BYTES)
    if dims != (spec.head_size, spec.head_size_v):
        return replace(spec, state_content_bytes=sum(dims) * spec.dtype.itemsize)
    return spec


def _fields_of(spec: Any) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in fields(AttentionSpec) if field.init}


class Nvfp4Spec(AttentionSpec, MultiComponentSpec):
    """A page holds K's values, K's scales, V's values and V's scales, one after the other. So a
    connector that moves some of the heads to another rank must cut each of the four."""

    slice_for_tp_transfer = MultiComponentSpec.slice_for_tp_transfer

    @property
    def components(self) -> dict[str, Any]:
        by_head = _fields_of(self) | {"num_head_slots": None, "page_size_padded": None}
        k_dim, v_dim = DenseCache.of(NVFP4, self.head_size, self.head_size_v).dims
        row_bytes = {
            "k_data": k_dim // 2,
            "k_scale": k_dim // _BLOCK,
            "v_data": v_dim // 2,
            "v_scale": v_dim // _BLOCK,
        }
        return {
            name: AttentionSpec(**by_head | {"state_content_bytes": size})
            for name, size in row_bytes.items()
        }


def _nvfp4_bytes(dim: int) -> int:
    return dim // 2 + dim // _BLOCK


def _nvfp4_views(cache: Tensor, dims: tuple[int, int]) -> list[Tensor]:
    """Heads and tokens keep the order that they have in the page, as connectors expect."""
    pages, slots, page_size, slot_bytes = cache.shape
    heads, by_head = slots // 2, cache.stride(1) >= cache.stride(2)
    if max(cache.stride(1), cache.stride(2)) > max(slots, page_size) * slot_bytes:
        raise ValueError("an NVFP4 page must have no gaps: set VLLM_KV_CACHE_LAYOUT=LBHNC")
    views, offset = [], int(cache.storage_offset())
    for row in map(_nvfp4_bytes, dims):
        strides = (row, page_size * row) if by_head else (heads * row, row)
        shape = (pages, page_size, heads, row)
        views.append(cache.as_strided(shape, (cache.stride(0), *strides, 1), offset))
        offset += page_size * heads * row
    return views
