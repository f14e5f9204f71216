"""What the GPUs of each CUDA implementation can do.

Each field becomes a constant of its units' configs: ``shares_gpu`` is ``kSharesGpu``. What differs
among the GPUs of one implementation is asked of the device, in ``csrc/cuda/common/runtime.h``.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .. import Arch
from .implementations import SM80, SM90


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    most_shared_bytes: int  # that a kernel may ask for, on the smallest of them
    most_cluster_blocks: int
    shares_gpu: bool  # the prefill and decode kernels of a mixed batch run side by side


_SPARE_BYTES = 16  # that every launch adds

CAPABILITIES = {
    SM80.name: Capabilities(
        most_shared_bytes=99 * 1024 - _SPARE_BYTES,  # sm86, sm89 and sm120
        most_cluster_blocks=1,
        shares_gpu=False,
    ),
    SM90.name: Capabilities(
        most_shared_bytes=227 * 1024 - _SPARE_BYTES, most_cluster_blocks=8, shares_gpu=True
    ),
}

# The major archs whose own tensor core instructions outrun mma.sync. That of 12.0 has none.
_NEWER_TENSOR_CORES = (9, 10, 11)


def slow_prefill_note(arch: Arch, implementations: Sequence[str]) -> str | None:
    """For a GPU that gets only the sm80 kernels, although it could go faster."""
    if list(implementations) != [SM80.name] or arch.major not in _NEWER_TENSOR_CORES:
        return None
    note = (
        f"a GPU of arch {arch} runs the sm80 kernels, which do not use its newer tensor cores, "
        "so prefill will be slower than with a library written for it, such as vLLM's own backend"
    )
    return f"{note}; add 9.0 to the build's archs" if arch.major == 9 else note
