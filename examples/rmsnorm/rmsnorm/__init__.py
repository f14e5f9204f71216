"""RMSNorm with FP8 output, for NumPy arrays and torch tensors."""

import json
import os

from kernelcut_codegen import Inventory, record

from ._C import manifest_json, run
from .family import FAMILY, LIBRARY

BUILT = Inventory(LIBRARY, json.loads(manifest_json()))

_recorded = set()


def rms_norm(x, weight, out, fp8="e4m3", stream=0):
    """Writes FP8 to the uint8 array ``out``, and returns the name of the kernel that ran."""
    dtype = str(x.dtype).removeprefix("torch.")
    point = FAMILY.make_point(dtype=dtype, fp8=fp8, width=x.shape[-1])
    backend = "cuda" if "cuda" in str(x.device) else "cpu"

    kernel = run(backend == "cuda", *FAMILY.encode(point), x, weight, out, stream)
    if kernel is None:
        raise BUILT.miss([point], backend)
    _record(point, backend)
    return kernel


def _record(point, backend):
    """With RMSNORM_RECORD=FILE, a workload leaves a kernels.toml of what it used."""
    path = os.environ.get("RMSNORM_RECORD")
    if path and (point, backend) not in _recorded:
        record(LIBRARY, path, [point], backend)
        _recorded.add((point, backend))
