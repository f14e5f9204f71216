"""Takes out the flags by which a compiler would change a kernel's results."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

# In a command, it parts the user's flags from the library's own, which stay as they are. It also
# undoes what a script around the compiler, or a file of flags, has put before it.
EXACT = "-fno-fast-math"
# Without these, the driver links a start file that flushes denormals in the whole process.
EXACT_LINK = (EXACT, "-fno-unsafe-math-optimizations", "-O3")

_INEXACT = re.compile(
    r"""--?(f?fast|use.fast).math | -fast | -m(recip.*|daz-ftz|fpmath=.*|pc32|pc64|low-precision-.*)
    | -f(unsafe-math-optimizations|finite-math-only|associative-math|reciprocal-math|approx-func)
    | -f(no-signed-zeros|no-honor-.*|cx-limited-range|cx-fortran-rules|single-precision-constant)
    | -f(excess-precision|fp-contract|f?p-model|fp-eval-method|denormal-fp-math.*)=.*
    | -f(gpu|cuda)-(flush-denormals-to-zero|approx-transcendentals)
    | --?(ftz|prec.div|prec.sqrt|fmad)(=.*)? | -fp-model""",
    re.VERBOSE,
)
_VALUES = ("true", "false", "precise", "strict", "consistent", "fast", "fast=1", "fast=2")
# Each hands a list of flags to one of the compiler's tools.
_FORWARDERS = (
    "-Xcompiler",
    "--compiler-options",
    "-Xptxas",
    "--ptxas-options",
    "-Xcicc",
    "-Xclang",
)
_HIDDEN_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def exact(flags: Sequence[str]) -> list[str]:
    kept, rest = [], list(flags)
    while rest:
        flag = rest.pop(0)
        name, joined, value = flag.partition("=")
        if name in _FORWARDERS and (joined or rest):
            value = value if joined else rest.pop(0)
            inner = re.findall(r"[^,\s\"]+", value)
            if exact(inner) != inner:
                value = ",".join(exact(inner))
            if value:
                kept += [f"{name}={value}"] if joined else [name, value]
        elif flag in ("-Ofast", "--optimize=fast"):
            kept.append("-O3")
        elif not _INEXACT.fullmatch(flag):
            kept.append(flag)
        elif rest and rest[0] in _VALUES:
            del rest[0]
    return kept


def exact_command(command: Sequence[str]) -> list[str]:
    end = max((at for at, word in enumerate(command) if word.endswith(EXACT)), default=0)
    return [*exact(command[: end + 1]), *command[end + 1 :]]


def exact_environment() -> dict[str, str]:
    variables = dict(os.environ)
    for name in variables.keys() & _HIDDEN_FLAGS:
        variables[name] = " ".join(exact(variables[name].split()))
    return variables
