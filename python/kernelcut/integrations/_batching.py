"""Admits kernelcut to transformers' continuous batching.

That takes only the implementations on a list of its own, and keeps block tables and CUDA graphs
for those named after FlashAttention. It has no hook for others, so three of its functions are
wrapped. They do as before for every other implementation.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from transformers import AttentionInterface
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager

from kernelcut.codegen.families.dims import HEAD_DIM_STEP
from kernelcut.integrations._layer import attend
from kernelcut.integrations.transformers import _NAME

_PACKAGE = "transformers.generation.continuous_batching"
# Releases such as 5.17 switch to this name, under which attention also updates the cache.
_PAGED_NAME = f"paged|{_NAME}"


@cache
def admit() -> None:
    try:
        _wrap_functions(import_module(f"{_PACKAGE}.initialization"))
    except (ImportError, AttributeError) as error:
        _wrap(ContinuousBatchingManager, "__init__", partial(_refuse, str(error)))


def _wrap_functions(settings: Any) -> None:
    manager = ContinuousBatchingManager
    _wrap(settings, "is_flash_attention_requested", lambda config: True)
    if hasattr(settings, "ensure_block_table_is_available"):
        _wrap(settings, "ensure_block_table_is_available", _keep_block_table)
        _wrap(manager, "switch_to_cb_friendly_attn", lambda *_, **__: None)
    else:
        AttentionInterface.register(_PAGED_NAME, _update_and_attend)
        _wrap(settings, "ensure_decode_fast_path_is_available", _settle_for_paged_name)
        _wrap(manager, "switch_to_cb_friendly_attn", _switch_to_paged_name)


def _refuse(reason: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        f"kernelcut cannot serve continuous batching in transformers {transformers.__version__}, "
        f"which lacks a function that it wraps ({reason}); use generate(), or transformers 5.27"
    )


def _wrap(owner: Any, name: str, own: Callable[..., Any]) -> None:
    """``own`` takes the calls that name a model, or its config, whose attention is kernelcut."""
    original = getattr(owner, name)

    @wraps(original)
    def either(*arguments: Any, **keywords: Any) -> Any:
        configs = (getattr(each, "config", each) for each in (*arguments, *keywords.values()))
        names = {getattr(config, "_attn_implementation", None) for config in configs}
        return (own if names & {_NAME, _PAGED_NAME} else original)(*arguments, **keywords)

    setattr(owner, name, either)


def _keep_block_table(config: Any, cb_config: Any, user_requested: bool) -> None:
    """Windows and latents have caches with no block table, and a padded head needs a copy."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None:
        layer_types = ["sliding_attention"] if getattr(config, "sliding_window", None) else []
    if set(layer_types) - {"full_attention"} or getattr(config, "kv_lora_rank", None):
        cb_config.max_blocks_per_request = 0
        return
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim % HEAD_DIM_STEP:
        cb_config.max_blocks_per_request = 0


def _settle_for_paged_name(config: Any, cb_config: Any, user_requested: bool) -> None:
    """These releases clear an asynchronous batch's inputs on a stream that nothing waits for."""
    _keep_block_table(config, cb_config, user_requested)
    if cb_config.use_async_batching is None:
        cb_config.use_async_batching = False


def _switch_to_paged_name(manager: Any, model: Any) -> None:
    if model.config._attn_implementation == _NAME:
        model.set_attn_implementation(_PAGED_NAME)
        manager._original_attn_impl = _NAME


def _update_and_attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cache: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Does what later releases do before they call attention."""
    layer: Any = module.layer_idx
    window = cache.sliding_windows[layer]  # 1 for none
    options["sliding_window"] = window if window > 1 else None
    options["max_length_q"] = options["max_seqlen_q"]
    options["max_length_k"] = options["max_seqlen_k"]
    for name in ("cu_seq_lens_k", "max_length_k"):
        if isinstance(options[name], dict):
            options[name] = options[name]["sliding_attention" if window > 1 else "full_attention"]

    if options.get("block_table") is None:
        updated = cache.update(key, value, layer, options["read_index"], options["write_index"])
        key, value = (each.transpose(0, 1).unsqueeze(0) for each in updated)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        options["block_table"] = options["block_table"][group]
        options["k_cache"] = cache.key_cache[place].unflatten(0, (-1, cache.block_size))
        options["v_cache"] = cache.value_cache[place].unflatten(0, (-1, cache.block_size))
    return attend(module, query, key, value, None, **options)
