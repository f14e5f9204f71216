"""Plans a step of continuous batching at its first layer, so that shared pages are read once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from kernelcut._ops.plan.api import get_scheduler_metadata


@dataclass
class _Planned:
    plan: Tensor
    layers: set[int] = field(default_factory=set)  # that have used it, by their caches' addresses


# By a step's offsets, which are one object in all its layers, and then by its table's address.
_steps: Any = WeakTensorKeyDictionary()


def plan_of_step(step: Tensor, heads: int, call: dict[str, Any]) -> Tensor:
    """A layer that comes again starts a new step, as when a graph is captured after a warm-up."""
    table, keys = call["block_table"], call["k"]
    by_table: dict[int, _Planned] = _steps.setdefault(step, {})
    planned = by_table.get(table.data_ptr())
    if planned is None or keys.data_ptr() in planned.layers:
        _, page_size, kv_heads, head_dim = keys.shape
        plan = get_scheduler_metadata(
            *(len(table), call["max_seqlen_q"], call["max_seqlen_k"], heads, kv_heads, head_dim),
            call["seqused_k"],
            keys.dtype,
            cu_seqlens_q=call["cu_seqlens_q"],
            page_size=page_size,
            block_table=table,
        )
        planned = by_table[table.data_ptr()] = _Planned(plan)
    planned.layers.add(keys.data_ptr())
    return planned.plan
