"""Runs a test on each implementation that the installed kernelcut can run on this machine.

Ask for ``device`` to run on all of them, or for ``gpu`` for the CUDA ones. A test that meets a
kernel that is not built is skipped with its selector, or fails under KERNELCUT_TEST_STRICT=1.
"""

import os
from functools import cache
from pathlib import Path

import pytest

# Threads that spin between the reference's many small ops crawl when the cores are shared.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

_SLOW_FOLDERS = [Path(__file__).with_name(name) for name in ("build", "packaging")]


@cache
def _devices():
    from kernelcut._runtime.devices import local_implementations

    return local_implementations()


def pytest_itemcollected(item):
    if item.path.parent in _SLOW_FOLDERS:
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Keeps each file on one worker, so that the builds that its tests share are made once."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        wanted = "cuda" if "gpu" in metafunc.fixturenames else ""
        names = [name for name, device in _devices().items() if device.startswith(wanted)]
        for marker in metafunc.definition.iter_markers("except_on"):
            names = [name for name in names if name not in marker.args]
        no_device = pytest.param(None, marks=pytest.mark.skip("needs a GPU and kernels for it"))
        metafunc.parametrize("implementation", names or [no_device])


@pytest.fixture
def device(implementation):
    import torch

    from kernelcut._runtime.routing import use_implementation

    torch.manual_seed(0)
    with use_implementation(implementation):
        yield _devices()[implementation]


@pytest.fixture
def gpu(device):
    return device


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if "device" not in pyfuncitem.fixturenames:
        return (yield)
    from kernelcut import KernelNotBuiltError

    try:
        return (yield)
    except KernelNotBuiltError as error:
        if os.getenv("KERNELCUT_TEST_STRICT") != "1":
            pytest.skip(f"not built: {error.select}")
        raise
