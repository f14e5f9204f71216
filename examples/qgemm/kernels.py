"""The kernels of qgemm: one for each weight type, group size and tile."""

import shlex
from pathlib import Path

from kernelcut_codegen import Axis, Family, Implementation, Library, Tuning, Unsupported

# Rows and columns of the product, and the depth of a step.
USUAL_TILE = (8, 16, 32)
TILES = [(rows, columns, 32) for rows in (1, 4, 16, 64) for columns in (16, 64, 256)]
TILES += [USUAL_TILE, (16, 16, 128)]


class Gemm(Family):
    name = "gemm"
    signature = "void(const Problem&)"
    header = "problem.h"
    template = "unit.j2"
    axes = (
        Axis.of_names("weight", {"u4b8": "packed::U4B8", "u8b128": "packed::U8B128"}),
        # How many weights share a scale, where -1 is a whole column.
        Axis.of_ints("group", [-1, 32, 128]),
        Axis.of_tuples("tile", TILES, default=[USUAL_TILE]),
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
    tuning = Tuning(
        axes=["tile"],
        shapes={
            "m": [1, 2, 4, 8, 16, 32, 64, 128],
            # With sizes that the wide tiles do not divide, or they would win where they should not.
            "n": [16, 32, 64, 128, 192, 256, 320, 576, 1088],
            "k": [256],
        },
        benchmark="benchmark.h",
        include_dirs=["src", "third_party"],
        flags=["-DPACKED_LOW_BITS_FIRST=1"],
    )


def rebuild(options):
    settings = (f"-DQGEMM_{name.upper()}={shlex.quote(text)}" for name, text in options.items())
    return f"cmake -B build {' '.join(settings)} && cmake --build build"


LIBRARY = Library("qgemm", [Gemm()], templates=Path(__file__).parent, rebuild=rebuild)
