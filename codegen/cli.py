"""``python -m codegen plan``, ``explain``, ``generate``, and a library's own commands."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from .compile.backends import BACKENDS
from .compile.jobs import job_count
from .declare.library import Command, Library
from .declare.loading import declared, modules_in
from .errors import UserError
from .plan import explain, report
from .plan.planning import Plan, make_plan
from .select.options import Host, options_of, resolve


def add_plan_arguments(parser: argparse.ArgumentParser, library: Library | None = None) -> None:
    _add_build_options(parser, library or _own_library())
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
    words = list(sys.argv[1:] if argv is None else argv)
    first = argparse.ArgumentParser(f"python -m {__package__}", add_help=False, allow_abbrev=False)
    first.add_argument("--declaration", default="", help="the Python file of another library")

    def run() -> int:
        known, rest = first.parse_known_args(words)
        with _loaded(known.declaration) as library:
            parser = argparse.ArgumentParser(first.prog, parents=[first])
            parser.set_defaults(library=library, declaration=known.declaration)
            return run_command(parser, (*_commands(library), *library.commands), rest)

    return reporting_errors(run)


def run_command(
    parser: argparse.ArgumentParser, commands: Iterable[Command], words: Sequence[str]
) -> int:
    """Only the command that is named gets its arguments, as adding them may import much."""
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in commands:
        subparser = subparsers.add_parser(command.name, help=command.help, description=command.help)
        if command.name in words[:1]:
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    args = parser.parse_args(words)
    status: int = args.run(args)
    sys.stdout.flush()
    return status


def reporting_errors(run: Callable[[], int], *expected: type[Exception]) -> int:
    """The exit status of a program, where a user's mistake is a line and no traceback."""
    mistakes: tuple[type[Exception], ...] = (UserError, OSError, *expected)
    try:
        return run()
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except mistakes as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _loaded(declaration: str) -> AbstractContextManager[Library]:
    return declared(declaration) if declaration else nullcontext(_own_library())


def _own_library() -> Library:
    if not (Path(__file__).parent / "families").is_dir():
        raise UserError("name the file that declares the kernels with --declaration")
    from .families import LIBRARY

    return LIBRARY


def _commands(library: Library) -> Iterator[Command]:
    for name, summary, add_arguments, run in (
        ("plan", "show what a build would compile", add_plan_arguments, run_plan),
        ("explain", "say why a kernel is in or out", add_explain_arguments, run_explain),
        ("generate", "write the sources of a build", _add_generate_arguments, _run_generate),
    ):
        yield Command(name, summary, partial(add_arguments, library=library), run)


def _add_generate_arguments(parser: argparse.ArgumentParser, library: Library) -> None:
    _add_build_options(parser, library)
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--cxx-version", default="", help="the C++ compiler, for the manifest")
    parser.add_argument(
        "--cmake", action="append", default=[], metavar="NAME=VALUE", help="a variable of CMake"
    )
    for backend in BACKENDS.values():
        if option := backend.compiler_option:
            parser.add_argument(f"--{option}", help=f"the {backend.name} compiler, if chosen")


def _add_build_options(parser: argparse.ArgumentParser, library: Library) -> None:
    parser.set_defaults(library=library)
    for option in options_of(library):
        variable = option.variable(library.name)
        parser.add_argument(f"--{option.name}", help=f"{option.help}; also {variable}")


def _plan(args: argparse.Namespace, host: Host | None = None) -> Plan:
    options = resolve(vars(args), args.library, host or Host(needs_compilers=False))
    return make_plan(args.library, options)


def _host(args: argparse.Namespace) -> Host:
    variables = dict(setting.partition("=")[::2] for setting in args.cmake)
    compilers, archs = {}, {}
    for backend in map(args.library.backend, args.library.backends):
        prefix = f"CMAKE_{backend.language}_"
        of_cmake = "" if backend.language == "CXX" else variables.get(f"{prefix}COMPILER", "")
        compilers[backend.name] = vars(args).get(backend.compiler_option) or of_cmake
        archs[backend.name] = variables.get(f"{prefix}ARCHITECTURES", "")
    return Host(compilers, archs)


def _run_generate(args: argparse.Namespace) -> int:
    try:
        from .emit import writer  # planning alone has no need of jinja2
    except ModuleNotFoundError as error:
        raise UserError(f"the generator needs {error.name}, which {sys.executable} lacks") from None

    plan = _plan(args, _host(args))
    jobs = job_count(plan.estimate.peak_memory_mb)
    siblings = modules_in(Path(args.declaration).absolute().parent) if args.declaration else {}
    script = writer.render_cmake(plan, jobs, siblings.values())
    writer.write({**writer.render(plan, args.cxx_version), "sources.cmake": script}, args.out)
    print(report.as_text(plan))
    print(f"Compilers at once: {jobs}")
    return 0
