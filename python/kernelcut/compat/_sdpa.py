"""torch's ``scaled_dot_product_attention``, on the native call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcut.compat._arguments import checked, dense_rows
from kernelcut.compat._attention import attend_batched


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over [..., heads, tokens, dim] tensors, whose leading dims broadcast.

    As in torch, ``is_causal`` aligns top-left, and ``attn_mask`` broadcasts to
    [..., heads, queries, keys] and is either boolean or added to the scores.
    """
    _check_shapes(query, key, value)
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (each[(None,) * (max(rank, 4) - each.dim())] for each in (query, key, value))
    heads = _count_heads(q, k, v, enable_gqa)
    leading = q.shape[:-3], k.shape[:-3], v.shape[:-3]
    batch = torch.broadcast_shapes(*leading)  # type: ignore[no-untyped-call]
    queries, keys = q.shape[-2], k.shape[-2]

    options: dict[str, Any] = {"dropout_p": dropout_p}
    if variant := getattr(attn_mask, "variant", None):  # from torch.nn.attention.bias
        attn_mask, is_causal = None, variant.name == "UPPER_LEFT"
        options["causal"] = not is_causal
    # The native call aligns bottom-right. Top-left, no query sees past the last one's position.
    seen = min(queries, keys) if is_causal else keys
    if is_causal:
        options["window_size"] = (-1, queries - seen)
    if attn_mask is not None:
        options["attn_mask"] = _by_token(attn_mask, (*batch, heads, queries, keys), seen)

    kv_heads = k.shape[-3] if k.shape[-3] == v.shape[-3] else heads
    out, _ = attend_batched(
        _token_major(q, batch, heads),
        _token_major(k[..., :seen, :], batch, kv_heads),
        _token_major(v[..., :seen, :], batch, kv_heads),
        False,
        scale,
        **options,
    )
    return out.transpose(1, 2).reshape((*batch, heads, queries, v.shape[-1])[-rank:])


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        leading = tensor.shape[:-2] if isinstance(tensor, Tensor) else ()
        checked(name, tensor, (*leading, "tokens", "head dim"))
    checked("key", key, (*key.shape[:-1], query.shape[-1]))
    checked("value", value, (*value.shape[:-2], key.shape[-2], "head dim"))


def _count_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> int:
    counts = [each.shape[-3] for each in (q, k, v)]
    heads = counts[0] if enable_gqa else max(counts)
    for count in counts:
        if not (count in (1, heads) or (enable_gqa and count and heads % count == 0)):
            wanted = "divide those of query" if enable_gqa else "match, or pass enable_gqa=True"
            raise ValueError(f"the heads of key and value must {wanted}; got {counts}")
    return heads


def _token_major(tensor: Tensor, batch: torch.Size, heads: int) -> Tensor:
    """[batch, tokens, heads, dim]"""
    if tensor.shape[-3] != heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4).transpose(1, 2)


def _by_token(mask: Tensor, shape: tuple[int, ...], seen: int) -> Tensor:
    """[tokens, heads, keys], or [tokens, keys] for a mask that the heads share."""
    checked("attn_mask", mask, getattr(mask, "shape", ()))
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"attn_mask must broadcast to {list(shape)}; got {list(mask.shape)}")
    rows = mask.expand(shape)[..., :seen].transpose(-2, -3)
    if mask.dim() < 3 or mask.shape[-3] == 1:
        return dense_rows(rows[..., 0, :].flatten(0, -2))
    return dense_rows(rows.flatten(0, -3))
