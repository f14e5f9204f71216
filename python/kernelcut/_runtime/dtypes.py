"""The declared dtypes as torch knows them."""

from __future__ import annotations

import torch

from kernelcut.codegen.families.attention import DTYPES

TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, dtype.torch) for name, dtype in DTYPES.items()
}

# Of each quantised dtype.
LARGEST = {TORCH_DTYPES[name]: each.largest for name, each in DTYPES.items() if each.largest}

# What a query of each dtype gives, unless the caller passes ``out``.
USUAL_OUTPUT = {TORCH_DTYPES[name]: TORCH_DTYPES[each.output] for name, each in DTYPES.items()}


def is_quantised(tensor: torch.Tensor) -> bool:
    """Bytes count: they hold NVFP4, rows with their own descales, or an engine's FP8."""
    return tensor.dtype in LARGEST
