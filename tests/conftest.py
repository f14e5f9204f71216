"""Runs a test on each implementation that the installed kernelcut can run on this machine.

Ask for ``device`` to run on all of them, or for ``gpu`` to leave out the CPU. A test that meets a
kernel that is not built is skipped with its selector, or fails under KERNELCUT_TEST_STRICT=1.
"""

import os
from functools import cache

import pytest

# Threads that spin between the reference's many small ops crawl when the cores are shared.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@cache
def _devices():
    from kernelcut._devices import local_implementations

    return local_implementations()


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        names = [name for name in _devices() if name != "cpu" or "gpu" not in metafunc.fixturenames]
        no_device = pytest.param(None, marks=pytest.mark.skip("needs a GPU and kernels for it"))
        metafunc.parametrize("implementation", names or [no_device])


@pytest.fixture
def device(implementation):
    import torch

    from kernelcut._routing import use_implementation

    torch.manual_seed(0)
    with use_implementation(implementation):
        yield _devices()[implementation]


@pytest.fixture
def gpu(device):
    return device


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if "device" not in pyfuncitem.fixturenames or os.environ.get("KERNELCUT_TEST_STRICT") == "1":
        return (yield)
    from kernelcut import KernelNotBuiltError

    try:
        return (yield)
    except KernelNotBuiltError as error:
        pytest.skip(f"not built: {error.select}")
