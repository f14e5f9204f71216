"""Runs an installer's command, and lets it find this copy of the generator as a wheel.

The generator is on no index, and pip forgets the ``--find-links`` of an install. Without this, an
isolated build of a library that requires the generator could not start.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

_OF_THE_INSTALLER = ("INSTALLER", "REQUESTED", "direct_url.json")
_SEPARATORS = {"PIP_FIND_LINKS": " ", "UV_FIND_LINKS": ","}


def _write_wheel(folder: Path) -> None:
    installed = metadata.distribution("kernelcut-codegen")
    name = f"kernelcut_codegen-{installed.version}-py3-none-any.whl"
    with zipfile.ZipFile(folder / name, "w", strict_timestamps=False) as wheel:
        for file in installed.files or ():
            if file.suffix != ".pyc" and file.name not in _OF_THE_INSTALLER:
                wheel.write(file.locate(), file)


def main(command: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        _write_wheel(Path(folder))
        links = {
            name: separator.join(filter(None, (Path(folder).as_uri(), os.environ.get(name))))
            for name, separator in _SEPARATORS.items()
        }
        return subprocess.run(command, env=os.environ | links, check=False).returncode


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
