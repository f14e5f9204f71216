"""``kernelcut remove``: deletes added kernels. Those of the extension stay."""

from __future__ import annotations

import argparse

from kernelcut._add import cache
from kernelcut._runtime.manifest import inventory
from kernelcut.codegen import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("selector", nargs="*", help="a selector, or names from `kernelcut list`")
    parser.add_argument("--all", action="store_true", help="every kernel added to this install")
    parser.add_argument(
        "--others", action="store_true", help="what other installs and earlier versions added"
    )


def run(args: argparse.Namespace) -> int:
    has_selector = bool("".join(args.selector).strip(" ;"))
    if has_selector == (args.all or args.others):
        raise UserError("name what to remove: either a selector, or --all or --others")
    if has_selector:
        names = _matching(args.selector)
        cache.remove(names)
        print("\n".join(["Removed:", *(f"  {name}" for name in names)]))
        return 0
    folders = [
        folder
        for folder in cache.install_folders()
        if (args.all if folder == cache.folder() else args.others)
    ]
    count = sum(map(cache.remove_folder, folders))
    print(f"Kernels removed from {cache.root()}: {count}")
    return 0


def _matching(words: list[str]) -> list[str]:
    contents, text = inventory(), " ".join(words)
    by_name = all(word in contents.kernels for word in words)
    matches = words if by_name else [kernel.name for kernel in contents.matching(text)]
    names = [name for name in matches if name in contents.added]
    if not names:
        built_in = ": those that match are in the extension, so a rebuild removes them"
        raise UserError(f"no added kernel matches {text!r}{built_in if matches else ''}")
    return names
