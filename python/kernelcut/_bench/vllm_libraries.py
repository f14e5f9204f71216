"""vLLM's builds of FlashMLA and of its own kernels, which need no other part of vLLM."""

import importlib
from functools import cache
from pathlib import Path
from typing import Any

import torch


@cache
def load(library: str) -> Any:
    """Gives ``torch.ops``, with those of a library such as ``_C_stable_libtorch`` among them."""
    folder = Path(next(iter(importlib.import_module("vllm").__path__)))
    torch.ops.load_library(str(folder / f"{library}.abi3.so"))  # type: ignore[no-untyped-call]
    return torch.ops


def flashmla() -> Any:
    load("_flashmla_extension_C")
    return importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")


def deep_gemm() -> Any:
    return importlib.import_module("vllm.third_party.deep_gemm")
