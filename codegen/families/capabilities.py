"""What the GPUs of each CUDA implementation can do.

Each field becomes a constant of its units' configs: ``shares_gpu`` is ``kSharesGpu``. What differs
among the GPUs of one implementation is asked of the device, in ``csrc/cuda/common/runtime.h``.
"""

from __future__ import annotations

from dataclasses import dataclass

from .implementations import SM80, SM90


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    most_shared_bytes: int  # that a block gets, on the smallest of them
    shares_gpu: bool  # the prefill and decode kernels of a mixed batch run side by side


CAPABILITIES = {
    SM80.name: Capabilities(most_shared_bytes=99 * 1024, shares_gpu=False),  # sm86, sm89, sm120
    SM90.name: Capabilities(most_shared_bytes=227 * 1024, shares_gpu=True),
}
