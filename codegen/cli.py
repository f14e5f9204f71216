"""``python -m codegen plan``, ``explain``, ``generate``, and a library's own commands."""

from __future__ import annotations

import argparse
import json
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import explain, report
from .errors import UserError
from .jobs import job_count
from .library import Library
from .options import options_of, resolve
from .plan import Plan, make_plan

_Run = Callable[[argparse.Namespace], int]


def add_plan_arguments(parser: argparse.ArgumentParser, library: Library | None = None) -> None:
    _add_build_options(parser, library or _load(""))
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_plan(args: argparse.Namespace) -> int:
    plan = _plan(args)
    print(json.dumps(report.as_data(plan)) if args.json else report.as_text(plan))
    return 0


def add_explain_arguments(parser: argparse.ArgumentParser, library: Library | None = None) -> None:
    parser.add_argument("selector", nargs="+", help="the points to ask about")
    add_plan_arguments(parser, library)


def run_explain(args: argparse.Namespace, plan: Plan | None = None, name: str = "this plan") -> int:
    plan = plan or _plan(args)
    answers = explain.explain(plan, " ".join(args.selector))
    if args.json:
        print(json.dumps(explain.as_data(plan, answers)))
    else:
        print(explain.as_text(plan, answers, name))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--declaration", default="", help="the Python file of another library")
    try:
        library = _load(first.parse_known_args(argv)[0].declaration)
        args = _parser(first, library).parse_args(argv)
        status: int = args.run(args)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return status


def _load(declaration: str) -> Library:
    if declaration:
        library = runpy.run_path(declaration).get("LIBRARY")
        if not isinstance(library, Library):
            raise UserError(f"{declaration} must set LIBRARY to a {__package__}.Library")
        return library
    if not (Path(__file__).parent / "families").is_dir():
        raise UserError("name the file that declares the kernels with --declaration")
    from .families import LIBRARY

    return LIBRARY


def _parser(first: argparse.ArgumentParser, library: Library) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", parents=[first])
    parser.set_defaults(library=library)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, run: _Run) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    add_plan_arguments(add("plan", "show what a build would compile", run_plan), library)
    add_explain_arguments(add("explain", "say why a kernel is in or out", run_explain), library)
    _add_generate_arguments(add("generate", "write the sources of a build", _run_generate), library)
    for command in library.commands:
        command.add_arguments(add(command.name, command.help, command.run))
    return parser


def _add_generate_arguments(parser: argparse.ArgumentParser, library: Library) -> None:
    _add_build_options(parser, library)
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--cxx-version", default="", help="the C++ compiler, for the manifest")
    parser.add_argument("--nvcc", default="", help="the CUDA compiler, if already chosen")


def _add_build_options(parser: argparse.ArgumentParser, library: Library) -> None:
    parser.set_defaults(library=library)
    for option in options_of(library):
        variable = option.variable(library.name)
        parser.add_argument(f"--{option.name}", help=f"{option.help}; also {variable}")


def _plan(args: argparse.Namespace, nvcc: str = "") -> Plan:
    return make_plan(args.library, resolve(vars(args), args.library, nvcc))


def _run_generate(args: argparse.Namespace) -> int:
    from . import writer  # planning alone has no need of jinja2

    plan = _plan(args, args.nvcc)
    jobs = job_count(plan.estimate.peak_memory_mb)
    writer.write(writer.render(plan, args.cxx_version, jobs), args.out)
    print(report.as_text(plan))
    print(f"Compilers at once: {jobs}")
    return 0
