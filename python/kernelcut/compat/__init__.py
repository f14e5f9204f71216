"""FlashAttention's functions, forward only.

Positional arguments are in FlashAttention-2's order, and FlashAttention-3's go by keyword.
"""

from kernelcut.compat._attention import flash_attn_func, flash_attn_varlen_func
from kernelcut.compat._kvcache import flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
