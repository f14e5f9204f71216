"""What the two generations of GPU can do."""

from dataclasses import replace

from kernelcut_codegen import Fold, RoundUp, Unsupported

TURING_WIDTH = Unsupported(
    "turing-shared-memory",
    "a row of over 8192 does not fit the shared memory of sm75",
    lambda point, backend: point.width > 8192,
    on=["sm75"],
)

ALWAYS_MASKS = Fold(
    "mask-at-run-time",
    "sm75 has one kernel for causal calls and plain ones, which halves its build",
    lambda point: replace(point, causal=True),
    on=["sm75"],
)

NEXT_WIDTH = RoundUp(
    "next-width", "a row runs on the narrowest built kernel that holds it", "width"
)
