import os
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
        if not (answer := kernelcut.supports(q="bf16", head_dim=128)):
            _lacks(answer.reason)


@pytest.fixture(scope="session")
def stand_ins(sycl, tmp_path_factory):
    """stand_ins.cpp, as a shared library."""
    import torch

    from codegen.backends.sycl import BACKEND, find_icpx

    compiler = find_icpx() or _lacks(BACKEND.missing)
    library = tmp_path_factory.mktemp("sycl") / "stand_ins.so"
    flags = ["-fsycl", "-no-intel-lib", "-shared", "-fPIC", "-Wl,--no-as-needed"]
    flags += [f"-I{torch.__path__[0]}/include", f"-Wl,-rpath,{Path(compiler.path).parents[1]}/lib"]
    subprocess.run([compiler.path, *flags, HERE / "stand_ins.cpp", "-o", library], check=True)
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
