"""check_dispatch must pass a right dispatcher, and name what each wrong one does."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy
import pytest
from libraries import CPU, built, family, library

from kernelcut.codegen import Axis, Implementation, KernelNotBuiltError, RoundUp, Unsupported
from kernelcut.codegen.testing import check_dispatch

AXES = (Axis.of_bools("split"), Axis.of_ints("tile", [16, 32, 64]))


@pytest.fixture
def inventory(tmp_path):
    forward = family(
        "fwd",
        Axis.of_names("op", ["fwd"]),
        *AXES,
        implementations=[CPU, Implementation("old", "cpu")],
        unsupported=[Unsupported("no-split", "it cannot", lambda p, _: p.split, on=["old"])],
        folds=[RoundUp("next", "the next built tile serves", "tile")],
    )
    backward = family("bwd", Axis.of_names("op", ["bwd"]), *AXES)
    return built(library(tmp_path, forward, backward), select="tile=32; op=bwd tile=64")


def dispatcher(inventory):
    def call(point, implementation):
        refused = inventory.library.family_of(point).refusal(point, "cpu", implementation)
        if not refused and (kernel := inventory.kernel(point, implementation)):
            return kernel.name
        raise inventory.miss([point], implementation)

    return call


def test_a_right_dispatcher_passes(inventory):
    check_dispatch(inventory, ["cpu", "old"], dispatcher(inventory))


def no_rounding(call, point, implementation):
    if point.tile == 16:
        raise KernelNotBuiltError("not built", f"op={point.op} tile=16")
    return call(point, implementation)


def wrong_hint(call, point, implementation):
    try:
        return call(point, implementation)
    except KernelNotBuiltError:
        raise RuntimeError("demo has no kernel for op=fwd tile=32 on cpu") from None


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda call, p, i: call(replace(p, split=False), i), "no call reached bwd_cpu_split_32"),
        (lambda call, p, i: call(p, "cpu"), "old: no call reached fwd_old_nosplit_32"),
        (no_rounding, "op=fwd split=false tile=16: raised"),
        (wrong_hint, "op=bwd split=false tile=16: the selector 'op=fwd tile=32' would not add"),
    ],
)
def test_a_wrong_dispatcher_is_reported(inventory, fault, problem):
    call = dispatcher(inventory)
    with pytest.raises(AssertionError, match=problem):
        check_dispatch(inventory, ["cpu", "old"], lambda p, i: fault(call, p, i))


def test_a_tile_that_the_library_never_picks_is_reported(inventory):
    call = dispatcher(inventory)

    def picking(*tiles):
        return lambda p: [call(replace(p, tile=t if p.op == "bwd" else 32), "cpu") for t in tiles]

    check_dispatch(inventory, "cpu", picking(32, 64), chosen=["tile"])
    with pytest.raises(AssertionError, match=r"^no call reached bwd_cpu_nosplit_64\nno call"):
        check_dispatch(inventory, "cpu", picking(32), chosen=["tile"])


def test_a_size_that_should_round_up_is_tried(inventory):
    call = dispatcher(inventory)

    def listed_alone(point):
        if point.tile not in (16, 32, 64):
            raise KernelNotBuiltError("not built", "tile=32")
        return call(point, "cpu")

    with pytest.raises(AssertionError, match=r"^op=fwd split=false tile=20: raised"):
        check_dispatch(inventory, "cpu", listed_alone)


@pytest.mark.parametrize(
    ("result", "problem"),
    [
        (numpy.array([[1.0, math.nan, -math.inf]]) * 1.001, None),
        (numpy.array([[1.1, math.nan, -math.inf]]), r"result\[0\]\[0\] is 1.1, and the ref"),
        ([[math.nan, math.nan, -math.inf]], r"result\[0\]\[0\] is nan"),
        ([[1.0, math.nan, 0.0]], r"result\[0\]\[2\] is 0.0"),
        ([1.0], "another shape"),
    ],
)
def test_results_are_compared_with_a_reference(inventory, result, problem):
    call = dispatcher(inventory)
    with pytest.raises(AssertionError, match=problem) if problem else nullcontext():
        check_dispatch(
            inventory,
            "cpu",
            lambda point: (call(point, "cpu"), result),
            reference=lambda point: [[1.0, math.nan, -math.inf]],
            rtol=lambda point: 0.01,
        )
