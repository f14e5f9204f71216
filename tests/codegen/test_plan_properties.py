"""Seeded random selections, checked against what the selector language promises."""

import itertools
import random
import shlex

import pytest

from kernelcut.codegen import UserError, pip_command
from kernelcut.codegen.declare.archs import Arch
from kernelcut.codegen.declare.option import Options
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.families.attention import FAMILY, make_point
from kernelcut.codegen.plan import report
from kernelcut.codegen.plan.planning import make_plan

seeds = pytest.mark.parametrize("seed", range(30))

DTYPES = ["fp16", "bf16", "e4m3", "e5m2", "fp32"]
VALUES = {
    "op": ["prefill", "decode"],
    "q": DTYPES,
    "kv": DTYPES,
    "o": DTYPES,
    "head_dim": ["8", "64", "80", "128", "160", "192/128", "64/256", "256", "512"],
    "page": ["none", "1", "16", "48"],
}


def plan_of(select, fp8="auto"):
    archs = (Arch(8, 0), Arch(9, 0))
    return make_plan(LIBRARY, Options(select, ("cpu", "cuda"), archs, {"fp8": fp8}))


def requested(select, fp8="auto"):
    return set(plan_of(select, fp8).requested)


def clauses(rng, axes):
    return {axis: rng.sample(VALUES[axis], rng.randint(1, len(VALUES[axis]))) for axis in axes}


def text(term):
    return " ".join(f"{axis}={','.join(values)}" for axis, values in term.items())


def random_term(rng):
    """A term that yields a kernel, with some axes left out and some wild."""
    while True:
        term = clauses(rng, rng.sample(list(VALUES), rng.randint(1, 6)))
        if rng.random() < 0.3:
            term[rng.choice(["q", "kv", "o"])] = ["*"]
        try:
            plan_of(text(term))
        except UserError:
            continue
        return text(term)


def is_valid(point):
    q, kv, o = point.dtypes
    if q in ("e4m3", "e5m2"):
        dtypes_fit = kv == q and o in ("fp16", "bf16")
    else:
        dtypes_fit = o == q and kv in ([q] if q == "fp32" else [q, "e4m3", "e5m2"])
    return dtypes_fit


@seeds
def test_a_full_term_is_the_valid_part_of_its_product(seed):
    term = clauses(random.Random(seed), VALUES)
    rows = itertools.product(*term.values())
    valid = set(filter(is_valid, (make_point(**dict(zip(term, r, strict=True))) for r in rows)))
    if valid:
        assert requested(text(term)) == valid
    else:
        with pytest.raises(UserError, match="yields no kernel: rule "):
            plan_of(text(term))


@seeds
def test_terms_add_up_in_any_order(seed):
    rng = random.Random(seed)
    first, second = random_term(rng), random_term(rng)
    assert requested(f"{first}; {second}") == requested(first) | requested(second)
    assert plan_of(f"{first}; {second}").kernels == plan_of(f"{second};{first};{second}").kernels


@seeds
def test_exclusions_apply_last(seed):
    rng = random.Random(seed)
    term = f"{random_term(rng)}; page=7"
    op, page = rng.choice(VALUES["op"]), rng.choice([1, 16, 48])
    left = {point for point in requested(term) if (point.op, point.page) != (op, page)}
    assert requested(f"!op={op} page={page}; {term}") == left


@seeds
def test_every_point_has_one_kernel_and_every_kernel_a_point(seed):
    plan = plan_of(random_term(random.Random(seed)), "on")
    kernels = {kernel.name: kernel for kernel in plan.kernels}
    assert len(kernels) == len(plan.kernels)
    reached = set()
    for point in plan.requested:
        for implementation in ["cpu"] if point.q == "fp32" else ["cpu", "sm80", "sm90"]:
            kernel = kernels[FAMILY.kernel_name(point, implementation)]
            assert (kernel.point.op, kernel.point.dtypes) == (point.op, point.dtypes)
            assert all(map(int.__le__, point.head_dim, kernel.point.head_dim))
            reached.add(kernel.name)
            if implementation == "sm90" and kernel.point.head_dim == (576, 512):
                fp8 = point.kv in ("e4m3", "e5m2")
                reached.add(f"{kernel.name}_mla{'_transposed' * fp8}")
                if fp8 and point.op == "decode":
                    reached.add(f"{kernel.name}_mla_few_rows")
    assert reached == set(kernels)


@seeds
def test_points_round_trip_through_a_selector(seed):
    rng = random.Random(seed)
    points = plan_of(random_term(rng), "on").requested
    some = set(rng.sample(points, rng.randint(1, len(points))))
    for fp8 in ("auto", "on"):
        assert requested(FAMILY.selector(some), fp8) == some


@seeds
def test_the_pip_command_keeps_what_is_built(seed, plan, monkeypatch):
    rng = random.Random(seed)
    fp8 = rng.choice(["auto", "on", "off"])
    built = plan_of(rng.choice(["", "!q=fp16", "head_dim=*; !op=decode kv=bf16"]), fp8)
    extra = random_term(rng)
    words = shlex.split(pip_command(report.contents(built), extra, "cuda", "8.9"))
    flags = dict(w.removeprefix("-Ckernelcut.").split("=", 1) for w in words if w[:2] == "-C")
    monkeypatch.setenv("KERNELCUT_FP8", fp8)
    monkeypatch.setenv("KERNELCUT_SELECT", "!op=*")

    rebuilt = plan(**flags)
    points = {make_point(**point) for point in rebuilt["requested"]}
    assert points == set(built.requested) | requested(extra, "on" if fp8 == "on" else "auto")
    assert rebuilt["options"]["archs"] == ["8.0", "8.9", "9.0"]
    assert {"--no-cache-dir", "--force-reinstall", "--no-deps"} <= set(words)


@seeds
def test_a_damaged_selector_is_planned_or_refused_with_a_message(seed):
    rng = random.Random(seed)
    original = random_term(rng)
    for _ in range(10):
        letters = list(original)
        for _ in range(rng.randint(1, 3)):
            letters[rng.randrange(len(letters))] = rng.choice([*"=,;!*/ 09x\"'\\\n²", ""])
        try:
            assert plan_of("".join(letters)).kernels
        except UserError as error:
            assert "select" in str(error)
