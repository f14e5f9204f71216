"""The kernels of softmax: a forward family and a backward one."""

import shlex
from pathlib import Path

import rules
from kernelcut_codegen import Axis, Family, Implementation, Library

DTYPE = Axis.of_names("dtype", {"float16": "Half", "float32": "float"}, default=["float16"])
WIDTH = Axis.of_ints("width", [256, 1024, 4096, 8192, 16384], default=[4096])
LOG = Axis.of_bools("log")


class Softmax(Family):
    signature = "void(const Params&)"
    header = "params.h"
    implementations = (
        Implementation("cpu", "cpu"),
        Implementation("sm75", "cuda", archs=["7.5"]),
        Implementation("sm80", "cuda", archs=["8.0+PTX", "9.0"], flags=["--use_fast_math"]),
    )
    unsupported = (rules.TURING_WIDTH,)
    unit_by = ("dtype",)


class Forward(Softmax):
    name = "forward"
    template = "forward.j2"
    axes = (Axis.of_names("op", ["forward"]), DTYPE, WIDTH, LOG, Axis.of_bools("causal"))
    folds = (rules.ALWAYS_MASKS, rules.NEXT_WIDTH)


class Backward(Softmax):
    name = "backward"
    template = "backward.j2"
    axes = (Axis.of_names("op", ["backward"]), DTYPE, WIDTH, LOG)
    folds = (rules.NEXT_WIDTH,)


def rebuild(options):
    variables = (f"SOFTMAX_{name.upper()}={shlex.quote(text)}" for name, text in options.items())
    pip = "pip install --force-reinstall --no-deps --find-links ../wheels ."
    return f"{' '.join(variables)} {pip}  # in a checkout of softmax, beside the generator's wheel"


FOLDER = Path(__file__).parent
LIBRARY = Library(
    "softmax", [Forward(), Backward()], FOLDER, costs=FOLDER / "costs.json", rebuild=rebuild
)
