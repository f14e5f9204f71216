"""``flash_attn.layers.rotary``, in torch ops. Each turn is made in fp32 and rounded once."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def _joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of dims by a quarter."""
    first, second = _pairs(x, interleaved)
    return _joined(-second, first, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """``x`` is [..., tokens, heads, dim], and the tables are [..., tokens, pairs]."""
    dims = 2 * cos.shape[-1]
    if dims > x.shape[-1]:
        raise ValueError(f"cos must have at most {x.shape[-1] // 2} columns; got {dims // 2}")
    first, second = _pairs(x[..., :dims].float(), interleaved)
    cos, sin = cos.float().unsqueeze(-2), sin.float().unsqueeze(-2)
    turned = _joined(first * cos - second * sin, first * sin + second * cos, interleaved)
    return torch.cat([turned.to(x.dtype), x[..., dims:]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """``x`` is [batch, tokens, heads, dim], or [tokens, heads, dim] with ``cu_seqlens``.

    The tables are [positions, pairs], and each sequence starts at its ``seqlen_offsets``.
    """
    by_sequence = isinstance(seqlen_offsets, Tensor) and seqlen_offsets.dim() > 0
    starts = torch.as_tensor(seqlen_offsets, device=x.device)
    rows = torch.arange(x.shape[-3], device=x.device)
    longest = len(rows) if cu_seqlens is None else max_seqlen or 0
    if isinstance(seqlen_offsets, int) and seqlen_offsets + longest > len(cos):
        raise ValueError(f"cos must have {seqlen_offsets + longest} rows or more; got {len(cos)}")
    if cu_seqlens is None:
        positions = rows + starts[..., None]
    else:
        sequences = torch.searchsorted(cu_seqlens[1:-1].long(), rows, right=True)
        positions = rows - cu_seqlens[sequences] + (starts[sequences] if by_sequence else starts)
        positions = torch.where(rows < cu_seqlens[-1], positions, 0)
    turned = apply_rotary_emb_torch(x, cos[positions], sin[positions], interleaved)
    return x.copy_(turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """The same, as ``flash_attn.ops.triton.rotary`` spells it. ``conjugate`` turns back."""
    sin = -sin if conjugate else sin
    return apply_rotary_emb(
        x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen
    )


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns the queries and the keys in place.

    ``qkv`` is [batch, tokens, 3, heads, dim], or [batch, tokens, all their heads, dim] with
    ``num_heads_q``.
    """
    if qkv.dim() == 5:
        q, k = qkv[:, :, 0], qkv[:, :, 1]
    elif num_heads_q is None:
        raise ValueError("num_heads_q must be an integer when qkv has 4 dims; got None")
    else:
        q, k = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q : (qkv.shape[2] + num_heads_q) // 2]
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(k, cos_k, sin_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turns the keys of [batch, tokens, 2, heads, dim] in place."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and applies them in place. ``scale_base`` adds XPos's decay.

    Models read the tables for ``flash_attn_with_kvcache``, so those have upstream's names.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, base, interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0)
        self._cos_k_cached = self._sin_k_cached = torch.empty(0)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, device=device).float() / self.dim)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        held = self._cos_cached
        if seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype):
            return
        self._seq_len_cached = seqlen
        # Casting a model rounds its buffers, and far positions need every bit of the frequencies.
        exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies
        decay: float | Tensor = 1.0
        if self.scale_base is not None:
            rates = (torch.arange(0, self.dim, 2, device=device) / self.dim + 0.4) / 1.4
            decay = rates ** ((positions - seqlen // 2) / self.scale_base)
        tables = angles.cos(), angles.sin()
        self._cos_cached, self._sin_cached = ((each * decay).to(dtype) for each in tables)
        self._cos_k_cached, self._sin_k_cached = ((each / decay).to(dtype) for each in tables)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With ``kv``, ``qkv`` holds only the queries, and the result is the pair of them."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        of_q, of_k = (self._cos_cached, self._sin_cached), (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
