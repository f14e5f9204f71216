import os

import pytest


@pytest.fixture(autouse=True)
def no_inherited_options(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KERNELCUT_", "DEMO_", "TORCH_CUDA")) and "_TEST_" not in name:
            monkeypatch.delenv(name)
