"""The declared dtypes as torch knows them."""

from __future__ import annotations

import torch

from kernelcut.codegen.families.attention import DTYPES

TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, dtype.torch) for name, dtype in DTYPES.items()
}
