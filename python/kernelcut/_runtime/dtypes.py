"""The declared dtypes as torch knows them."""

from __future__ import annotations

import torch

from kernelcut.codegen.families.attention import DTYPES

TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, dtype.torch) for name, dtype in DTYPES.items()
}

QUANTISED = frozenset(TORCH_DTYPES[name] for name, each in DTYPES.items() if each.is_quantised)

# What a query of each dtype gives, unless the caller passes ``out``.
USUAL_OUTPUT = {TORCH_DTYPES[name]: TORCH_DTYPES[each.output] for name, each in DTYPES.items()}


def is_quantised(tensor: torch.Tensor) -> bool:
    """Engines hand over FP8 caches as bytes, which stand for quantised values too."""
    return tensor.dtype in QUANTISED or tensor.dtype == torch.uint8
