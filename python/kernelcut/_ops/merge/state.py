"""An attention result that knows the conventions of its log-sum-exp."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from kernelcut._ops.merge.api import merge_attn_states, merge_states

Base = Literal["e", "2"]
Layout = Literal["HT", "TH"]


@dataclass(frozen=True, eq=False)
class AttentionState:
    """Attention over some of the keys: ``out`` [tokens, heads, dim] and its fp32 ``lse``.

    ``lse_base`` is "e" or "2". ``lse_layout`` is "HT" for [heads, tokens], or "TH". Neither has a
    default, because a wrong one gives plausible output and cannot be told from the tensors.
    """

    out: Tensor
    lse: Tensor
    _: KW_ONLY
    lse_base: Base
    lse_layout: Layout

    def __post_init__(self) -> None:
        if self.lse_base not in ("e", "2"):
            raise ValueError(f"lse_base must be 'e' or '2'; got {self.lse_base!r}")
        if self.lse_layout not in ("HT", "TH"):
            raise ValueError(f"lse_layout must be 'HT' or 'TH'; got {self.lse_layout!r}")
        for name, tensor in ("out", self.out), ("lse", self.lse):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
        if self.out.dim() != 3:
            raise ValueError(f"out must have shape [tokens, heads, dim]; got {_kind(self.out)}")
        tokens, heads, _ = self.out.shape
        shape = [heads, tokens] if self.lse_layout == "HT" else [tokens, heads]
        if list(self.lse.shape) != shape or self.lse.device != self.out.device:
            raise ValueError(
                f"lse must have shape {shape} in the layout {self.lse_layout}, and be on "
                f"{self.out.device}; got {_kind(self.lse)}"
            )
        if self.lse.dtype != torch.float32:
            raise TypeError(f"lse must be torch.float32; got {_kind(self.lse)}")

    @classmethod
    def from_flash_attn(cls, out: Tensor, lse: Tensor) -> AttentionState:
        """A result of FlashAttention, or kernelcut's by default: base e, [heads, tokens]."""
        return cls(out, lse, lse_base="e", lse_layout="HT")

    @classmethod
    def from_flashinfer(cls, out: Tensor, lse: Tensor) -> AttentionState:
        """A result of FlashInfer: base 2, [tokens, heads]."""
        return cls(out, lse, lse_base="2", lse_layout="TH")

    def to(
        self, *, lse_base: Base | None = None, lse_layout: Layout | None = None
    ) -> AttentionState:
        """The same state in other conventions. Its LSE is contiguous, and ``out`` is shared."""
        base = self.lse_base if lse_base is None else lse_base
        layout = self.lse_layout if lse_layout is None else lse_layout
        lse = self._lse_as(base, layout).contiguous()
        return AttentionState(self.out, lse, lse_base=base, lse_layout=layout)

    def merge(self, *others: AttentionState) -> AttentionState:
        """Attention over the keys of all these states, as a new one in this one's conventions."""
        for other in others:
            if not isinstance(other, AttentionState):
                raise TypeError(f"others must be AttentionStates; got {type(other).__name__}")
            ours, theirs = self.out, other.out
            if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
                raise ValueError(f"others must have an out of {_kind(ours)}; got {_kind(theirs)}")
        base, layout = self.lse_base, self.lse_layout
        if len(others) == 1:  # with no copy of the outputs
            out, lse = self.out.new_empty(self.out.shape), self.lse.new_empty(self.lse.shape)
            prefix, suffix = ((side.out, side._lse_as(base, "HT")) for side in (self, *others))
            merge_attn_states(
                out, *prefix, *suffix, lse if layout == "HT" else lse.T, lse_base=base
            )
            return AttentionState(out, lse, lse_base=base, lse_layout=layout)
        outs = torch.stack([state.out for state in (self, *others)], 1)
        lses = torch.stack([state._lse_as(base, "TH") for state in (self, *others)], 1)
        out, lse = merge_states(outs, lses, lse_base=base)
        return AttentionState(out, lse, lse_base=base, lse_layout="TH").to(lse_layout=layout)

    def _lse_as(self, base: Base, layout: Layout) -> Tensor:
        lse = self.lse if layout == self.lse_layout else self.lse.T
        if base == self.lse_base:
            return lse
        return lse * math.log(2) if base == "e" else lse / math.log(2)


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
