"""``attn_implementation="kernelcut"`` for Hugging Face transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__ = ["register"]

_NAME = "kernelcut"


def register() -> None:
    """Lets models be loaded with ``attn_implementation="kernelcut"``. Calling twice is harmless."""
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface

    from kernelcut.integrations._layer import attend, make_mask

    untraced: Callable[..., Any] = torch.compiler.disable
    AttentionInterface.register(_NAME, untraced(attend))
    # Without a mask function of the same name, transformers drops padding silently.
    AttentionMaskInterface.register(_NAME, untraced(make_mask))
