"""Loads the Python file that declares a library."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from types import ModuleType

from ..errors import UserError
from .library import Library

PUBLIC_NAME = "kernelcut_codegen"


def load_library(file: str | PathLike[str]) -> Library:
    """The ``LIBRARY`` of a declaration that is in no installed package."""
    with declared(file) as library:
        return library


@contextmanager
def declared(file: str | PathLike[str]) -> Iterator[Library]:
    """The file's ``LIBRARY``. Meanwhile it may import the modules beside it, in any style.

    The ``__init__.py`` beside it is not run, as that may import what is yet to be built.
    """
    path = Path(file).absolute()
    folder, before = path.parent, dict(sys.modules)
    package = ModuleType(folder.name if (folder / "__init__.py").exists() else "_declaration")
    package.__path__ = [str(folder)]
    stand_ins = {package.__name__: package, **_generator_under_its_public_name()}
    # An installed copy of the package must not answer for the modules beside the file.
    hidden = [name for name in before if name.partition(".")[0] == package.__name__]
    for name in hidden:
        del sys.modules[name]
    sys.modules.update(stand_ins)
    sys.path.insert(0, str(folder))
    try:
        variables = runpy.run_path(str(path), run_name=f"{package.__name__}.{path.stem}")
        if not isinstance(variables.get("LIBRARY"), Library):
            raise UserError(f"{file} must set LIBRARY to a {PUBLIC_NAME}.Library")
        yield variables["LIBRARY"]
    finally:
        sys.path.remove(str(folder))
        for name in {*stand_ins, *(name for name in modules_in(folder) if name not in before)}:
            sys.modules.pop(name, None)
        sys.modules.update({name: before[name] for name in (*hidden, *stand_ins) if name in before})


def modules_in(folder: Path) -> dict[str, Path]:
    """The loaded modules that were found through a folder, and not through a venv inside it."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "/")
        if file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts:
            found[name] = file
    own = Path(__file__).parents[1]
    return {name: file for name, file in found.items() if not file.is_relative_to(own)}


def _generator_under_its_public_name() -> dict[str, ModuleType]:
    """So that a declaration imports this very copy, whichever name it was started under."""
    own = str(__package__).rpartition(".")[0]
    return {
        PUBLIC_NAME + name.removeprefix(own): module
        for name, module in sys.modules.items()
        if name == own or name.startswith(f"{own}.")
    }
