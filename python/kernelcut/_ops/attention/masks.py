"""The masks of a call, for the reference: which keys each row sees, and with what bias."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Seen:
    """Of R rows and N keys."""

    ahead: Tensor  # [R, N]: each key's position less each row's
    hidden: Tensor  # [H or 1, R, N]
    bias: Tensor | None  # [H or 1, R, N], and 0 where a key is hidden


@dataclass(frozen=True)
class Masks:
    """Named as the arguments of the call are."""

    causal: bool = False
    window_size: Sequence[int] | None = None
    attention_chunk: int | None = None
    dynamic_causal: Tensor | None = None
    key_ranges: Tensor | None = None
    attn_mask: Tensor | None = None
    cp_world_size: int | None = None
    cp_rank: int | None = None
    cp_tot_seqused_k: Tensor | None = None

    def length(self, sequence: int, own_keys: int) -> int:
        """Of a sequence, over all ranks."""
        return own_keys if self.cp_tot_seqused_k is None else int(self.cp_tot_seqused_k[sequence])

    def near_keys(self, sequence: int, first: int, last: int, own_keys: int) -> range:
        """This rank's keys that lie in the window of some position from first to last."""
        left, right = self._window(sequence)
        world, rank = self.cp_world_size or 1, self.cp_rank or 0
        end = min(last + right + 1, self.length(sequence, own_keys))
        begin, end = (math.ceil((max(at, 0) - rank) / world) for at in (first - left, end))
        return range(min(begin, own_keys), min(max(begin, end), own_keys))

    def seen(
        self,
        sequence: int,
        q_start: int,
        tokens: Tensor,
        positions: Tensor,
        keys: Tensor,
        own_keys: int,
    ) -> Seen:
        """``tokens`` are rows of q, which stand at ``positions``."""
        left, right = self._window(sequence)
        places = keys * (self.cp_world_size or 1) + (self.cp_rank or 0)
        ahead = (places - positions[:, None]).double()
        hidden = (ahead < -left) | (ahead > right)
        if chunk := self.attention_chunk:
            hidden |= places // chunk != positions[:, None] // chunk
        if self.key_ranges is not None:
            begins, ends = self.key_ranges[tokens, :, :, None].unbind(2)
            hidden |= ~((begins <= places) & (places < ends)).any(1)
        if self.attn_mask is None or not self.attn_mask.shape[-1]:
            return Seen(ahead, hidden[None], None)

        mask = self.attn_mask[:, None] if self.attn_mask.dim() == 2 else self.attn_mask
        if mask.dim() == 4:
            mask = mask[min(sequence, len(mask) - 1)].transpose(0, 1)
            tokens = (tokens - q_start).clamp(max=len(mask) - 1)
        columns = places - (self.length(sequence, own_keys) - mask.shape[-1])
        entries = mask[tokens][..., columns.clamp(min=0)].transpose(0, 1)
        if mask.dtype == torch.bool:
            return Seen(ahead, hidden | (~entries & (columns >= 0)), None)
        bias = entries.double().masked_fill(columns < 0, 0.0)
        hidden = hidden | (bias == -math.inf)
        return Seen(ahead, hidden, bias.masked_fill(hidden, 0.0))

    def _window(self, sequence: int) -> tuple[float, float]:
        left, right = (math.inf if n < 0 else float(n) for n in self.window_size or (-1, -1))
        causal = self.causal if self.dynamic_causal is None else self.dynamic_causal[sequence]
        return left, 0.0 if causal else right
