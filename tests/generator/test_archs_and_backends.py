import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from libraries import CPU, built, family, library

from kernelcut import codegen
from kernelcut.codegen import (
    Arch,
    Archs,
    Axis,
    Backend,
    Implementation,
    Inventory,
    RoundUp,
    Unsupported,
    UserError,
    generate,
)
from kernelcut.codegen.compile.backends import BACKENDS
from kernelcut.codegen.declare.option import Options
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.plan import report
from kernelcut.codegen.plan.planning import make_plan

SPLIT = Axis.of_bools("split", default=False)
ANY_GPU = Implementation("any", "cuda")
# As on a machine without a toolkit, so that no arch is too old or too new for it.
NO_NVCC = [replace(BACKENDS["cuda"], find=lambda _: None)]


def gpu(name, *archs):
    return Implementation(name, "cuda", archs=archs)


def codes(tmp_path, families, archs, **attributes):
    """What each kernel is compiled to."""
    declared = library(tmp_path, *families, extra_backends=NO_NVCC, **attributes)
    *units, _ = generate(declared, tmp_path / "out", backends="cuda", archs=archs)
    return {
        unit.kernels[0].removesuffix("_nosplit"): " ".join(
            re.findall(r",code=(\w+)", str(unit.flags))
        )
        for unit in units
    }


@pytest.mark.parametrize(
    ("implementations", "archs", "expected"),
    [
        ([Implementation("ada", "cuda", Arch(8, 9))], "8.9", {"f_ada": "sm_89"}),
        ([Implementation("h", "cuda", Arch(9, 0))], "9.0", {"f_h": "sm_90a"}),
        ([gpu("b", "10.0f", "12.0a"), ANY_GPU], "10.3;12.0", {"f_b": "sm_100f sm_120a"}),
        ([gpu("b", "12.0a"), ANY_GPU], "12.1", {"f_any": "sm_121 compute_121"}),
        ([ANY_GPU], "10.0f 12.0a", {"f_any": "sm_100f sm_120a compute_100"}),
        ([gpu("t", "7.5"), ANY_GPU], "7.0;7.5;8.0", {"f_t": "sm_75", "f_any": "sm_80 compute_80"}),
        (
            [gpu("a", "8.0+PTX"), gpu("h", "9.0a")],
            "8.6;9.0",
            {"f_a": "sm_80 compute_80", "f_h": "sm_90a"},
        ),
        ([gpu("a", "8.0", "8.9")], "8.9", {"f_a": "sm_89"}),
    ],
)
def test_an_implementation_gets_the_archs_that_it_lists(tmp_path, implementations, archs, expected):
    assert codes(tmp_path, [family("f", SPLIT, implementations=implementations)], archs) == expected


def test_a_library_sets_its_oldest_arch(tmp_path):
    families = [family("f", SPLIT, implementations=[ANY_GPU])]
    assert codes(tmp_path, families, "7.5;8.0") == {"f_any": "sm_80 compute_80"}
    assert codes(tmp_path, families, "7.0;7.5", oldest_arch="7.5") == {"f_any": "sm_75 compute_75"}
    assert codes(tmp_path, families, "8.0;8.9", oldest_arch=Arch(8, 9)) == {
        "f_any": "sm_89 compute_89"
    }


def with_op(name, *implementations, **attributes):
    axes = (Axis.of_names("op", [name]), SPLIT)
    return family(name, *axes, implementations=implementations, **attributes)


def test_each_family_claims_its_own_archs(tmp_path):
    families = [with_op("f", ANY_GPU, gpu("h", "9.0a")), with_op("g", ANY_GPU)]
    assert codes(tmp_path, families, "9.0") == {"f_h": "sm_90a", "g_any": "sm_90 compute_90"}
    declared = library(tmp_path, *families, extra_backends=NO_NVCC)
    kernels = built(declared, backends="cuda", archs="9.0;12.0").kernels
    assert [name for name, kernel in kernels.items() if kernel.runs_on(Arch(9, 0))] == [
        "f_h_nosplit",
        "g_any_nosplit",
    ]


def test_a_selected_point_with_no_kernel_is_an_error(tmp_path, capsys):
    families = [with_op("f", ANY_GPU), with_op("g", gpu("h", "9.0a"))]
    with pytest.raises(UserError, match=r"op=g split=false: g has no implementation for arch 8\.0"):
        codes(tmp_path, families, "8.0")
    assert set(codes(tmp_path, families, "8.0;9.0")) == {"f_any", "g_h"}
    assert "g has no implementation for arch 8.0 (h takes 9.0a)" in capsys.readouterr().err


def test_a_miss_knows_the_rules_of_the_gpu(tmp_path):
    rule = Unsupported("no-split", "too old to split", lambda p, _: p.split, on=["any"])
    own = with_op("f", ANY_GPU, gpu("h", "9.0a"), unsupported=[rule])
    declared = library(
        tmp_path, own, extra_backends=NO_NVCC, rebuild=lambda o: f"make {o['archs']}"
    )
    miss, split = built(declared, backends="cuda", archs="8.0").miss, [own.make_point(split=True)]
    assert "rule no-split" in str(miss(split, "cuda", Arch(8, 6)))
    assert str(miss(split, "cuda", Arch(9, 0))).endswith("make 8.0;9.0")
    with pytest.raises(UserError, match="rule no-split"):
        built(declared, backends="cuda", archs="8.0", select="split=true")


def test_what_the_nearest_implementation_refuses_goes_to_the_next(tmp_path):
    only_split = Unsupported("split", "it always splits", lambda p, _: not p.split, on=["ada"])
    own = [gpu("ampere", "8.0+PTX"), gpu("ada", "8.9")]
    families = [family("f", Axis.of_bools("split"), implementations=own, unsupported=[only_split])]
    assert codes(tmp_path, families, "8.9") == {
        "f_ampere": "sm_80 compute_80",
        "f_ada_split": "sm_89",
    }
    narrow = built(library(tmp_path, *families), backends="cuda", archs="8.9", select="split=true")
    assert narrow.miss([families[0].point(False)], "cuda", Arch(8, 9)).select == "split=false"


def test_a_kernel_has_the_archs_of_every_point_that_folds_into_it(tmp_path):
    declared = family(
        "f",
        Axis.of_sizes("n", [32, 64]),
        implementations=[ANY_GPU, gpu("h", "9.0a")],
        unsupported=[Unsupported("whole", "whole tiles", lambda p, _: p.n % 64 == 33, on=["h"])],
        folds=[RoundUp("tile", "tiles", "n", to=64)],
    )
    own = library(tmp_path, declared, extra_backends=NO_NVCC)
    kernels = built(own, backends="cuda", archs="8.0;9.0", select="n=32,33").kernels
    assert kernels["f_any_64"].target["archs"] == ["8.0", "9.0"]


@pytest.mark.parametrize(
    ("archs", "expected"),
    [
        ("8.0", {"f_mma": "sm_80", "f_any_split": "sm_80 compute_80"}),
        ("9.0", {"f_any": "sm_90 compute_90", "f_any_split": "sm_90 compute_90"}),
    ],
)
def test_only_the_first_preferred_implementation_that_can_is_built(tmp_path, archs, expected):
    declared = family(
        "f",
        Axis.of_bools("split"),
        implementations=[ANY_GPU, gpu("old", "8.0"), gpu("mma", "8.0")],
        preference=["mma", "any", "old"],
        unsupported=[Unsupported("no-split", "it cannot", lambda p, _: p.split, on=["mma"])],
    )
    assert codes(tmp_path, [declared], archs) == expected


@pytest.mark.parametrize("unit_by", [None, ()])
def test_one_unit_holds_the_kernels_of_two_archs(tmp_path, unit_by):
    own = [gpu("sm80", "8.0"), Implementation("sm86", "cuda", ["8.6"], units_of="sm80")]
    declared = family("f", SPLIT, implementations=own, unit_by=unit_by)
    assert codes(tmp_path, [declared], "8.0;8.6") == {"f_sm80": "sm_80 sm_86"}
    (unit,) = (tmp_path / "out").glob("*.cu")
    assert "f_sm80_nosplit()" in unit.read_text() and "f_sm86_nosplit()" in unit.read_text()
    assert codes(tmp_path, [declared], "8.6") == {"f_sm86": "sm_86"}


def test_a_library_brings_a_backend(tmp_path):
    archs = Archs("gfx[0-9a-f]+", "--offload-arch={}", default=("gfx90a",))
    hip = Backend("hip", ".hip", program="g++", archs=archs, flags=["-fPIC"])
    own = [CPU, Implementation("hip", "hip"), Implementation("mi300", "hip", archs=["gfx942"])]
    declared = library(tmp_path, family("f", SPLIT, implementations=own), extra_backends=[hip])
    _, usual, _ = generate(declared, tmp_path / "out")
    assert (usual.path.name, usual.compiler) == ("f_hip_nosplit.hip", shutil.which("g++"))
    assert usual.flags == ["-fPIC", "--offload-arch=gfx90a"]
    named, _ = generate(declared, tmp_path / "out", backends=["hip"], archs=["gfx942"])
    assert (named.implementation, named.flags[1:]) == ("mi300", ["--offload-arch=gfx942"])
    with pytest.raises(UserError, match=r"'9\.0' does not match gfx"):
        generate(declared, tmp_path / "out", archs="9.0")


def test_a_new_arch_takes_one_record_and_leaves_the_other_kernels_alone():
    attention = LIBRARY.family_of_op("decode")
    decode = attention.record(attention.make_point(op="decode", q="bf16", head_dim=128), "sm80")
    record = replace(decode, implementation=Implementation("sm100", "cuda", archs=["10.0a"]))
    trial = type("Trial", (type(attention),), {"records": (*attention.records, record)})()
    families = [trial if each is attention else each for each in LIBRARY.families]
    options = Options("op=* head_dim=128", ("cuda",), (Arch(9, 0), Arch(10, 0)), {"fp8": "on"})

    def flags(plan):
        return {kernel.name: kernel.target.flags for kernel in plan.all_kernels}

    plan = make_plan(replace(LIBRARY, families=families), options)
    before, after = flags(make_plan(LIBRARY, options)), flags(plan)
    taken = {name for name in before if name.startswith("decode_sm80")}
    new = {name.replace("sm80", "sm100") for name in taken}
    assert taken and {after.pop(name) for name in new} == {
        ("-gencode=arch=compute_100a,code=sm_100a",)
    }
    assert after == {name: own for name, own in before.items() if name not in taken}
    routes = Inventory(plan.library, report.contents(plan)).implementations("cuda", Arch(10, 0))
    assert routes == ["sm100", "sm80"]


def test_the_core_names_no_backend_and_none_of_kernelcuts_options():
    def naming(pattern, *stages):
        modules = [
            p for name in stages for p in Path(codegen.__file__).with_name(name).rglob("*.py")
        ]
        assert len(modules) > 10
        return [path.name for path in modules if re.search(pattern, path.read_text(), re.I)]

    assert naming("cuda|nvcc", "select", "plan", "emit") == []
    assert (
        naming("fp8|xmx|head_dim", "declare", "select", "plan", "emit", "compile", "install") == []
    )
