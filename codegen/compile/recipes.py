"""The command lines that compile and link a backend's sources where CMake does not."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..declare.backend import Backend
from ..declare.compiler import Compiler
from ..errors import UserError
from .launcher.arithmetic import EXACT, EXACT_LINK, exact, exact_environment
from .toolchain import flags_in, output_of

CMAKE_VARIABLES = ("CXXFLAGS",)
SETUPTOOLS_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS")

_PREPROCESSOR = ("-D", "-U", "-I", "-isystem", "-iquote", "-idirafter")
# The library's copy of a runtime must not mix with torch's, or with that of another library.
_LINKER = "-Wl,--exclude-libs=ALL,--no-undefined,--strip-debug"
_INEXACT_MACROS = re.compile(
    r"define __(FAST_MATH|FINITE_MATH_ONLY|ASSOCIATIVE_MATH|RECIPROCAL_MATH|NO_SIGNED_ZEROS)__ 1"
)


@dataclass(frozen=True)
class Recipe:
    backend: Backend
    compiler: Compiler | None  # None for the host's
    variables: Sequence[str]  # of the environment, with the user's flags for the host's compiler

    @classmethod
    def of(cls, backend: Backend, compiler: Compiler | None, variables: Sequence[str]) -> Recipe:
        """Raises UserError unless the compiler is there, and keeps the kernels' arithmetic."""
        if backend.find and not compiler:
            raise UserError(f"the {backend.name} kernels cannot be compiled: {backend.missing}")
        recipe = cls(backend, compiler, variables)
        if compiler is None:
            require_exact_host(recipe.compile([]))
        elif backend.check:
            backend.check(recipe.compile([]))
        return recipe

    def compile(self, flags: Sequence[str]) -> list[str]:
        """All but the source, its output and its backend's flags. ``flags`` are the library's."""
        users = [f for name in self.variables for f in flags_in(name) if not f.startswith("-std=")]
        own = [
            *([] if any(f.startswith("-std=") for f in flags) else ["-std=c++17"]),
            "-O3",
            *flags,
        ]
        if self.compiler is None:
            return [*host_command(), *exact(users), EXACT, "-fPIC", *own, "-x", "c++"]
        users = [*preprocessor_flags(users), *exact(flags_in(self.backend.variable))]
        program = os.path.abspath(self.compiler.path)
        if self.backend.command:
            return self.backend.command(program, users, own)
        return [program, *users, *own]

    @property
    def compiler_name(self) -> str:
        """As the manifest gives it."""
        if self.compiler:
            return f"{self.compiler.vendor} {self.compiler.version}"
        return output_of(*host_command(), "--version").partition("\n")[0]

    @property
    def identity(self) -> list[str]:
        """What tells its compilers from others that the same commands would start."""
        hidden = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
        programs = [host_command(), *([[self.compiler.path]] if self.compiler else [])]
        return [*(output_of(*program, "--version") for program in programs), repr(hidden)]

    def link_flags(self, objects: Sequence[str], folder: Path) -> list[str]:
        """What the host's linker needs beside these objects. It may write to the folder."""
        link = self.backend.link
        return link(self.compiler.path, objects, folder) if link and self.compiler else []


def link_command(inputs: Sequence[str], output: str) -> list[str]:
    """For a shared library that stands alone."""
    users = exact([*flags_in("CXXFLAGS"), *flags_in("LDFLAGS")])
    own = [*EXACT_LINK, "-shared", "-pthread", _LINKER]
    return [*host_command(), *users, *own, *inputs, "-ldl", "-o", output]


def host_command() -> list[str]:
    name, *arguments = flags_in("CXX") or [shutil.which("c++") or "g++"]
    path = shutil.which(name)
    if path is None:
        raise UserError(f"the C++ compiler {name} was not found: install g++, or set CXX")
    return [os.path.abspath(path), *exact(arguments)]


def require_exact_host(command: Sequence[str]) -> None:
    """A script around a compiler can add flags after all of ours."""
    macros = subprocess.run(
        [*command, "-x", "c++", "-dM", "-E", os.devnull],
        env=exact_environment(),
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if _INEXACT_MACROS.search(macros.stdout):
        raise UserError(
            f"{shlex.quote(command[0])} turns on fast math whatever its flags say, so the kernels "
            "would give wrong results: set CXX to a compiler that does not"
        )


def preprocessor_flags(flags: Sequence[str]) -> Iterator[str]:
    """Those that mean the same to every compiler."""
    for before, flag in zip(("", *flags), flags, strict=False):
        if flag.startswith(_PREPROCESSOR) or before in _PREPROCESSOR:
            yield flag
