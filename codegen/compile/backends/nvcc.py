"""How nvcc is called."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from ...errors import UserError
from ..launcher.arithmetic import EXACT, exact_environment
from ..toolchain import flags_in

_NAMES_HOST = re.compile(r"-ccbin|--compiler-bindir")
_FLAG_VARIABLES = ("CUDAFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_INEXACT_STEP = re.compile(r" -fast-math|-ftz=1|-prec_div=0|-prec_sqrt=0")


def command(nvcc: str, users: Sequence[str], own: Sequence[str]) -> list[str]:
    words = [nvcc, "--forward-unknown-to-host-compiler"]
    host = os.environ.get("CUDAHOSTCXX", "").strip() or host_compiler(flags_in("CXX"))
    if host and not _NAMES_HOST.search(" ".join((*users, *own))):
        words.append(f"-ccbin={host}")
    return [*words, *_for_nvcc(users), f"-Xcompiler={EXACT}", *_for_nvcc(own)]


def _for_nvcc(flags: Sequence[str]) -> list[str]:
    """It would take these flags of the host's compiler for its own, with another meaning."""
    words = list(flags)
    for at, flag in enumerate(flags):
        is_value = (
            at
            and flags[at - 1].startswith(("-X", "--compiler-options"))
            and "=" not in flags[at - 1]
        )
        is_bare = flag == "-Werror" and all(
            after.startswith("-") for after in flags[at + 1 : at + 2]
        )
        if not is_value and (is_bare or flag in ("-Os", "-Og", "-Oz", "-Ofast")):
            words[at] = f"-Xcompiler={flag}"
    return words


def host_compiler(cxx: Sequence[str]) -> str:
    """That of CXX, unless nvcc has been given one, or CXX is the one that it finds by itself.

    A distribution's nvcc may then go on choosing an older gcc.
    """
    flags = " ".join(os.environ.get(name, "") for name in _FLAG_VARIABLES)
    if any(map(os.environ.get, ("CUDAHOSTCXX", "NVCC_CCBIN"))) or _NAMES_HOST.search(flags):
        return ""
    programs = (shutil.which(word) for word in reversed(cxx))  # the last, after such as ccache
    path, usual = next(filter(None, programs), None), shutil.which("g++")
    return "" if not path or (usual and os.path.samefile(path, usual)) else os.path.abspath(path)


def require_exact(start: Sequence[str]) -> None:
    """No later flag undoes --use_fast_math, which a script or a file of options may add."""
    if _INEXACT_STEP.search(_steps(*start, "-c", "any.cu")):
        raise UserError(
            f"{shlex.quote(start[0])} gets fast math from a script or a file of options, so the "
            "kernels would give wrong results: take it out, or set CUDACXX to nvcc itself"
        )


def link_flags(nvcc: str, *_: object) -> list[str]:
    """nvcc may be a script or a link, so it is asked where its toolkit is."""
    steps = _steps(*command(nvcc, (), ()), "any.o")
    settings = dict(re.findall(r"^#\$ (TOP|LIBRARIES)=(.*)", steps, re.MULTILINE))
    of_pypi = f"-L{settings['TOP']}/lib"
    libraries = ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
    return [*shlex.split(settings["LIBRARIES"]), of_pypi, *libraries]


def _steps(*words: str) -> str:
    return subprocess.run(
        [*words, "--dryrun"],
        env=exact_environment(),
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    ).stderr
