"""Run with pytest, after installing. The CUDA kernels run where torch is there and sees a GPU."""

import numpy as np
import pytest
import softmax
from kernelcut_codegen.testing import check_dispatch

BUILT = softmax.KERNELS.inventory
ROWS = 3


@pytest.fixture(params=BUILT.manifest["options"]["backends"])
def arch(request):
    if request.param == "cpu":
        return 0
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def call(function, arch, *inputs, **flags):
    arrays = [*inputs, np.empty_like(inputs[0])]
    if not arch:
        return function(*arrays, **flags), arrays[-1]
    import torch

    tensors = [torch.from_numpy(array).cuda() for array in arrays]
    return function(*tensors, arch=arch, **flags), tensors[-1].cpu().numpy()


def reference(x, log, causal):
    seen = np.tri(*x.shape, x.shape[1] - ROWS, dtype=bool) | (not causal)
    scores = np.where(seen, x.astype(float), -np.inf)
    logarithms = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
    return logarithms if log else np.exp(logarithms)


def run(point, arch):
    rng = np.random.default_rng(point.width)
    x, dy = rng.normal(size=(2, ROWS, point.width - 5)).astype(point.dtype)
    tolerance = 2e-3 if point.dtype == "float16" else 1e-4
    if point.op == "forward":
        kernel, y = call(softmax.forward, arch, x, log=point.log, causal=point.causal)
        np.testing.assert_allclose(y, reference(x, point.log, point.causal), tolerance, 1e-7)
        return kernel

    y = reference(x, point.log, causal=True).astype(point.dtype)
    kernel, dx = call(softmax.backward, arch, y, dy, log=point.log)
    wide = y.astype(float)
    of_log = dy.astype(float) * (np.isfinite(wide) if point.log else wide)
    wanted = of_log - (np.exp(wide) if point.log else wide) * of_log.sum(1, keepdims=True)
    np.testing.assert_allclose(dx, wanted, tolerance, 1e-5 if point.log else 1e-7)
    return kernel


def test_every_kernel_is_reached_and_right(arch):
    implementation = "cpu" if not arch else "sm75" if arch < 80 else "sm80"
    check_dispatch(BUILT, implementation, lambda point: run(point, arch))


def test_rules_differ_by_arch():
    # Both calls end in the dispatch, so they need no GPU.
    with pytest.raises(ValueError, match="rule turing-shared-memory"):
        softmax._C.forward(75, False, 0, 16384, False, False, 0, 0, 0)
    with pytest.raises(ValueError, match="rule width-values"):
        softmax._C.forward(80, False, 0, 20000, False, False, 0, 0, 0)
