"""The attention function that transformers calls."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from kernelcut import flash_attn_varlen_func, reshape_and_cache, sparse_attention
from kernelcut._ops.attention.op import attend_in_place, whole_rows
from kernelcut._ops.registration import is_traced
from kernelcut.codegen.families.dims import HEAD_DIM_STEP
from kernelcut.integrations._masks import fitted, mask_arguments, visible
from kernelcut.integrations._step_plans import plan_of_step

_ADVICE = 'load the model with attn_implementation="eager"'
_UNSUPPORTED = {"head_mask": "mask on heads", "block_indices": "block-sparse attention"}
_NOT_BESIDE_INDICES = ("dropout", "softcap", "sliding_window", "position_bias", "sinks")
_HIDING_BIAS = -1e3  # leaves a key no weight in fp32, unless its score leads by some 900


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim]."""
    if reason := refusal({"dropout": dropout, **options}):
        raise ValueError(reason)
    if query.shape[0] == 1 and key.shape[0] > 1:  # learned queries, which a batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    query, key, value, v_dim = _operand(query), _operand(key), _operand(value), value.shape[-1]
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    call: dict[str, Any] = {"softmax_scale": scaling, "s_aux": options.get("s_aux")}
    indices = options.get("indices")
    if indices is None:
        call["softcap"] = options.get("softcap")
        if attention_mask is None:  # which would hold both, as it does for SDPA
            call |= {"causal": causal, "window_size": _window(options.get("sliding_window"))}
        if not dropout and v_dim == value.shape[3] and _suits_a_view(query, options):
            batch, heads, queries, _ = query.shape
            scores = torch.Size((batch, heads, queries, key.shape[2]))
            masks = mask_arguments(attention_mask, options.get("position_bias"), scores)
            out = query.new_empty((batch, queries, heads, v_dim))
            operands = {"q": query, "k": key, "v": value, "out": out.transpose(1, 2)}
            if attend_in_place(operands | call | masks, heads_first=True):
                return out, None

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if indices is None:
        call |= {"dropout_p": dropout, **_keys(q, k, v, attention_mask, options)}
        out = _dense(q, call, options.get("sinks"))
    else:
        seen = _seen_indices(indices, q, k, attention_mask, causal, call["s_aux"] is not None)
        lengths = whole_rows(q, q.shape[1], k.shape[1])
        out = sparse_attention(q.flatten(0, 1), k, v, seen, **lengths, **call)
    out = torch.unflatten(out, 0, q.shape[:2])
    return (out if out.shape[-1] == v_dim else out[..., :v_dim].contiguous()), None


def _suits_a_view(query: Tensor, options: dict[str, Any]) -> bool:
    """Whether the call is eager and has whole rows, whose queries need no copy to be packed."""
    if is_traced() or options.get("cu_seq_lens_q") is not None or options.get("sinks") is not None:
        return False
    batch, _, queries, _ = query.shape
    return batch == 1 or queries == 1 or query.stride(0) == queries * query.stride(2)


def _window(size: Any) -> Any:
    """A number counts the query's own key. A pair counts the keys to its left and to its right."""
    if isinstance(size, (tuple, list)):
        return size
    return (size - 1, size - 1) if size else None


def refusal(arguments: dict[str, Any]) -> str:
    """Why a call with these keywords cannot be served, if it cannot."""
    for name, feature in _UNSUPPORTED.items():
        if arguments.get(name) is not None:
            return f"the model passes {name}, but kernelcut has no {feature}; {_ADVICE}"
    if arguments.get("output_attentions"):
        return f"kernelcut never forms the weights that output_attentions asks for; {_ADVICE}"
    for name in _NOT_BESIDE_INDICES if arguments.get("indices") is not None else ():
        if isinstance(arguments.get(name), Tensor) or arguments.get(name):
            return f"the model passes {name}, which sparse attention lacks; {_ADVICE}"
    return ""


def _operand(tensor: Tensor) -> Tensor:
    """Zeros that fill a head up change no score, and give columns of zeros in the output."""
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(tensor.device.type):
        tensor = tensor.to(torch.get_autocast_dtype(tensor.device.type))
    if lacking := -tensor.shape[-1] % HEAD_DIM_STEP:
        tensor = torch.nn.functional.pad(tensor, (0, lacking))
    return tensor if tensor.stride()[-1] == 1 else tensor.contiguous()


def _dense(q: Tensor, call: dict[str, Any], sinks: Tensor | None) -> Tensor:
    """``sinks`` is [batch, heads, queries, 1]: a logit with no value, which differs by token."""
    result = flash_attn_varlen_func(q.flatten(0, 1), return_softmax_lse=sinks is not None, **call)
    if sinks is None:
        return cast(Tensor, result)
    out, lse = result
    share = torch.sigmoid(lse.T.unsqueeze(-1) - sinks.transpose(1, 2).flatten(0, 1))
    return cast(Tensor, (out * share).to(out.dtype))


def _keys(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that say where each query's keys are."""
    bias, offsets = options.get("position_bias"), options.get("cu_seq_lens_q")
    if offsets is None:
        return _rows(q, k, v, mask, bias)
    cu_q, cu_k = offsets.to(q.device, torch.int32), options.get("cu_seq_lens_k")
    cu_k = cu_q if cu_k is None else cu_k.to(q.device, torch.int32)
    if mask is not None or bias is not None:
        return _within_sequences(_rows(q, k, v, mask, bias), q, cu_q, cu_k)
    if options.get("block_table") is not None:
        used = slice(q.shape[1] + 1)
        return dict(_paged(q.shape[2], k[0], v[0], cu_q[used], cu_k[used].diff(), options))
    call = {"cu_seqlens_q": cu_q, "max_seqlen_q": _bound(options.get("max_length_q"), q)}
    packed = {"k": k.flatten(0, 1), "v": v.flatten(0, 1), "cu_seqlens_k": cu_k}
    return call | packed | {"max_seqlen_k": _bound(options.get("max_length_k"), k)}


def _bound(longest: object, operand: Tensor) -> int:
    """A tensor's value would cost a sync, and any upper bound gives the same result."""
    return longest if isinstance(longest, int) else operand.shape[1]


def _rows(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None
) -> dict[str, Any]:
    queries, keys = q.shape[1], k.shape[1]
    lengths = {"max_seqlen_q": queries, "max_seqlen_k": keys, **whole_rows(q, queries, keys)}
    return {"k": k, "v": v, **lengths, **mask_arguments(mask, bias, _scores(q, k))}


def _scores(q: Tensor, k: Tensor) -> torch.Size:
    return torch.Size((q.shape[0], q.shape[2], q.shape[1], k.shape[1]))


def _within_sequences(
    call: dict[str, Any], q: Tensor, cu_q: Tensor, cu_k: Tensor
) -> dict[str, Any]:
    """Packed sequences beside a mask or a bias, which are given for whole rows."""
    tokens = torch.arange(q.shape[0] * q.shape[1], dtype=torch.int32, device=q.device)
    sequence = torch.bucketize(tokens, cu_q[1:-1], right=True)
    row_start = tokens // q.shape[1] * call["max_seqlen_k"]
    own = torch.stack([cu_k[sequence], cu_k[sequence + 1]], dim=-1) - row_start.unsqueeze(1)
    own = own.clamp(min=0).unsqueeze(1)
    ranges = call.get("key_ranges")
    ranges = own if ranges is None else ranges.clamp(own[..., :1], own[..., 1:])
    return call | {"key_ranges": ranges}


@torch.compiler.disable  # type: ignore[untyped-decorator]  # a graph would copy the pool to write it
def _paged(
    heads: int, k: Tensor, v: Tensor, cu_q: Tensor, lengths: Tensor, options: dict[str, Any]
) -> dict[str, Any]:
    """A step of continuous batching, in which each sequence adds one token to its pages."""
    table, k_cache, v_cache = options["block_table"], options["k_cache"], options["v_cache"]
    page_size = k_cache.shape[1]
    last = lengths.long() - 1  # negative for a sequence that only pads the batch
    pages = table.gather(1, (last.clamp(min=0) // page_size).unsqueeze(1)).squeeze(1)
    slots = torch.where(last >= 0, pages.long() * page_size + last % page_size, -1)
    # Apart, since transformers' two caches are overlapping views of one pool.
    reshape_and_cache(k, None, k_cache, None, slots)
    reshape_and_cache(v, None, v_cache, None, slots)
    paged = {"k": k_cache, "v": v_cache, "block_table": table, "seqused_k": lengths}
    paged |= {"cu_seqlens_q": cu_q, "max_seqlen_q": 1, "max_seqlen_k": table.shape[1] * page_size}
    return paged | {"scheduler_metadata": plan_of_step(options["cu_seq_lens_q"], heads, paged)}


def _seen_indices(
    indices: Tensor, q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, has_sinks: bool
) -> Tensor:
    """With -1 for hidden keys: some versions of transformers fill a short row up with those."""
    batch, _, queries, keys = shape = _scores(q, k)
    if indices.shape[:-1] != (batch, queries):
        raise ValueError(
            "indices must have shape [batch, queries, keys for each] when they reach kernelcut; "
            f"got {list(indices.shape)}"
        )
    seen = (indices >= 0) & (indices < keys)
    if mask is not None:
        mask = fitted("attention_mask", mask, torch.Size((batch, 1, *shape[2:])))
        rows = mask[:, 0].expand(batch, queries, keys)
        entries = rows.gather(-1, indices.long().clamp(0, keys - 1))
        seen &= visible(entries)
        if entries.is_floating_point() and entries.numel():
            seen = _left_by_bias(entries.float().where(seen, -torch.inf), has_sinks)
    elif causal:
        seen &= indices <= torch.arange(keys - queries, keys, device=indices.device)[:, None]
    return torch.where(seen, indices, -1).int().flatten(0, 1).contiguous()


def _left_by_bias(bias: Tensor, has_sinks: bool) -> Tensor:
    """Sparse attention adds no bias, so each key must have the top one of its row, or be hidden."""
    top = 0.0 if has_sinks else bias.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    kept = bias == top
    only_hides = (kept | (bias - top <= _HIDING_BIAS)).all()
    message = f"attention_mask adds a bias to keys, which sparse attention lacks; {_ADVICE}"
    if is_traced() or not bias.is_cpu:
        torch._assert_async(only_hides, message)
    elif not only_hides:
        raise ValueError(message)
    return kept
