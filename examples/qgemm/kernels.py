"""The kernels of qgemm: one for each weight type, group size and tile."""

import shlex
from pathlib import Path

from kernelcut_codegen import Axis, Family, Implementation, Library, Unsupported


class Gemm(Family):
    name = "gemm"
    signature = "void(const Problem&)"
    header = "problem.h"
    template = "unit.j2"
    axes = (
        Axis.of_names("weight", {"u4b8": "packed::U4B8", "u8b128": "packed::U8B128"}),
        # How many weights share a scale, where -1 is a whole column.
        Axis.of_ints("group", [-1, 32, 128]),
        # Rows and columns of the product, and the depth of a step.
        Axis.of_tuples("tile", [(1, 64, 32), (8, 16, 32), (16, 16, 128)]),
    )
    implementations = (Implementation("cpu", "cpu"), Implementation("sycl", "sycl"))
    unsupported = (
        Unsupported(
            "step-in-group",
            "a step takes one scale, so it cannot be deeper than a group",
            lambda point, backend: point.group != -1 and point.tile[2] > point.group,
        ),
    )
    unit_by = ("weight",)


def rebuild(options):
    settings = (f"-DQGEMM_{name.upper()}={shlex.quote(text)}" for name, text in options.items())
    return f"cmake -B build {' '.join(settings)} && cmake --build build"


LIBRARY = Library("qgemm", [Gemm()], templates=Path(__file__).parent, rebuild=rebuild)
