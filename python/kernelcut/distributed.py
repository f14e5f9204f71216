"""Context parallelism: each rank attends to its own share of the keys, and the ranks then merge.

Both functions have vLLM's signatures. Each LSE is [tokens, heads] here, which is the transpose of
what ``flash_attn_varlen_func`` returns.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernelcut._ops.merge.api import keep_term

__all__ = ["correct_attn_out", "cp_lse_ag_out_rs"]

# Later versions of torch warn about the older names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def correct_attn_out(
    out: Tensor, lses: Tensor, cp_rank: int, ctx: object = None, is_lse_base_on_e: bool = True
) -> tuple[Tensor, Tensor]:
    """Scales this rank's ``out`` [tokens, heads, dim] in place, so that the ranks' add up.

    ``lses`` is every rank's LSE, [ranks, tokens, heads]. NaN and either infinity mark a rank with
    no keys, whose ``out`` becomes 0. Returns ``out`` and the LSE over all keys. ``ctx`` is unused.
    """
    return out, keep_term(out, lses, cp_rank, "e" if is_lse_base_on_e else "2")


def cp_lse_ag_out_rs(
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: object = None,
    ctx: object = None,
    return_lse: bool = False,
    is_lse_base_on_e: bool = True,
    seq_lens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
) -> Any:
    """Merges the ranks' results, and leaves rank r the r-th equal share of the heads.

    It gathers ``cp_attn_lse`` [tokens, heads], corrects ``cp_attn_out`` [tokens, heads, dim] in
    place, and reduce-scatters that. ``cp_group`` is a process group, an object that holds one as
    ``device_group``, or None for all ranks.

    ``seq_lens`` and ``query_start_loc`` are this rank's count of keys for each sequence, and the
    sequences' offsets. With them, whatever the LSE holds is ignored for a sequence with no keys
    here, and for rows past the last sequence.

    Returns [tokens, heads / ranks, dim], or with ``return_lse`` the pair of it and its LSE.
    """
    group = cp_group
    if not isinstance(group, dist.ProcessGroup):  # torch.compile cannot probe one for attributes
        group = getattr(group, "device_group", group)
    if not (group is None or isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"cp_group must be a process group that has this rank; got {cp_group!r}")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    _check(cp_attn_out, cp_attn_lse, ranks)
    if seq_lens is not None or query_start_loc is not None:
        has_keys = _rows_with_keys(cp_attn_lse, seq_lens, query_start_loc)
        cp_attn_lse = torch.where(has_keys[:, None], cp_attn_lse, -torch.inf)
    tokens, heads, dim = cp_attn_out.shape
    share = heads // ranks

    lses = cp_attn_lse.new_empty(ranks * tokens, heads)
    _all_gather(lses, cp_attn_lse.contiguous(), group=group)
    terms, lse = correct_attn_out(
        cp_attn_out, lses.view(ranks, tokens, heads), rank, ctx, is_lse_base_on_e
    )
    by_rank = terms.view(tokens, ranks, share, dim).transpose(0, 1).contiguous().flatten(0, 1)
    out = terms.new_empty(tokens, share, dim)
    _reduce_scatter(out, by_rank, group=group)
    return (out, lse[:, rank * share : (rank + 1) * share].contiguous()) if return_lse else out


def _rows_with_keys(lse: Tensor, seq_lens: Tensor | None, offsets: Tensor | None) -> Tensor:
    if not (isinstance(seq_lens, Tensor) and isinstance(offsets, Tensor)):
        raise TypeError("seq_lens and query_start_loc must both be tensors, or both be None")
    if seq_lens.dim() != 1 or offsets.shape != (len(seq_lens) + 1,):
        raise ValueError(
            "seq_lens and query_start_loc must have shapes [batch] and [batch + 1]; "
            f"got {list(seq_lens.shape)} and {list(offsets.shape)}"
        )
    rows = torch.arange(len(lse), dtype=offsets.dtype, device=lse.device)
    lengths = torch.nn.functional.pad(seq_lens, (1, 1))  # for the rows before and after them all
    return lengths[torch.searchsorted(offsets, rows, right=True)] > 0


def _check(out: Tensor, lse: Tensor, ranks: int) -> None:
    """Comes before the first collective, which a mistake could leave waiting."""
    for name, tensor in ("cp_attn_out", out), ("cp_attn_lse", lse):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
    if out.dim() != 3 or out.shape[1] % ranks:
        raise ValueError(
            f"cp_attn_out must have shape [tokens, heads, dim], with heads that {ranks} ranks can "
            f"share equally; got {list(out.shape)}"
        )
    if lse.shape != out.shape[:2]:
        raise ValueError(
            f"cp_attn_lse must have shape {list(out.shape[:2])}, which is [tokens, heads]; "
            f"got {list(lse.shape)}"
        )
    if lse.dtype != torch.float32:
        raise TypeError(f"cp_attn_lse must be torch.float32; got {lse.dtype}")
