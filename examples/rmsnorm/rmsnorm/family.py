"""The kernels of rmsnorm: one for each input dtype, FP8 format and tile."""

from pathlib import Path

from kernelcut_codegen import Axis, Family, Library, RoundUp, Unsupported

WIDEST = 16384  # a block keeps a whole row in its registers


class RmsNorm(Family):
    name = "norm"
    signature = "void(const Params&)"
    header = "params.h"
    template = "unit.j2"

    axes = (
        Axis.of_names("dtype", ["float16", "float32"], default=["float16"]),
        Axis.of_names("fp8", ["e4m3", "e5m2"], default=["e4m3"]),
        # Any width may be selected. These are what `width=*` stands for.
        Axis.of_sizes("width", [768, 1024, 4096, 5120, 8192], default=[4096]),
    )
    unsupported = (
        Unsupported(
            "too-wide", f"the limit is {WIDEST}", lambda point, backend: point.width > WIDEST
        ),
    )
    folds = (RoundUp("tile", "a width runs on the next multiple of 1024", "width", to=1024),)


FAMILY = RmsNorm()
LIBRARY = Library(
    "rmsnorm",
    [FAMILY],
    templates=Path(__file__).parent,
    costs=Path(__file__).with_name("costs.json"),
    from_model=lambda config: f"width={config['hidden_size']}",
)
