"""Run with pytest, after installing. The CUDA kernels run where torch is there and sees a GPU."""

import numpy as np
import pytest
from kernelcut_codegen.testing import check_dispatch
from rmsnorm import KERNELS, rms_norm

BUILT = KERNELS.inventory
MANTISSA_BITS = {"e4m3": 3, "e5m2": 2}


def decoded(codes, fp8):
    bits = MANTISSA_BITS[fp8]
    exponent, mantissa = (codes & 127).astype(int) >> bits, codes & (2**bits - 1)
    bias = 2 ** (6 - bits) - 1
    magnitude = ((exponent > 0) + mantissa / 2**bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.where(codes & 128, -magnitude, magnitude)


@pytest.fixture(params=BUILT.manifest["options"]["backends"])
def backend(request):
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def call(backend, x, weight, fp8):
    arrays = [x, weight, np.zeros(x.shape, np.uint8)]
    if backend == "cpu":
        return rms_norm(*arrays, fp8), arrays[2]
    import torch

    tensors = [torch.from_numpy(array).cuda() for array in arrays]
    return rms_norm(*tensors, fp8), tensors[2].cpu().numpy()


def inputs(point):
    rng = np.random.default_rng(point.width)
    return [rng.normal(size=size).astype(point.dtype) for size in ((3, point.width), point.width)]


def reference(point):
    x, weight = (each.astype(float) for each in inputs(point))
    return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * weight


def half_step(point):
    return 2.0 ** -(MANTISSA_BITS[point.fp8] + 1)


def test_every_kernel_is_reached_and_right(backend):
    def run(point):
        kernel, codes = call(backend, *inputs(point), point.fp8)
        return kernel, decoded(codes, point.fp8)

    check_dispatch(BUILT, backend, run, reference=reference, rtol=half_step, atol=2.0**-10)


def test_bad_calls_are_refused(backend):
    with pytest.raises(ValueError, match="rule too-wide"):
        call(backend, np.ones((1, 20000), np.float16), np.ones(20000, np.float16), "e4m3")
    with pytest.raises(ValueError, match="weight must be like a row of x"):
        call(backend, np.ones((1, 4096), np.float16), np.ones(8, np.float16), "e4m3")
    x = np.ones((2, 4096), np.float16)
    with pytest.raises(TypeError):
        rms_norm(x, x[0], np.zeros((4096, 2), np.uint8).T)
