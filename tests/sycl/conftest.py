import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def _lacks(what):
    (pytest.fail if os.environ.get("KERNELCUT_TEST_STRICT") == "1" else pytest.skip)(what)


@pytest.fixture(scope="session")
def sycl():
    """An install whose SYCL kernels run here."""
    import kernelcut
    from kernelcut._runtime import sycl as _sycl

    if "sycl" not in kernelcut.manifest()["options"]["backends"]:
        _lacks("kernelcut was built without the sycl backend")
    try:
        _sycl.cpu_device()
    except RuntimeError as error:
        _lacks(str(error))
    with kernelcut.use_backend("sycl"):
        if not (answer := kernelcut.supports(q="bf16", head_dim=128, op="decode")):
            _lacks(answer.reason)


@pytest.fixture(scope="session")
def icpx():
    from kernelcut.codegen.compile.backends.sycl import BACKEND, find_icpx

    return Path((find_icpx() or _lacks(BACKEND.missing)).path).resolve()


@pytest.fixture(scope="session")
def newer_runtime(tmp_path_factory):
    """The libsycl of torch 2.13 for XPU, from the packages that it requires."""
    prefix = tmp_path_factory.mktemp("runtime")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--ignore-installed", "--prefix", prefix]
    if subprocess.run([*pip, "intel-sycl-rt==2026.0.0"], check=False).returncode:
        _lacks("pip could not get intel-sycl-rt")
    yield prefix / "lib/libsycl.so.9"
    shutil.rmtree(prefix)


@pytest.fixture(scope="session")
def stand_ins(sycl, icpx, tmp_path_factory):
    """stand_ins.cpp, as a shared library."""
    import torch

    library = tmp_path_factory.mktemp("sycl") / "stand_ins.so"
    flags = ["-fsycl", "-no-intel-lib", "-shared", "-fPIC", "-Wl,--no-as-needed"]
    flags += [f"-I{torch.__path__[0]}/include", f"-Wl,-rpath,{icpx.parents[1]}/lib"]
    subprocess.run([icpx, *flags, HERE / "stand_ins.cpp", "-o", library], check=True)
    return library


@pytest.fixture
def new_process(sycl):
    """Runs a function of sycl_processes.py, with no variable that helps to find the runtime."""

    def run(function, *arguments, **variables):
        prefixes = ("LD_", "OCL_", "ONEAPI_", "SYCL_", "KERNELCUT_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(prefixes)}
        command = [sys.executable, HERE / "sycl_processes.py", function, *arguments]
        done = subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, timeout=300
        )
        assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["done"]), done.stderr

    return run
