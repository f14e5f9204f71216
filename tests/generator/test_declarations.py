"""What other libraries may declare, what they may not, and what their selectors mean."""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
from libraries import CPU, built, family, kernels, library

from kernelcut import codegen
from kernelcut.codegen import (
    Axis,
    Fold,
    Implementation,
    RoundUp,
    Unsupported,
    UserError,
    generate,
    record,
)
from kernelcut.codegen.cli import main
from kernelcut.codegen.emit import generation

SPLIT = Axis.of_bools("split")
WIDTH = Axis.of_sizes("width", [64, 128], default=[64])
NEVER = Unsupported("never", "no", lambda p, _: False)
GUEST = Implementation("guest", "cpu", flags=["-DGUEST"], units_of="cpu")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Axis.of_names("x", []), "has no values"),
        (lambda: Axis.of_names("x", "abc"), "give a list"),
        (lambda: Axis.of_names("x", [1, 2]), "of_ints"),
        (lambda: Axis.of_names("x", ["a", "A"]), "one name"),
        (lambda: Axis.of_names("x", ["a-b", "a_b"]), "one name"),
        (lambda: Axis.of_names("x", ["a,b"]), "cannot spell"),
        (lambda: Axis.of_names("x", ["a"], default=["b"]), "not one of its values"),
        (lambda: Axis.of_names("x", ["a", "b"], cpp={"a": "A"}), "no spelling for 'b'"),
        (lambda: Axis.of_sizes("x", [0, 1]), "of_ints"),
        (lambda: Axis.of_ints("x", [1.5]), "not an integer"),
        (lambda: Axis.of_ints("x", [2**31]), "32 bits"),
        (lambda: Axis.of_tuples("x", [1, 2]), "tuples"),
        (lambda: Axis.of_bools("head-dim"), "identifier"),
        (lambda: Axis.of_bools("signed"), "keyword"),
        (lambda: family("f", Axis.of_bools("name")), "cannot be called 'name'"),
        (lambda: family("f", SPLIT, SPLIT), "two axes"),
        (lambda: family("f", SPLIT, unit_by=["splitt"]), "did you mean split"),
        (lambda: family("f", SPLIT, unsupported=NEVER), "must be a list"),
        (lambda: family("f", SPLIT, unsupported=[replace(NEVER, applies=lambda p: 0)]), "backend"),
        (lambda: family("f", SPLIT, folds=[RoundUp("r", "", "split")]), "cannot round"),
        (lambda: family("f", SPLIT, implementations=[CPU, CPU]), "two implementations"),
        (lambda: family("a b", SPLIT), "C\\+\\+ name"),
        (lambda: family("f", SPLIT, unsupported=[replace(NEVER, on=["gpu"])]), "'gpu'"),
        (lambda: family("f", SPLIT, implementations=[Implementation("h", "hip")]), "backend 'hip'"),
        (lambda: family("f", SPLIT, implementations=[Implementation("g", "cuda", "x")]), "'x'"),
        (lambda: Axis.of_names("x", ["false", "true"]), "use of_bools"),
        (lambda: family("f", SPLIT, unsuported=[NEVER]), "did you mean unsupported"),
        (lambda: family("f", SPLIT, unitby=["split"]), "did you mean unit_by"),
        (lambda: family("f", SPLIT, Folds=[]), "did you mean folds"),
        (lambda: family("f", SPLIT, rules=[NEVER]), "rule never is in rules"),
        (lambda: family("f", SPLIT, fold=[]), "fold is a method"),
        (lambda: family("f", SPLIT, preference=["gpu"]), "preference: unknown implementation"),
        (lambda: family("f", SPLIT, derived={"split": lambda p: 1}), "cannot be called 'split'"),
        (lambda: family("f", SPLIT, derived={"n": lambda: 1}), r"function of \(point\)"),
        (lambda: family("f", SPLIT, implementations=[CPU, GUEST]), "backend and flags of cpu"),
        (lambda: family("f", SPLIT, implementations=[GUEST]), "units_of: unknown"),
        (lambda: type(family("f", SPLIT)), "an instance"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(tmp_path, declare, message):
    with pytest.raises(UserError, match=message):
        library(tmp_path, declare())


def test_a_flag_is_tested_as_it_reads(tmp_path):
    unit = "{{ name }} {{ split }} {% if split %}yes{% else %}no{% endif %}"
    *units, _ = generate(library(tmp_path, family("f", SPLIT), unit=unit), tmp_path / "out")
    assert [u.path.read_text().split()[-2:] for u in units] == [["false", "no"], ["true", "yes"]]


@pytest.fixture
def pair(tmp_path):
    forward = family("fwd", Axis.of_names("op", ["fwd"]), Axis.of_names("t", ["a", "b"]), SPLIT)
    backward = family(
        "bwd", Axis.of_names("op", ["bwd"]), Axis.of_names("t", ["b", "C"]), Axis.of_ints("n", [0])
    )
    return library(tmp_path, forward, backward)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("", "a_nosplit a_split b_nosplit b_split b_0 C_0"),
        ("!t=b", "a_nosplit a_split C_0"),
        ("!split=on", "a_nosplit b_nosplit b_0 C_0"),
        ("t=b", "b_nosplit b_split b_0"),
        ("t=c", "C_0"),
        ("op=bwd t=b,c", "b_0 C_0"),
        ("op=* t=a,c split=True", "a_split C_0"),
        ("split=false", "a_nosplit b_nosplit"),
    ],
)
def test_a_selector_covers_every_family_that_has_its_values(pair, tmp_path, select, expected):
    names = kernels(generate(pair, tmp_path / "out", select=select))
    assert " ".join(name.partition("_cpu_")[2] for name in names) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "op=fwd t=c"}, "for fwd, unknown t 'c'"),
        ({"select": "t=d"}, "choose from a, b; .* choose from b, C"),
        ({"select": "n=0,7"}, "n is one of 0"),
        ({"select": "split=maybe"}, "choose from false, true"),
        ({"selct": "t=a"}, "did you mean select"),
    ],
)
def test_a_value_that_no_family_has_is_an_error(pair, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        generate(pair, tmp_path / "out", **options)


def test_a_family_that_a_term_leaves_empty_is_named(tmp_path, capsys):
    forward = family("fwd", Axis.of_names("op", ["fwd"]), Axis.of_tuples("hdim", [(128, 128)]))
    backward = family("bwd", Axis.of_names("op", ["bwd"]), Axis.of_ints("hdim", [128]))
    declared = library(tmp_path, forward, backward)
    assert kernels(generate(declared, tmp_path / "out", select="hdim=128")) == ["bwd_cpu_128"]
    assert "leaves family fwd with no kernel: unknown hdim '128'" in capsys.readouterr().err
    for select in ("op=bwd hdim=128", "hdim=128; hdim=128/128"):
        generate(declared, tmp_path / "out", select=select)
        assert capsys.readouterr().err == ""


def test_a_derived_value_reaches_rules_and_templates(tmp_path):
    declared = family(
        "f",
        WIDTH,
        derived={"bytes": lambda p: 4 * p.width, "tile": lambda p: (p.bytes // 64, 8)},
        unsupported=[Unsupported("fit", "too large", lambda p, _: p.bytes > 256)],
    )
    own = library(tmp_path, declared, unit="{{ name }}<{{ bytes }}, {{ tile }}>")
    unit, _ = generate(own, tmp_path / "out", select="width=*")
    assert unit.path.read_text().endswith("f_cpu_64<256, 4, 8>")


@pytest.mark.parametrize("name", ["demo", "second"])
def test_two_calls_share_a_folder(tmp_path, name):
    first, out = library(tmp_path, family("f", WIDTH, SPLIT, unit_by="split")), tmp_path / "out"
    sources = generate(first, out)
    kept = {source.path: source.path.read_text() for source in sources}
    others = generate(replace(first, name=name), out, select="width=128 split=true")
    assert {path: path.read_text() for path in kept} == kept
    assert all("f_cpu_128_split" in source.path.read_text() for source in others)
    assert generate(first, out) == sources and len(list(out.glob("*.cpp"))) == 5


def test_a_later_process_deletes_the_stale_sources_of_its_own_library(tmp_path, monkeypatch):
    first, out = library(tmp_path, family("f", WIDTH)), tmp_path / "out"
    generate(first, out, select="width=*")
    others = generate(replace(first, name="second"), out, select="width=32")
    monkeypatch.setattr(generation, "_IN_USE", defaultdict(set))
    left = {source.path for source in (*others, *generate(first, out))}
    assert set(out.glob("*.cpp")) == left


def test_a_kernel_keeps_the_point_that_the_folds_gave_it(tmp_path):
    double = Fold("double", "two halves", lambda p: replace(p, width=2 * p.width))
    declared = family("f", WIDTH, folds=[double])
    kernel = built(library(tmp_path, declared)).kernel(declared.make_point(width=64), "cpu")
    assert kernel.name == "f_cpu_128"


def test_rules_and_folds_hold_for_the_implementations_that_they_name(tmp_path):
    declared = family(
        "f",
        SPLIT,
        WIDTH,
        implementations=[CPU, Implementation("old", "cpu", flags=["-DOLD"])],
        unsupported=[Unsupported("narrow", "64 at most", lambda p, _: p.width > 64, on=["old"])],
        folds=[Fold("always", "it always splits", lambda p: replace(p, split=True), on="old")],
    )
    sources = generate(library(tmp_path, declared), tmp_path / "out", select="width=*")
    assert len(kernels(sources)) == 5
    assert [(s.kernels, s.flags) for s in sources if s.implementation == "old"] == [
        (("f_old_split_64",), ["-DOLD"])
    ]
    miss = built(library(tmp_path, declared)).miss
    assert "rule narrow" in str(miss([declared.make_point(width=128)], "old"))
    assert miss([declared.make_point(width=128)], "cpu").select == "split=false width=128"


def test_a_model_and_a_recording_select_kernels(tmp_path):
    norm = family("f", WIDTH)
    declared = library(tmp_path, norm, from_model=lambda config: f"width={config['hidden_size']}")
    (tmp_path / "config.json").write_text('{"hidden_size": 96}')
    assert kernels(generate(declared, tmp_path / "out", model=tmp_path)) == ["f_cpu_96"]
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UserError, match="its config has no 'hidden_size'"):
        generate(declared, tmp_path / "out", model=tmp_path)

    for width in (32, 48, 32):
        record(declared, tmp_path / "used.toml", [norm.make_point(width=width)], "cpu")
    used = generate(declared, tmp_path / "out", config=tmp_path / "used.toml")
    assert kernels(used) == ["f_cpu_32", "f_cpu_48"]


DECLARATION = """
from pathlib import Path
from kernelcut_codegen import Axis, Family, Implementation, Library
{imports}

class F(Family):
    name, signature, header, template = "f", "void()", "cstddef", "unit.j2"
    axes = [Axis.of_ints("n", sizes.SIZES)]
    implementations = [Implementation("cpu", "cpu")]
    folds = sizes.FOLDS

LIBRARY = Library("demo", [F()], Path(__file__).parent)
"""
SIBLING = "from kernelcut_codegen import RoundUp\nFOLDS = [RoundUp('up', 'up', 'n')]\nSIZES = "


@pytest.mark.parametrize(
    "imports", ["import sizes", "from . import sizes", "from pkg import sizes"]
)
def test_a_declaration_imports_its_siblings(tmp_path, capsys, imports):
    folder = tmp_path / "pkg"
    folder.mkdir()
    (folder / "__init__.py").write_text("from . import _C")
    (folder / "unit.j2").write_text("void {{ name }}() {}")
    (folder / "sizes.py").write_text(f"{SIBLING}[8, 32]")
    (folder / "kernels.py").write_text(DECLARATION.format(imports=imports))
    assert kernels(generate(folder / "kernels.py", tmp_path / "out")) == ["f_cpu_8", "f_cpu_32"]
    assert not {"pkg", "sizes", "pkg.sizes", "kernelcut_codegen"} & sys.modules.keys()

    explain = [f"--declaration={folder / 'kernels.py'}", "explain", "n=5", "--select=n=32"]
    assert main([*explain, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["points"][0]["kernels"] == ["f_cpu_32"]

    script = Path(codegen.__file__).with_name("__main__.py")
    command = [sys.executable, script, explain[0], "generate", f"--out={tmp_path / 'out'}"]
    subprocess.run(command, check=True)
    assert str(folder / "sizes.py") in (tmp_path / "out/sources.cmake").read_text()
