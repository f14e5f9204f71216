"""The commands ``add`` and ``remove``."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from ..declare.library import Library
from ..declare.option import Option
from ..errors import UserError
from ..select.options import options_of
from .installed import Installed

_HELP = {
    "backends": "default: those of this install",
    "archs": "default: those of this install and machine",
}


def add_add_arguments(parser: argparse.ArgumentParser, library: Library) -> None:
    parser.add_argument("selector", nargs="*", help="the points to add, as in the build option")
    for option in _options(library):
        text = _HELP.get(option.name, option.help)
        if option.adds:
            parser.add_argument(f"--{option.name}", action="append", default=[], help=text)
        else:
            parser.add_argument(f"--{option.name}", default="", help=text)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_add(args: argparse.Namespace, installed: Installed) -> int:
    select = " ".join(args.selector)
    given = {each: vars(args)[each.name] for each in _options(installed.library)}
    options = {each.name: ",".join(value) if each.adds else value for each, value in given.items()}
    if not any(text.strip(" ;,") for text in (select, *options.values())):
        raise UserError(f"name what to add: a selector, or any of --{', --'.join(options)}")
    names = installed.add_planned(installed.plan(select, **options), _announce)
    if args.json:
        print(json.dumps({"schema": 1, "added": names, "folder": _folder(installed)}))
    elif names:
        print("\n".join([f"Added to {installed.cache.folder}:", *(f"  {name}" for name in names)]))
    else:
        print("Nothing to add: this install has every kernel that was asked for.")
    return 0


def add_remove_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("selector", nargs="*", help="a selector, or the names of kernels")
    parser.add_argument("--all", action="store_true", help="every kernel added to this install")
    parser.add_argument(
        "--others", action="store_true", help="what other installs and earlier versions added"
    )


def run_remove(args: argparse.Namespace, installed: Installed) -> int:
    text = " ".join(args.selector)
    if bool(text.strip(" ;")) == (args.all or args.others):
        raise UserError("name what to remove: either a selector, or --all or --others")
    if args.all or args.others:
        count = installed.cache.remove_folders(args.all, args.others)
        print(f"Kernels removed from {installed.cache.root}: {count}")
    else:
        print("\n".join(["Removed:", *(f"  {name}" for name in installed.remove(text))]))
    return 0


def _options(library: Library) -> list[Option]:
    return [option for option in options_of(library) if option.name != "select"]


def _announce(names: Sequence[str]) -> None:
    print(f"Kernels to compile: {len(names)}", file=sys.stderr, flush=True)


def _folder(installed: Installed) -> str:
    """Nothing may have needed a cache, on a machine that has no place for one."""
    try:
        return str(installed.cache.folder)
    except UserError:
        return ""
