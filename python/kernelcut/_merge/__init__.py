"""Combines attention over disjoint sets of keys into attention over all of them."""

from kernelcut._merge.ops import merge_attn_states, merge_states
from kernelcut._merge.state import AttentionState

__all__ = ["AttentionState", "merge_attn_states", "merge_states"]
