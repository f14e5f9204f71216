"""Softmax over the rows of NumPy arrays, or of arrays on a GPU such as torch's.

Each function writes to ``out`` and returns the name of the kernel that ran. For arrays on a GPU,
``arch`` is its compute capability, such as 86.
"""

from importlib import util

from . import _C
from ._C import manifest_json

__all__ = ["backward", "forward", "manifest_json"]

if util.find_spec("kernelcut_codegen"):
    from kernelcut_codegen import Installed, load_library

    KERNELS = Installed(load_library(util.find_spec("softmax.kernels.declaration").origin), _C)


def forward(x, out, *, log=False, causal=False, arch=0, stream=0):
    layout, addresses = _unpacked(arch, x, out)
    return _C.forward(arch, *layout, log, causal, *addresses, stream)


def backward(y, dy, out, *, log=False, arch=0, stream=0):
    layout, addresses = _unpacked(arch, y, dy, out)
    return _C.backward(arch, *layout, log, *addresses, stream)


def _unpacked(arch, *arrays):
    views = [a.__cuda_array_interface__ if arch else a.__array_interface__ for a in arrays]
    shape, dtype = views[0]["shape"], views[0]["typestr"]
    if len(shape) != 2 or dtype not in ("<f2", "<f4"):
        raise ValueError("arrays must be matrices of float16 or float32")
    if any((v["shape"], v["typestr"], v.get("strides")) != (shape, dtype, None) for v in views):
        raise ValueError("arrays must be contiguous, and have one shape and dtype")
    return (dtype == "<f2", *shape), [view["data"][0] for view in views]
