from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelcut_codegen import Axis, Family, Fold, Library, Unsupported


class RmsNorm(Family[Any]):
    name, signature, header, template = "norm", "void(const Params&)", "params.h", "unit.j2"
    axes = (
        Axis.of_names("dtype", ["float16", "float32"], default=["float16"]),
        Axis.of_names("fp8", ["e4m3", "e5m2"], default=["e4m3"]),
        Axis.of_sizes("width", [768, 1024, 4096, 5120, 8192], default=[4096]),
    )
    unsupported = (Unsupported("too-wide", "the limit is 16384", lambda p, _: p.width > 16384),)
    folds = (Fold("tile", "widths round up", lambda p: replace(p, width=-p.width // 1024 * -1024)),)


FAMILY = RmsNorm()
LIBRARY = Library("rmsnorm", [FAMILY], templates=Path(__file__).parent)
