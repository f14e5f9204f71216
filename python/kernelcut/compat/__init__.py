"""FlashAttention's functions and torch's ``scaled_dot_product_attention``, forward only.

Positional arguments are in FlashAttention-2's order, and FlashAttention-3's go by keyword.
"""

from kernelcut.compat._alias import install_as_flash_attn
from kernelcut.compat._attention import flash_attn_func, flash_attn_varlen_func
from kernelcut.compat._kvcache import flash_attn_with_kvcache
from kernelcut.compat._packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from kernelcut.compat._sdpa import scaled_dot_product_attention

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install_as_flash_attn",
    "scaled_dot_product_attention",
]
