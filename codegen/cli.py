"""``python -m codegen plan``, ``explain``, ``generate``, and a library's own commands."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from .compile.backends import BACKENDS
from .compile.refresh import refresh_record
from .declare.library import Command, Library
from .declare.loading import declared, modules_in
from .errors import UserError
from .install import commands
from .install.installed import Installed, installed_by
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
    first.add_argument("--library", default="", dest="module", help="or its installed package")

    def run() -> int:
        known, rest = first.parse_known_args(words)
        if rest[:1] in (["add"], ["remove"]) and not known.module:
            with _loaded(known.declaration) as library:
                known.module = library.name
        installed = installed_by(known.module) if known.module else None
        loaded = nullcontext(installed.library) if installed else _loaded(known.declaration)
        with loaded as library:
            parser = argparse.ArgumentParser(first.prog, parents=[first])
            parser.set_defaults(library=library, declaration=known.declaration)
            usual = (
                *_commands(library),
                *_install_commands(library, lambda: installed_by(known.module)),
            )
            return run_command(parser, (*usual, *library.commands), rest)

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
        raise UserError(
            "name the file that declares the kernels with --declaration, or their installed "
            "package with --library"
        )
    from .families import LIBRARY

    return LIBRARY


def _commands(library: Library) -> Iterator[Command]:
    for name, summary, add_arguments, run in (
        ("plan", "show what a build would compile", add_plan_arguments, run_plan),
        ("explain", "say why a kernel is in or out", add_explain_arguments, run_explain),
        ("tune", "time candidates, and keep the winners", _add_tune_arguments, _run_tune),
        ("costs", "keep what a build measured", _add_costs_arguments, _run_costs),
        ("generate", "write the sources of a build", _add_generate_arguments, _run_generate),
    ):
        yield Command(name, summary, partial(add_arguments, library=library), run)


def _install_commands(library: Library, installed: Callable[[], Installed]) -> list[Command]:
    return [
        Command(
            "add",
            "compile more kernels for an install, with no pip",
            partial(commands.add_add_arguments, library=library),
            lambda args: commands.run_add(args, installed()),
        ),
        Command(
            "remove",
            "delete kernels that were added",
            commands.add_remove_arguments,
            lambda args: commands.run_remove(args, installed()),
        ),
    ]


def _add_tune_arguments(parser: argparse.ArgumentParser, library: Library) -> None:
    from .tune import command  # planning alone has no need of jinja2

    if not any(family.tuning for family in library.families):
        raise UserError(f"no family of {library.name} has a tuning")
    _add_build_options(parser, library)
    command.add_arguments(parser)


def _run_tune(args: argparse.Namespace) -> int:
    from .tune import command

    return command.run(args.library, resolve(vars(args), args.library), args)


def _add_costs_arguments(parser: argparse.ArgumentParser, library: Library) -> None:
    parser.add_argument("folder", type=Path, help="the folder of a finished build")
    parser.add_argument("--out", type=Path, default=library.costs, help="default: the library's")


def _run_costs(args: argparse.Namespace) -> int:
    if args.out is None:
        raise UserError("name the record with Library(..., costs=PATH), or with --out")
    counts = refresh_record(args.library, args.folder, args.out)
    print(f"Sources measured: {counts.measured}, written to {args.out}")
    if counts.unmeasured:
        print(f"Sources left as they were, as a compiler cache served them: {counts.unmeasured}")
    return 0


def _add_generate_arguments(parser: argparse.ArgumentParser, library: Library) -> None:
    _add_build_options(parser, library)
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.add_argument(
        "--folder", type=Path, action="append", default=[], help="of C++, for CMake"
    )
    parser.add_argument("--kit", choices=("copied", "in-place"), help="where `add` finds that C++")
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


def _host(args: argparse.Namespace, variables: Mapping[str, str]) -> Host:
    compilers, archs = {}, {}
    for backend in map(args.library.backend, args.library.backends):
        prefix = f"CMAKE_{backend.language}_"
        of_cmake = "" if backend.language == "CXX" else variables.get(f"{prefix}COMPILER", "")
        compilers[backend.name] = vars(args).get(backend.compiler_option) or of_cmake
        archs[backend.name] = variables.get(f"{prefix}ARCHITECTURES", "")
    return Host(compilers, archs)


def _run_generate(args: argparse.Namespace) -> int:
    try:
        from .compile import cmake  # planning alone has no need of jinja2
    except ModuleNotFoundError as error:
        raise UserError(f"the generator needs {error.name}, which {sys.executable} lacks") from None

    variables = dict(setting.partition("=")[::2] for setting in args.cmake)
    plan = _plan(args, _host(args, variables))
    siblings = modules_in(Path(args.declaration).absolute().parent) if args.declaration else {}
    project = cmake.Project(variables, args.cxx_version, args.folder, args.kit)
    jobs = cmake.write_build(plan, project, args.out, siblings.values())
    print(report.as_text(plan))
    print(f"Compilers at once: {jobs}")
    return 0
