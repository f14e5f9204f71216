"""The rows of a packed tensor, by sequence."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kernelcut.compat._arguments import checked
from kernelcut.compat._layout import NOWHERE


class Tokens(NamedTuple):
    """For each row of a packed tensor, its sequence and its place in that sequence."""

    sequence: Tensor
    place: Tensor
    belongs: Tensor

    @staticmethod
    def of(offsets: Tensor, count: int) -> Tokens:
        row = torch.arange(count, dtype=torch.int32, device=offsets.device)
        found = torch.searchsorted(offsets, row, right=True) - 1
        sequence = found.clamp(0, len(offsets) - 2)
        return Tokens(sequence, row - offsets[sequence], found == sequence)

    def positions(self, starts: Tensor) -> Tensor:
        return torch.where(self.belongs, starts[self.sequence] + self.place, NOWHERE)

    def scales(self, name: str, descale: Tensor | None, batch: int) -> Tensor | None:
        """By row, where ``descale`` goes by sequence."""
        if not isinstance(descale, Tensor) or descale.dim() != 2 or len(descale) == 1:
            return descale
        return checked(name, descale, (batch, "KV heads"))[self.sequence]
