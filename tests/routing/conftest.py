"""Routing is tested on the real install, and on made-up builds for GPUs that are not here."""

import pytest
import torch

from kernelcut._runtime import devices as _devices, routing as _routing
from kernelcut.codegen import Arch, Inventory
from kernelcut.codegen.declare.option import Options
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.plan import report
from kernelcut.codegen.plan.planning import make_plan


@pytest.fixture
def switches(monkeypatch):
    """Starts routing afresh, as a new process with these KERNELCUT_ variables would."""
    tokens = []

    def start(**variables):
        for name in ("BACKEND", "DISABLE", "FALLBACK", "LOG", "RECORD"):
            monkeypatch.setenv(f"KERNELCUT_{name}", str(variables.get(name.lower(), "")))
        _routing._say_once.cache_clear()
        _routing._warn_once.cache_clear()
        tokens.append(_routing.current_router.set(_routing.Router()))

    yield start
    for token in reversed(tokens):
        _routing.current_router.reset(token)


@pytest.fixture
def pretend(monkeypatch, switches):
    """Routes as if a build for some archs were installed, on a machine with one GPU."""

    def install(archs, gpu, select="q=bf16 head_dim=128,256", **variables):
        options = Options(select, ("cpu", "cuda"), tuple(Arch(*arch) for arch in archs))
        built = Inventory(LIBRARY, report.contents(make_plan(LIBRARY, options)))
        for module in (_routing, _devices):
            monkeypatch.setattr(module, "inventory", lambda: built)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
        switches(**variables)

    return install
