import os

import pytest

from kernelcut._cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `kernelcut` with no build option in its environment: (status, stdout, stderr)."""
    for name in [name for name in os.environ if name.startswith("KERNELCUT_")]:
        monkeypatch.delenv(name)

    def run(*words):
        return main(list(map(str, words))), *capsys.readouterr()

    return run
