"""The ``kernelcut`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from kernelcut._runtime.errors import KernelNotBuiltError
from kernelcut.codegen import UserError, cli
from kernelcut.codegen.declare.library import Command

# Each module has add_arguments(parser) and run(args), which returns the exit status.
_COMMANDS = {
    "plan": ("kernelcut._cli.plan", "show what a build would compile"),
    "explain": ("kernelcut._cli.explain", "say why a kernel is in this install or a plan, or out"),
    "import-conf": ("kernelcut._cli.import_conf", "turn vllm-xpu-kernels' .conf files into TOML"),
    "doctor": ("kernelcut._cli.doctor", "check this install against the machine, and a model"),
    "list": ("kernelcut._cli.listing", "show the kernels of this install"),
    "add": ("kernelcut._cli.add", "compile more kernels for this install, with no pip"),
    "remove": ("kernelcut._cli.remove", "delete kernels that were added"),
    "verify": ("kernelcut._cli.verify", "check every built kernel against a float64 reference"),
    "bench": ("kernelcut._bench", "time the kernels against their peers"),
    "xmx": ("kernelcut._cli.xmx", "verify and time the kernels for an Intel GPU's matrix engine"),
}


def _command(name: str, module: str, summary: str) -> Command:
    """Its module is imported only if it is run, as some import torch, which takes seconds."""
    return Command(
        name,
        summary,
        lambda parser: import_module(module).add_arguments(parser),
        lambda args: import_module(module).run(args),
    )


def main(argv: Sequence[str] | None = None) -> int:
    def run() -> int:
        commands = [_command(name, *about) for name, about in _COMMANDS.items()]
        words = sys.argv[1:] if argv is None else argv
        try:
            return cli.run_command(argparse.ArgumentParser(prog="kernelcut"), commands, words)
        except ImportError as error:  # of torch, or of a library that the extension links
            raise UserError(f"{error}; `kernelcut doctor` checks the install") from None

    return cli.reporting_errors(run, ValueError, KernelNotBuiltError)
