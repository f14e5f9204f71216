"""``attn_implementation="kernelcut"`` for Hugging Face transformers."""

from __future__ import annotations

__all__ = ["register"]

_NAME = "kernelcut"


def register() -> None:
    """Lets models be loaded with ``attn_implementation="kernelcut"``. Calling twice is harmless."""
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface

    from kernelcut.integrations._layer import attend, make_mask

    AttentionInterface.register(_NAME, torch.compiler.disable(attend))
    # Without a mask function of the same name, transformers drops padding silently.
    AttentionMaskInterface.register(_NAME, torch.compiler.disable(make_mask))
