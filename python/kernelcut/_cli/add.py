"""``kernelcut add``: compiles the kernels that this install lacks."""

from __future__ import annotations

import argparse

from kernelcut._runtime.manifest import INSTALLED
from kernelcut.codegen import hooks
from kernelcut.integrations.vllm import _report as vllm_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hooks.add_add_arguments(parser, INSTALLED.library)
    parser.add_argument("--vllm", metavar="ARGS", help="the arguments of a `vllm serve` to serve")


def run(args: argparse.Namespace) -> int:
    if args.vllm is not None:
        report = vllm_report.ask_vllm(args.vllm)
        args.selector = ["; ".join(filter(None, (" ".join(args.selector), report.select())))]
        args.backends = args.backends or report.backend
    return hooks.run_add(args, INSTALLED)
