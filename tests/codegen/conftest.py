import json
import os
import sys
from importlib import import_module

import pytest

from kernelcut.codegen.cli import main
from kernelcut.codegen.compile.backends import cuda_toolkit
from kernelcut.codegen.families._sources import model_library


@pytest.fixture
def program(tmp_path):
    """Puts a shell script on the PATH of `machine`."""

    def install(name, script):
        path = tmp_path / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    return install


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path, program):
    """A machine with a stand-in for nvcc, no GPU, and no build option in its environment."""
    for name in list(os.environ):
        if name.startswith(("KERNELCUT_", "CUDA", "TORCH_CUDA")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(cuda_toolkit, "_USUAL_HOMES", (str(tmp_path / "usr/local/cuda*"),))
    monkeypatch.setattr(cuda_toolkit, "_DRIVER_LIBRARY", str(tmp_path / "libcuda.so.1"))
    archs = " ".join(f"compute_{code}" for code in (75, 80, 86, 89, 90, 100, 120))
    program("nvcc", f'if [ "$1" = --version ]; then echo V13.0.1; else echo {archs}; fi')


@pytest.fixture
def build_hooks(monkeypatch):
    """pip's backend. Its `codegen` is the generator that the tests have, and no second copy."""
    import_module("kernelcut.codegen.families")
    for name, module in list(sys.modules.items()):
        if name.startswith("kernelcut.codegen"):
            monkeypatch.setitem(sys.modules, name.removeprefix("kernelcut."), module)
    return import_module("build_hooks")


@pytest.fixture
def cli(capsys):
    """Runs a command with options as flags, and gives (status, stdout, stderr)."""

    def run(*command, **options):
        status = main([*command, *(f"--{name}={value}" for name, value in options.items())])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def plan(cli):
    """`plan --json`, with what went to stderr under "notices"."""

    def run(select="", **options):
        status, out, err = cli("plan", "--json", select=select, **options)
        assert status == 0, err
        return {**json.loads(out), "notices": err}

    return run


@pytest.fixture
def refusal(cli):
    """The message of a plan that must fail."""

    def run(select="", **options):
        status, out, err = cli("plan", select=select, **options)
        assert (status, out) == (2, "")
        return err

    return run


@pytest.fixture
def fields_alone(monkeypatch):
    """As in an isolated build, where no model can be built to ask its layers."""
    monkeypatch.setattr(model_library, "can_build", lambda config: False)
