"""``kernelcut remove``: deletes added kernels. Those of the extension stay."""

from __future__ import annotations

import argparse

from kernelcut._runtime.manifest import INSTALLED
from kernelcut.codegen import hooks

add_arguments = hooks.add_remove_arguments


def run(args: argparse.Namespace) -> int:
    return hooks.run_remove(args, INSTALLED)
