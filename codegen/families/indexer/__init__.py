"""The sparse-attention indexer. One kernel holds its logits, its paged logits and its top-k."""

from .family import FAMILY

__all__ = ["FAMILY"]
