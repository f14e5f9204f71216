import json
from typing import Any

from kernelcut_codegen import Inventory

from ._C import manifest_json, run
from .family import FAMILY, LIBRARY

BUILT = Inventory(LIBRARY, json.loads(manifest_json()))


def rms_norm(x: Any, weight: Any, out: Any, fp8: str = "e4m3", stream: int = 0) -> str:
    """Writes FP8 to the uint8 ``out``, and names the kernel. Takes NumPy or torch arrays."""
    point = FAMILY.make_point(dtype=str(x.dtype).split(".")[-1], fp8=fp8, width=x.shape[-1])
    backend = "cuda" if "cuda" in str(x.device) else "cpu"
    if kernel := run(backend == "cuda", *FAMILY.encode(point), x, weight, out, stream):
        return str(kernel)
    raise BUILT.miss([point], backend)
