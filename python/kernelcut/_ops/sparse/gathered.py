"""FlashAttention-4's spelling of sparse attention, as a call of the sparse op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcut._ops.registration import Arguments
from kernelcut.codegen.families.attention.arguments import ATTENTION
from kernelcut.codegen.families.sparse import FAMILY

_ACCEPTED = {feature.name for feature in FAMILY.accepted_features}
_REFUSED = [feature for feature in ATTENTION.features if feature.name not in _ACCEPTED]


def within_lengths(indices: Tensor, lengths: Tensor | None) -> Tensor:
    """Indices with -1 from each token's column ``lengths[token]`` on."""
    if lengths is None:
        return indices
    _require_ints("indices", indices)
    _require_ints("gather_kv_valid_length", lengths)
    if lengths.shape != indices.shape[:1] or lengths.device != indices.device:
        raise ValueError(
            f"gather_kv_valid_length must have shape {list(indices.shape[:1])} on "
            f"{indices.device}, as the indices have; got {list(lengths.shape)} on {lengths.device}"
        )
    columns = torch.arange(indices.shape[-1], dtype=torch.int32, device=indices.device)
    return torch.where(columns < lengths.view(-1, *[1] * (indices.dim() - 1)), indices, -1)


def as_sparse(call: Arguments, indices: Any, lengths: Tensor | None) -> Arguments:
    """The arguments of a dense call, for attention to ``gather_kv_indices`` alone."""
    _require_ints("gather_kv_indices", indices)
    for feature in _REFUSED:
        if feature.used(call.get(feature.name)):
            raise ValueError(f"{feature.name} must be left out beside gather_kv_indices")
    if indices.dim() != 2 or len(indices) != len(call["q"]):
        raise ValueError(
            f"gather_kv_indices must have shape [{len(call['q'])}, keys for each token]; "
            f"got {list(indices.shape)}"
        )
    indices = within_lengths(indices, lengths)
    starts, used = call["cu_seqlens_k"], call["seqused_k"]
    if starts is None or used is None:
        return call | {"indices": indices}

    # With both, sequences may overlap in k, as they do in vLLM. So its rows are named as slots.
    tokens = torch.arange(len(indices), dtype=torch.int32, device=indices.device)
    sequences = torch.bucketize(tokens, call["cu_seqlens_q"][1:], right=True)[:, None]
    used = torch.nn.functional.pad(used, (0, 1))  # for the tokens of no sequence
    named = (indices >= 0) & (indices < used[sequences])
    slots = torch.where(named, indices + starts[sequences], -1)
    for name in ("k_descale", "v_descale", "s_aux"):
        if isinstance(value := call[name], Tensor) and value.dim() == 2 and len(value) > 1:
            raise ValueError(
                f"{name} must be the same for all sequences beside gather_kv_indices, "
                f"cu_seqlens_k and seqused_k; got shape {list(value.shape)}"
            )
    return call | {"indices": slots, "cu_seqlens_q": None, "cu_seqlens_k": None, "seqused_k": None}


def _require_ints(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.int32:
        got = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(f"{name} must be a torch.int32 tensor; got {got}")
