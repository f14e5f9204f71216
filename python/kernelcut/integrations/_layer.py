"""The attention and mask functions that transformers calls."""

from __future__ import annotations

from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.masking_utils import sdpa_mask

from kernelcut import flash_attn_varlen_func, sparse_attention
from kernelcut._ops.attention.token_pages import as_token_pages, page_steps
from kernelcut.integrations._mask_runs import Runs, find_runs

# Additive masks hide a key with -inf, the dtype's minimum or, in older models, this.
_HIDDEN = -1e4

_ADVICE = 'load the model with attn_implementation="eager"'
_UNSUPPORTED = {
    "position_bias": "bias on the scores",
    "head_mask": "mask on heads",
    "sinks": "sinks that differ by token",
    "block_indices": "block-sparse attention",
}


@dataclass
class _Analysis:
    """What the layers of one forward pass share about a mask."""

    runs: Runs
    packing: tuple[Tensor, Tensor] | None  # held, so that its ids stay its own
    tables: dict[tuple[int, int], Tensor] = field(default_factory=dict)


# Only for the masks of make_mask: a caller's own may be changed in place between passes.
_analyses: MutableMapping[Tensor, dict[object, _Analysis]] = WeakTensorKeyDictionary()


def make_mask(
    *, q_length: int, kv_length: int, allow_is_causal_skip: bool = True, **options: Any
) -> Tensor | None:
    """SDPA's mask, except that None never stands for a causal mask aligned top-left."""
    mask = sdpa_mask(
        q_length=q_length,
        kv_length=kv_length,
        allow_is_causal_skip=allow_is_causal_skip and q_length in (1, kv_length),
        **options,
    )
    if mask is not None:
        mask = mask.contiguous()  # or generate() would hand the layers a copy
        _analyses[mask] = {}
    return mask


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim]."""
    if reason := refusal(others):
        raise ValueError(reason)
    q, k, v = (_by_token(tensor) for tensor in (query, key, value))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if indices is not None:
        _refuse_beside_indices(dropout=dropout, softcap=softcap, sliding_window=sliding_window)
        seen = _seen_indices(indices, (*q.shape[:2], k.shape[1]), attention_mask, causal)
        options = {**_whole_rows(q, k), "softmax_scale": scaling, "s_aux": s_aux}
        out = sparse_attention(q.flatten(0, 1), k, v, seen.flatten(0, 1), **options)
        return torch.unflatten(out, 0, q.shape[:2]), None
    batch, queries = q.shape[:2]
    call: dict[str, Any] = {
        "q": q.flatten(0, 1),
        "max_seqlen_k": k.shape[1],
        "dropout_p": dropout,
        "softmax_scale": scaling,
        "softcap": softcap,
        "s_aux": s_aux,
    }
    packing = None
    if cu_seq_lens_q is not None:
        packing = cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k

    if attention_mask is not None:  # it holds the causality and the window, as it does for SDPA
        analysis = _analysis_of(attention_mask, (batch, queries, k.shape[1]), packing)
        return torch.unflatten(_attend_runs(call, k, v, analysis), 0, (batch, queries)), None

    call["causal"] = causal
    if sliding_window is not None:
        call["window_size"] = (sliding_window - 1, sliding_window - 1)
    if packing is None:
        call |= _whole_rows(q, k)
    else:
        call["cu_seqlens_q"], call["cu_seqlens_k"] = (x.to(q.device, torch.int32) for x in packing)
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    # A tensor's value would cost a sync, and any upper bound gives the same result.
    longest = max_length_q if isinstance(max_length_q, int) else queries
    out = flash_attn_varlen_func(k=k, v=v, max_seqlen_q=longest, **call)
    return torch.unflatten(out, 0, (batch, queries)), None


def _whole_rows(q: Tensor, k: Tensor) -> dict[str, Any]:
    """The lengths of a batch in which every row is one sequence."""
    batch, queries = q.shape[:2]
    as_indices: dict[str, Any] = {"dtype": torch.int32, "device": q.device}
    return {
        "cu_seqlens_q": torch.arange(0, (batch + 1) * queries, queries, **as_indices),
        "seqused_k": torch.full((batch,), k.shape[1], **as_indices),
    }


def _seen_indices(
    indices: Tensor, shape: tuple[int, ...], mask: Tensor | None, causal: bool
) -> Tensor:
    """With -1 for hidden keys: some versions of transformers fill a short row up with those."""
    batch, queries, keys = shape
    if indices.shape[:-1] != (batch, queries):
        raise ValueError(
            "indices must have shape [batch, queries, keys for each] when they reach kernelcut; "
            f"got {list(indices.shape)}"
        )
    seen = (indices >= 0) & (indices < keys)
    if mask is not None:
        visible = _visible(mask, (batch, queries, keys))
        seen &= visible.gather(-1, indices.long().clamp(0, keys - 1))
    elif causal:
        seen &= indices <= torch.arange(keys - queries, keys, device=indices.device)[:, None]
    return torch.where(seen, indices, -1).int().contiguous()


def _refuse_beside_indices(**arguments: object) -> None:
    for name, value in arguments.items():
        if value:
            raise ValueError(f"the model passes {name}, which sparse attention lacks; {_ADVICE}")


def refusal(arguments: dict[str, Any]) -> str:
    """Why a call with these keywords cannot be served, if it cannot."""
    for name, feature in _UNSUPPORTED.items():
        if arguments.get(name) is not None:
            return f"the model passes {name}, but kernelcut has no {feature}; {_ADVICE}"
    if arguments.get("output_attentions"):
        return f"kernelcut never forms the weights that output_attentions asks for; {_ADVICE}"
    return ""


def _by_token(tensor: Tensor) -> Tensor:
    if torch.is_autocast_enabled(tensor.device.type):
        tensor = tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).transpose(1, 2)


def _analysis_of(
    mask: Tensor, shape: tuple[int, int, int], packing: tuple[Tensor, Tensor] | None
) -> _Analysis:
    known = _analyses.get(mask, {})
    key = shape, packing and tuple(map(id, packing))
    if key not in known:
        visible = _visible(mask, shape)
        if packing is not None:
            of_query, of_key = (
                _sequence_of(offsets.to(mask.device), shape[0], length)
                for offsets, length in zip(packing, shape[1:], strict=True)
            )
            visible = visible & (of_query[:, :, None] == of_key[:, None, :])
        known[key] = _Analysis(find_runs(visible), packing)
    return known[key]


def _sequence_of(offsets: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=offsets.device)
    return torch.bucketize(tokens, offsets, right=True).view(batch, length)


def _visible(mask: Tensor, shape: tuple[int, int, int]) -> Tensor:
    if mask.dim() != 4 or (mask.shape[1] > 1 and mask.stride(1) != 0):
        raise ValueError(
            "attention_mask must have shape [batch, 1, queries, keys] when it reaches kernelcut; "
            f"got {list(mask.shape)}"
        )
    mask = mask[:, 0, :, : shape[2]]
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= _HIDDEN)).all():
            raise ValueError(
                "an additive attention_mask must hold only 0 and -inf or its dtype's minimum, "
                "because kernelcut has no bias on the scores"
            )
        mask = mask == 0
    return mask.bool().expand(shape)


def _attend_runs(call: dict[str, Any], k: Tensor, v: Tensor, analysis: _Analysis) -> Tensor:
    runs = analysis.runs
    table = None
    if runs.keys is not None:
        if page_steps(k) != page_steps(v):
            k, v = k.contiguous(), v.contiguous()
        steps = page_steps(k)
        if steps not in analysis.tables:
            analysis.tables[steps] = runs.batch_rows[:, None] * steps[0] + runs.keys * steps[1]
        table, k, v = analysis.tables[steps], as_token_pages(k), as_token_pages(v)
    outs = [
        flash_attn_varlen_func(
            k=k,
            v=v,
            cu_seqlens_q=runs.cu_seqlens_q,
            max_seqlen_q=runs.longest,
            seqused_k=each.key_counts,
            block_table=table,
            window_size=each.window,
            **call,
        )
        for each in runs.passes
    ]
    out: Tensor = sum(outs[1:], outs[0])
    return out
