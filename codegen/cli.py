"""``python -m codegen plan`` and ``generate``. The first is also ``kernelcut plan``."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from . import report
from .errors import UserError
from .families.attention import FAMILY, Point
from .options import CORE_OPTIONS, resolve
from .plan import Plan, make_plan


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    _add_build_options(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run_plan(args: argparse.Namespace) -> int:
    plan = _plan(args)
    print(json.dumps(report.as_data(plan)) if args.json else report.as_text(plan))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m codegen")
    commands = parser.add_subparsers(dest="command", required=True)
    add_plan_arguments(commands.add_parser("plan", help="show what a build would compile"))
    generate = commands.add_parser("generate", help="write the sources of a build")
    _add_build_options(generate)
    generate.add_argument("--out", type=Path, required=True, help="the folder to write to")
    generate.add_argument("--cxx-version", default="", help="the C++ compiler, for the manifest")
    generate.add_argument("--nvcc", default="", help="the CUDA compiler, if already chosen")
    args = parser.parse_args(argv)
    try:
        return run_plan(args) if args.command == "plan" else _run_generate(args)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _add_build_options(parser: argparse.ArgumentParser) -> None:
    for option in (*CORE_OPTIONS, *FAMILY.options):
        parser.add_argument(f"--{option.name}", help=f"{option.help}; also {option.variable}")


def _plan(args: argparse.Namespace, nvcc: str = "") -> Plan[Point]:
    return make_plan(FAMILY, resolve(vars(args), FAMILY.options, nvcc))


def _run_generate(args: argparse.Namespace) -> int:
    from . import writer  # planning alone has no need of jinja2

    plan = _plan(args, args.nvcc)
    compilers = {"c++": args.cxx_version}
    if plan.options.nvcc:
        compilers["cuda"] = f"NVIDIA {plan.options.nvcc.version}"
    writer.write(writer.render(plan, compilers), args.out)
    print(report.as_text(plan))
    return 0
