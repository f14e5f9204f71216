"""RMSNorm with FP8 output, for NumPy arrays and torch tensors."""

import os

from kernelcut_codegen import Installed, record

from . import _C
from ._C import manifest_json
from .family import FAMILY, LIBRARY

__all__ = ["KERNELS", "manifest_json", "rms_norm"]

KERNELS = Installed(LIBRARY, _C)

_recorded = set()


def rms_norm(x, weight, out, fp8="e4m3", stream=0):
    """Writes FP8 to the uint8 array ``out``, and returns the name of the kernel that ran."""
    dtype = str(x.dtype).removeprefix("torch.")
    point = FAMILY.make_point(dtype=dtype, fp8=fp8, width=x.shape[-1])
    backend = "cuda" if "cuda" in str(x.device) else "cpu"

    arguments = (backend == "cuda", *FAMILY.encode(point), x, weight, out, stream)
    kernel = _C.run(*arguments)
    if kernel is None:
        KERNELS.serve([point], backend)  # finds or compiles a kernel, or raises
        kernel = _C.run(*arguments)
    _record(point, backend)
    return kernel


def _record(point, backend):
    """With RMSNORM_RECORD=FILE, a workload leaves a kernels.toml of what it used."""
    path = os.environ.get("RMSNORM_RECORD")
    if path and (point, backend) not in _recorded:
        record(LIBRARY, path, [point], backend)
        _recorded.add((point, backend))
