"""Merging in float64, and how far from that a kernel may be."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_FP32_STEP = 2.0**-23


@dataclass(frozen=True)
class Expected:
    out: Tensor  # [T, H, D]
    lse: Tensor  # [T, H]
    # What fp32 arithmetic may add, before the output is rounded.
    out_error: Tensor
    lse_error: Tensor

    def scaled(self, dtype: torch.dtype, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and its error, as a tensor of `dtype` is to hold them."""
        if scale is None:
            return self.out, self.out_error
        largest, divisor = torch.finfo(dtype).max, scale.double().reshape(())
        return (self.out / divisor).clamp(-largest, largest), self.out_error / divisor.abs()

    def fault(self, out: Tensor, lse: Tensor | None, scale: Tensor | None = None) -> str | None:
        """What is wrong with a result whose LSE is [T, H], or None."""
        wanted, error = self.scaled(out.dtype, scale)
        number = torch.finfo(out.dtype)
        rounding = (wanted.abs() + error).clamp(min=number.smallest_normal) * number.eps / 2
        fault = _first_wrong("out", out, wanted, error + rounding)
        return fault or (
            None if lse is None else _first_wrong("lse", lse, self.lse, self.lse_error)
        )


def _first_wrong(name: str, result: Tensor, wanted: Tensor, tolerance: Tensor) -> str | None:
    got = result.double()
    right = ((got - wanted).abs() <= tolerance) | (got == wanted) | (got.isnan() & wanted.isnan())
    if right.all():
        return None
    at = tuple((~right).nonzero()[0].tolist())
    return (
        f"{name}{list(at)} is {got[at]:.7g}, wanted {wanted[at]:.7g} within {tolerance[at]:.2g}; "
        f"{int((~right).sum())} of its {right.numel()} elements are wrong"
    )


def merge(outs: Tensor, lses: Tensor, lse_base: str) -> Expected:
    """Merges `outs` [N, T, H, D] by `lses` [N, T, H]."""
    nats = 1.0 if lse_base == "e" else math.log(2)
    logs = (lses.double() * nats).masked_fill(lses.isinf(), -math.inf)
    total = logs.logsumexp(0)
    gaps = (total - logs).masked_fill(logs.isinf(), math.inf)
    weights = (-gaps).exp()[..., None]
    terms = (weights * outs.double()).masked_fill(weights == 0, 0)
    # A weight's exponent is rounded in proportion to its size, and each state adds to two sums.
    steps = 8 + 2 * len(lses) + 2 * gaps.nan_to_num(posinf=0)
    underflow = outs.double().abs().masked_fill(weights == 0, 0) * torch.finfo(torch.float32).tiny
    return Expected(
        out=terms.sum(0),
        lse=total / nats,
        out_error=(terms.abs() * steps[..., None] * _FP32_STEP + underflow).sum(0),
        lse_error=(8 + 2 * len(lses) + total.abs().nan_to_num(posinf=0)) * _FP32_STEP / nats,
    )


def merge_pair(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    tokens_with_prefix: int | None,
    lse_base: str,
) -> Expected:
    """Takes each LSE as [H, T]."""
    lses = torch.stack([prefix_lse.T, suffix_lse.T])
    if tokens_with_prefix is not None:
        lses[0, tokens_with_prefix:] = -math.inf
    return merge(torch.stack([prefix_output, suffix_output]), lses, lse_base)


def term(out: Tensor, lses: Tensor, index: int, lse_base: str) -> Expected:
    """One state's term of the merged sum. An LSE of NaN marks an empty state here."""
    outs = out.new_zeros(len(lses), *out.shape)
    outs[index] = out
    return merge(outs, lses.masked_fill(lses.isnan(), -math.inf), lse_base)
