"""``attn_implementation="kernelcut"`` for Hugging Face transformers."""

from __future__ import annotations

__all__ = ["register"]

_NAME = "kernelcut"


def register() -> None:
    """Lets models be loaded with ``attn_implementation="kernelcut"``. Calling twice is harmless."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from kernelcut.integrations import _batching, _layer, _masks

    AttentionInterface.register(_NAME, _layer.attend)
    # Without a mask function of the same name, transformers drops padding silently.
    AttentionMaskInterface.register(_NAME, _masks.make_mask)
    _batching.admit()
