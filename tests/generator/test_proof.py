"""A build has no kernel that a rule forbids or that C++ cannot find, or else it fails."""

import copy
from dataclasses import asdict, replace

import pytest
from libraries import family, kernels, library, run_program

from kernelcut.codegen import Axis, Fold, RoundUp, Unsupported, UserError, generate

DTYPE = Axis.of_names("dtype", ["bf16", "e4m3"])
FIND = """for (int dtype : {0, 1}) for (int dim : {64, 100, 128, 256}) {
  const FTable::Point point{FTable::Dtype(dtype), dim};
  std::putchar(FTable::find({}, point) ? 'k' : FTable::refusal({}, point) ? 'r' : '-');
}"""


def sources_of(tmp_path, applies, *folds, select="", axis=Axis.of_ints):
    rule = Unsupported("fp8", "FP8 has no 128", applies)
    declared = family("f", DTYPE, axis("dim", [64, 128, 256]), unsupported=[rule], folds=folds)
    return generate(library(tmp_path, declared), tmp_path / "out", select=select)


def allowed(dtype, dim):
    return not (dtype == "e4m3" and dim == 128)


def forbidden(point, backend):
    return not allowed(point.dtype, point.dim)


@pytest.mark.parametrize("to", [None, 64, [64, 128, 256]])
def test_no_fold_leads_to_a_kernel_that_a_rule_forbids(tmp_path, to):
    fold = RoundUp("up", "dims round up", "dim", to=to)
    with pytest.raises(UserError, match="folds into a point where FP8 has no 128"):
        sources_of(tmp_path, forbidden, fold, select="dtype=e4m3 dim=100")
    sources = sources_of(tmp_path, forbidden, fold, select="dim=100,256")
    assert kernels(sources) == ["f_cpu_bf16_128", "f_cpu_bf16_256", "f_cpu_e4m3_256"]
    assert run_program(sources, FIND) == ("-kkk-rrk" if to else "kkkkkrrk")


@pytest.mark.parametrize("fields", [vars, asdict])
def test_a_rule_may_take_the_point_apart(tmp_path, fields):
    sources = sources_of(tmp_path, lambda p, _: not allowed(**fields(p)))
    assert run_program(sources, FIND) == "krkkkrrk"


@pytest.mark.parametrize(
    ("applies", "message"),
    [
        (lambda p, _: object.__setattr__(copy.copy(p), "dim", 1), "fp8 cannot be compiled to C"),
        (lambda p, _: type(p.dim) is not int, "would not reach f_cpu_bf16_64: rule fp8"),
        (lambda p, _: type(p.dim) is int and p.dim > 64, "wrong for dtype=bf16 dim=128 on cpu"),
        (
            lambda p, _: {"bf16": False}[p.dtype],
            r"rule fp8 raises KeyError\('e4m3'\) for dtype=e4m3",
        ),
    ],
)
def test_a_rule_that_cpp_would_get_wrong_is_refused(tmp_path, applies, message):
    with pytest.raises(UserError, match=message):
        sources_of(tmp_path, applies, select="dtype=bf16 dim=64")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("into", "message"),
    [
        (lambda p: replace(p, dim=256) if type(p.dim) is int else p, "fold up gives another point"),
        (lambda p: replace(p, dim=p.dim / 2), "gives dim=32.0, which the axis lacks"),
        (lambda p: p.dim, "fold up must return a point"),
    ],
)
def test_a_fold_that_cpp_would_get_wrong_is_refused(tmp_path, into, message):
    with pytest.raises(UserError, match=message):
        sources_of(tmp_path, forbidden, Fold("up", "it widens", into))


def test_a_rule_that_raises_for_sizes_that_are_not_listed_is_told(tmp_path, capsys):
    table = {64: False, 128: True, 256: False}
    assert len(sources_of(tmp_path, lambda p, _: table[p.dim], axis=Axis.of_sizes)) == 5
    assert "rule fp8 raises KeyError(1) for dtype=bf16 dim=1, so" in capsys.readouterr().err
