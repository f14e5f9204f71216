"""The ``kernelcut`` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from kernelcut._runtime.errors import KernelNotBuiltError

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
}


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="kernelcut")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # the others may import torch, which takes seconds
            module = import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, KernelNotBuiltError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except ImportError as error:  # of torch, or of a library that the extension links
        print(f"error: {error}; `kernelcut doctor` checks the install", file=sys.stderr)
        return 2
    return status
