"""torch's ``scaled_dot_product_attention``, on the native call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from kernelcut._ops.attention.op import attend_in_place
from kernelcut.compat._arguments import checked, dense_rows
from kernelcut.compat._attention import attend_batched

_FUSES_MORE = torch.__version__ >= "2.14"  # calls with no batch dim, or with one KV head for all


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
    if _is_any_autocast_enabled():
        query, key, value, attn_mask = map(_autocast, (query, key, value, attn_mask))
    if type(query) is type(key) is Tensor and (attn_mask is None or type(attn_mask) is Tensor):
        q_shape, k_shape = query.shape, key.shape
        if (
            len(q_shape) == len(k_shape) == 4
            and (enable_gqa or q_shape[1] == k_shape[1])
            and not (dropout_p or (is_causal and q_shape[2] != k_shape[2]))
        ):
            out = torch.empty_like(query)
            call = {
                "q": query,
                "k": key,
                "v": value,
                "causal": is_causal,
                "softmax_scale": scale,
                "out": out,
                "attn_mask": attn_mask,
            }
            if attend_in_place(call, heads_first=True):
                return out
    out = _broadcast(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if not _keeps_layout(query, key, value, attn_mask, enable_gqa):
        return out.contiguous()
    laid_out = torch.empty_like(query, dtype=out.dtype)
    return out if laid_out.stride() == out.stride() else laid_out.copy_(out)


def _autocast(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor) or hasattr(tensor, "variant"):
        return tensor
    device = tensor.device.type
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_cast and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _keeps_layout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> bool:
    """torch's fused kernels lay their result out like the query. Its other calls are contiguous."""
    rank = query.dim()
    if not (rank == 4 or (rank == 3 and _FUSES_MORE)):
        return False
    return (
        key.dim() == rank
        and key.shape == value.shape
        and key.shape[:-3] == query.shape[:-3]
        and (enable_gqa or key.shape[-3] == query.shape[-3] or (key.shape[-3] == 1 and _FUSES_MORE))
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and (mask is None or hasattr(mask, "variant") or mask.dim() in (2, rank))
    )


def _broadcast(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Any call, with a token-major result."""
    _check_shapes(query, key, value)
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_dims(each, max(rank, 4)) for each in (query, key, value))
    heads = _count_heads(q, k, v, enable_gqa)
    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])  # type: ignore[no-untyped-call]
    queries, keys = q.shape[-2], k.shape[-2]

    options: dict[str, Any] = {"dropout_p": dropout_p}
    if variant := getattr(attn_mask, "variant", None):  # from torch.nn.attention.bias
        attn_mask, is_causal = None, variant.name == "UPPER_LEFT"
        options["causal"] = not is_causal
    # The native call aligns bottom-right. Top-left, no query sees past the last one's position.
    seen = min(queries, keys) if is_causal else keys
    if is_causal:
        options["window_size"] = (-1, queries - seen)
    if seen < keys:
        k, v = k[..., :seen, :], v[..., :seen, :]
    if attn_mask is not None:
        options["attn_mask"] = _by_sequence(attn_mask, (*batch, heads, queries, keys), seen)

    kv_heads = k.shape[-3] if k.shape[-3] == v.shape[-3] else heads
    out, _ = attend_batched(
        _token_major(q, batch, heads),
        _token_major(k, batch, kv_heads),
        _token_major(v, batch, kv_heads),
        False,
        scale,
        **options,
    )
    out = out.transpose(1, 2)
    return out if rank == 4 else out.reshape((*batch, heads, queries, v.shape[-1])[-rank:])


def _with_dims(tensor: Tensor, dims: int) -> Tensor:
    return tensor if tensor.dim() == dims else tensor[(None,) * (dims - tensor.dim())]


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


def _one_batch_dim(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.shape[:-3] != batch:
        tensor = tensor.expand(*batch, -1, -1, -1)
    return tensor if len(batch) == 1 else tensor.flatten(0, -4)


def _token_major(tensor: Tensor, batch: torch.Size, heads: int) -> Tensor:
    """[batch, tokens, heads, dim]"""
    if tensor.shape[-3] == 1:
        tensor = tensor.expand(*tensor.shape[:-3], heads, -1, -1)
    elif tensor.shape[-3] != heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    return _one_batch_dim(tensor, batch).transpose(1, 2)


def _by_sequence(mask: Tensor, shape: tuple[int, ...], seen: int) -> Tensor:
    """[batch, heads or 1, queries or 1, seen]"""
    checked("attn_mask", mask, getattr(mask, "shape", ()))
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"attn_mask must broadcast to {list(shape)}; got {list(mask.shape)}")
    mask = _with_dims(mask, len(shape))
    rows = dense_rows(mask.expand(*mask.shape[:-1], shape[-1])[..., :seen])
    return _one_batch_dim(rows, shape[:-3])
