"""``flash_attn.bert_padding``: from padded batches to packed tokens, and back."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input[indices], input.detach()


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """``first_axis_dim`` rows of zeros, with ``values`` at ``indices``."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """[batch, seqlen, ...], from the tokens and the indices that ``unpad_input`` gave."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(rows, 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [batch, seqlen, ...] that either [batch, seqlen] mask keeps.

    Returns them, their indices, ``cu_seqlens``, the longest length, and how many tokens of each
    sequence ``attention_mask`` keeps.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return (*_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The same, where a row of the mask lists the lengths of the sequences that share that row."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _pack(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return states.flatten(0, 1)[indices], indices, offsets, max(lengths.tolist(), default=0)
