"""transformers' masks as ``key_ranges``, which let the kernels skip keys, and ``attn_mask``."""

from __future__ import annotations

import sys
import warnings
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import PreTrainedModel
from transformers.masking_utils import sdpa_mask
from transformers.utils.import_utils import is_tracing

from kernelcut._ops.registration import is_traced

_ELEMENTS_AT_ONCE = 1 << 25  # counting widens each to 4 bytes


@dataclass
class _Spans:
    """What the layers of one forward pass share about a mask."""

    ranges: Tensor | None = None  # [batch, queries, 1, 2]: from the first key to past the last
    have_no_holes: bool = False  # then they say all that the mask does
    by_token: Tensor | None = None  # the ranges, as the last layer took them


# Only for the masks of make_mask: a caller's own may be changed in place between passes.
_known_spans: MutableMapping[Tensor, _Spans] = WeakTensorKeyDictionary()


def make_mask(*, q_length: int, kv_length: int, **options: Any) -> Tensor | None:
    """The mask that the model is written for: SDPA's, or else eager attention's additive one."""
    is_boolean = _takes_boolean_masks(type(options.get("config")).__module__)
    # SDPA's None may also stand for a causal mask that is aligned top-left.
    if not is_boolean or (q_length != 1 and q_length != kv_length):
        options["allow_is_causal_skip"] = False
    if not is_boolean:
        options["allow_is_bidirectional_skip"] = False
    seen = sdpa_mask(q_length=q_length, kv_length=kv_length, **options)
    if seen is None:
        return None
    mask: Tensor = seen
    if not is_boolean:
        dtype = options.get("dtype", torch.float32)
        mask = seen.new_zeros((), dtype=dtype).where(seen, torch.finfo(dtype).min)
    if not is_tracing(mask):
        mask = mask.contiguous()  # or generate() would hand the layers a copy
        # For one query, reading the mask costs the kernel less than a wait for the device.
        _known_spans[mask] = _checked_spans(seen) if q_length > 1 else _Spans()
    return mask


def mask_arguments(mask: Tensor | None, bias: Tensor | None, shape: torch.Size) -> dict[str, Any]:
    """For scores of shape [batch, heads, queries, keys]. It never waits for the device."""
    arguments = {}
    if mask is not None:
        spans = _known_spans.get(mask) if not is_traced() and mask.shape[-1] == shape[-1] else None
        mask = fitted("attention_mask", mask, shape)
        if spans is not None or mask.is_floating_point() or not _is_small(mask, shape):
            spans = spans or _Spans()
            arguments["key_ranges"] = _key_ranges(spans, mask, shape)
            mask = None if spans.have_no_holes else mask
    if bias is not None:
        bias = fitted("position_bias", bias, shape)
        if mask is None:
            mask = bias
        else:
            mask = bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)
    if mask is not None:
        arguments["attn_mask"] = mask if mask.stride(-1) == 1 else mask.contiguous()
    return arguments


def _is_small(mask: Tensor, shape: torch.Size) -> bool:
    """Whether finding its ranges in each layer would take longer than the keys that they save."""
    return shape[0] * shape[2] * shape[3] <= (256 if mask.device.type == "cpu" else 1024)


def _key_ranges(spans: _Spans, mask: Tensor, shape: torch.Size) -> Tensor:
    """[batch * queries, 1, 2]"""
    if spans.ranges is None:
        spans.ranges = _ranges(visible(mask))
    if spans.by_token is None or spans.by_token.shape[0] != shape[0] * shape[2]:
        spans.by_token = spans.ranges.expand(shape[0], shape[2], -1, -1).flatten(0, 1).contiguous()
    return spans.by_token


def fitted(name: str, mask: Tensor, shape: torch.Size) -> Tensor:
    """With a column for each key, a single head if all have the same, and bool unless floating."""
    fits = mask.dim() == 4 and all(
        n == 1 or n == m for n, m in zip(mask.shape, shape[:3], strict=False)
    )
    if not fits or 1 < mask.shape[-1] < shape[-1]:
        raise ValueError(
            f"{name} must broadcast to [batch, heads, queries, keys], which is {list(shape)}, "
            f"when it reaches kernelcut; got {list(mask.shape)}"
        )
    if mask.stride(1) == 0:
        mask = mask[:, :1]
    if mask.shape[-1] != shape[-1]:
        mask = mask[..., : shape[-1]].expand(-1, -1, -1, shape[-1])
    return mask if mask.is_floating_point() else mask.bool()


def visible(mask: Tensor) -> Tensor:
    """An additive mask hides a key with -inf or with its dtype's minimum."""
    return mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask


def _ranges(seen: Tensor) -> Tensor:
    """For a query that sees nothing, the range is empty."""
    seen = (seen[:, 0] if seen.shape[1] == 1 else seen.any(1)).to(torch.uint8)
    sees_any, first = seen.max(-1)
    end = (seen.shape[-1] - seen.flip(-1).argmax(-1)) * sees_any
    return torch.stack([first, end], dim=-1).int().unsqueeze(2)


def _checked_spans(mask: Tensor) -> _Spans:
    queries_at_once = max(1, _ELEMENTS_AT_ONCE // max(1, mask[:, :, 0].numel()))
    parts = torch.split(mask, queries_at_once, dim=2)
    ranges = torch.cat([_ranges(part) for part in parts], dim=1)
    counts = torch.cat([part.sum(-1, dtype=torch.int32) for part in parts], dim=2)
    return _Spans(ranges, bool((counts == ranges.diff().flatten(1).unsqueeze(1)).all()))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_boolean_masks(config_module: str) -> bool:
    """transformers loads any model under our name, and some compute with the mask themselves."""
    return _declares_other_attention(config_module.replace(".configuration_", ".modeling_"))


@cache
def _declares_other_attention(module: str) -> bool:
    names = vars(sys.modules[module]) if module in sys.modules else {}
    if "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in names):
        message = f"kernelcut is not used by {module}, which never calls a registered attention"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    classes = (each for each in names.values() if isinstance(each, type))
    return all(
        model._supports_sdpa or (model._supports_flash_attn and model._supports_attention_backend)
        for model in classes
        if issubclass(model, PreTrainedModel) and model.__module__ == module
    )
