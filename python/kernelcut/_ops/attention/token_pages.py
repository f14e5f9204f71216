"""Any cache as pages of one token, so that a block table can pick single keys with no copy."""

from __future__ import annotations

import math

from torch import Tensor


def page_steps(cache: Tensor) -> tuple[int, int]:
    """How many of `as_token_pages`' pages one step spans, in each of the first two dims."""
    steps, _ = _steps_and_stride(cache)
    return steps


def as_token_pages(cache: Tensor) -> Tensor:
    """Views [pages or batch, tokens, heads, dim] as [any, 1, heads, dim], whatever its strides."""
    outer, tokens, *row = cache.shape
    (outer_step, token_step), stride = _steps_and_stride(cache)
    pages = (outer - 1) * outer_step + (tokens - 1) * token_step + 1
    return cache.as_strided((pages, 1, *row), (stride, stride, *cache.stride()[2:]))


def _steps_and_stride(cache: Tensor) -> tuple[tuple[int, int], int]:
    outer, token = (cache.stride(dim) if cache.shape[dim] > 1 else 0 for dim in (0, 1))
    stride = math.gcd(outer, token) or cache.shape[-1]
    return (outer // stride, token // stride), stride
