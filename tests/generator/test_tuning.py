"""What `tune` keeps, what a build makes of its winners, and which of them C++ picks."""

import itertools
import json
import random
from dataclasses import replace

import pytest
from libraries import CPU, built, family, kernels, library, run_program

from kernelcut.codegen import (
    Axis,
    Implementation,
    RoundUp,
    Tuning,
    Unsupported,
    UserError,
    generate,
)
from kernelcut.codegen.cli import main
from kernelcut.codegen.tune.choice import choose, is_within

TUNING = Tuning("tile", {"m": [1, 100], "n": [8]}, "benchmark.h")
AXES = (Axis.of_sizes("width", [64, 128]), Axis.of_ints("tile", [1, 2, 4, 8], default=[2]))


def tuned_library(folder, **attributes):
    usual = {"tuning": TUNING, "folds": [RoundUp("next", "the next built one serves", "width")]}
    return library(folder, family("f", *AXES, **{**usual, **attributes}))


def entry(*tiles, width=64, implementation="cpu", arch=""):
    """The first tile serves an m of up to 10, and the last any other."""
    picks = [{"up_to": {"m": 10}, "use": {"tile": str(tiles[0])}}]
    picks.append({"up_to": {}, "use": {"tile": str(tiles[-1])}})
    place = {"family": "f", "implementation": implementation, "arch": arch}
    return {**place, "point": {"width": str(width)}, "picks": picks}


def write_winners(folder, *entries, **fields):
    data = {"schema": 1, "library": "demo", "winners": entries, **fields}
    (folder / "demo_winners.json").write_text(json.dumps(data))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "64_1 64_8 128_2"),
        ({"winners": "none"}, "64_2 128_2"),
        ({"select": "width=64 tile=4"}, "64_1 64_4 64_8"),
        ({"select": "width=64; !tile=8"}, "64_1"),
    ],
)
def test_winners_take_the_place_of_the_default(tmp_path, options, expected):
    write_winners(tmp_path, entry(1, 8))
    names = kernels(generate(tuned_library(tmp_path), tmp_path / "out", **options))
    assert " ".join(name.removeprefix("f_cpu_") for name in names) == expected


def test_each_implementation_and_arch_has_its_own_winners(tmp_path):
    write_winners(tmp_path, entry(1), entry(8, implementation="gpu", arch="8.0"))
    declared = tuned_library(tmp_path, implementations=[CPU, Implementation("gpu", "cuda")])

    def names(archs):
        options = {"select": "width=64", "backends": "cpu,cuda", "archs": archs}
        return list(built(declared, **options).kernels)

    assert names("8.0") == ["f_cpu_64_1", "f_gpu_64_8"]
    assert names("9.0") == ["f_cpu_64_1", "f_gpu_64_2"]
    assert names("8.0;9.0") == ["f_cpu_64_1", "f_gpu_64_2", "f_gpu_64_8"]


def test_the_command_of_a_miss_keeps_the_winners(tmp_path):
    write_winners(tmp_path, entry(1, 8))
    other = (tmp_path / "demo_winners.json").rename(tmp_path / "other.json")
    declared = replace(tuned_library(tmp_path), rebuild=json.dumps)
    before = built(declared, select="width=64", winners=other)
    miss = before.miss([declared.families[0].make_point(width=128)], "cpu")
    after = built(declared, **json.loads(str(miss).splitlines()[-1]))
    assert list(after.kernels) == [*before.kernels, "f_cpu_128_2"]
    assert after.manifest["options"]["winners"] == str(other)


def test_the_table_knows_the_winners_of_a_point_that_is_added_later(tmp_path):
    write_winners(tmp_path, entry(1, 8), entry(4, 8, width=128))
    sources = generate(tuned_library(tmp_path, folds=[]), tmp_path / "out", select="width=64")
    assert kernels(sources) == ["f_cpu_64_1", "f_cpu_64_8"]
    assert '{Implementation::kCpu, {128, 4}, "", {10, ' in sources[-1].path.read_text()


def test_the_table_picks_by_shape_and_arch(tmp_path):
    gpus = (entry(tile, implementation="gpu", arch=arch) for tile, arch in [(1, "8.0"), (4, "8.9")])
    write_winners(tmp_path, entry(1, 8), entry(4, width=256), *gpus)
    odd = Unsupported("odd", "8 takes even widths", lambda p, _: p.tile == 8 and p.width % 2)
    wide = Unsupported("wide", "too wide", lambda p, _: p.width > 1000)
    own = [CPU, Implementation("gpu", "cuda")]
    declared = tuned_library(tmp_path, implementations=own, unsupported=[odd, wide])
    options = {"select": "width=64,128,256", "backends": "cpu,cuda", "archs": "8.0;8.9;9.0"}
    body = """
    for (int width : {64, 50, 51, 100, 200, 300, 2000}) for (int m : {10, 11}) try {
      std::printf("%s ", FTable::pick(Implementation::kCpu, {width, 0}, {m, 8})() + 6);
    } catch (const KernelNotBuiltError& miss) {
      std::printf("(%s) ", miss.select.c_str());
    } catch (const std::invalid_argument&) {
      std::printf("no ");
    }
    for (const char* arch : {"8.0", "8.9", "9.0"}) {
      std::printf("%s ", FTable::pick(Implementation::kGpu, {64, 0}, {1, 8}, arch)() + 6);
    }"""
    assert run_program(generate(declared, tmp_path / "out", **options), body) == (
        "64_1 64_8 64_1 64_8 64_1 64_1 128_2 128_2 256_4 256_4 "
        "(width=300 tile=2) (width=300 tile=2) no no 64_1 64_4 64_2 "
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"schema": 2}, "reads winners of schema 1, got 2"),
        ({"library": "other"}, "does not hold the winners of demo"),
        ({"winners": [{"family": "f"}]}, "entry 1 is not as tune writes it"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, fields, message):
    write_winners(tmp_path, **fields)
    with pytest.raises(UserError, match=message):
        generate(tuned_library(tmp_path), tmp_path / "out")


def test_winners_that_are_no_longer_candidates_leave_the_default(tmp_path, capsys):
    write_winners(tmp_path, entry(16), entry(4, width=128))
    assert list(built(tuned_library(tmp_path)).kernels) == ["f_cpu_64_2", "f_cpu_128_4"]
    assert "out of date, so tune again" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"cannot read .*absent\.json"):
        built(tuned_library(tmp_path), winners=tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Tuning("tile", [{"m": 1}, {"n": 1}], "b.h"), "names the same sizes"),
        (lambda: Tuning("tile", {"m": [1.5]}, "b.h"), "integers from 0 up"),
        (lambda: Tuning("tile", [], "b.h"), "needs an axis and a shape"),
        (lambda: family("f", AXES[0], tuning=TUNING), "unknown axis 'tile'"),
        (lambda: family("f", *AXES, tuned=TUNING), "did you mean tuning"),
    ],
)
def test_a_tuning_that_cannot_work_is_refused(declare, message):
    with pytest.raises(UserError, match=message):
        declare()


def winner(picks, shape):
    return next(name for limits, name in picks if is_within(shape, limits))


@pytest.mark.parametrize("seed", range(5))
def test_the_picks_give_each_shape_a_candidate_close_to_its_best(seed):
    rng = random.Random(seed)
    shapes = [{"m": m, "n": n} for m, n in itertools.product([0, 1, 4, 16, 64], [8, 9, 500])]
    times = {name: [rng.uniform(1, 2) for _ in shapes] for name in "abcdefgh"}
    picks = choose(shapes, times, most=8)
    for at, shape in enumerate(shapes):
        assert times[winner(picks, shape)][at] <= 1.02**2 * min(own[at] for own in times.values())
    assert len({name for _, name in choose(shapes, times, most=3)}) == 3


def test_a_candidate_that_gains_little_is_not_kept():
    shapes = [{"m": m} for m in (1, 4, 16, 64)]
    times = {"fair": [2, 2, 2, 2], "small": [1, 1, 9, 9], "large": [9, 9, 1, 1.01]}
    picks = choose(shapes, times | {"twin": [9, 9, 1.015, 1]}, most=4)
    assert picks == [({"m": 4}, "small"), ({}, "large")]


DECLARATION = """
from pathlib import Path
from kernelcut_codegen import Axis, Family, Implementation, Library, Tuning

KINDS = ["short", "long", "wrong", "idle", "crashes", "hangs", "throws", "broken"]

class F(Family):
    name, signature, header, template = "f", "void(long, long*)", "cstddef", "unit.j2"
    axes = [Axis.of_ints("n", [1, 2]), Axis.of_names("kind", KINDS)]
    implementations = [Implementation("cpu", "cpu")]
    tuning = Tuning("kind", {"m": [1, 10000]}, "benchmark.h")

LIBRARY = Library("demo", [F()], Path(__file__).parent)
"""
UNIT = """
#include <unistd.h>
namespace demo {
void {{ name }}(long m, long* out) {
  {{ {
    "short": "if (m > 1) usleep(20000); *out = m;",
    "long": "if (m == 1) usleep(20000); *out = m;",
    "wrong": "*out = 1;",
    "idle": "",
    "crashes": "__builtin_trap();",
    "hangs": "pause();",
    "throws": "throw m;",
    "broken": "static_assert(false);",
  }[kind] }}
}
}
"""
BENCHMARK = """
namespace demo {
struct FBenchmark {
  FBenchmark(const FTable::Point&, const FTable::Shape& shape) : m(shape.m) {}
  void run(const FTable::Kernel& kernel) { kernel(m, &queued); }
  void wait() { out = queued; }
  bool is_right() const { return out == m; }
  long m, queued = 0, out = 0;
};
}
"""


def test_tune_drops_each_kind_of_bad_candidate_and_keeps_earlier_winners(tmp_path, capsys):
    for name, text in {"f.py": DECLARATION, "unit.j2": UNIT, "benchmark.h": BENCHMARK}.items():
        (tmp_path / name).write_text(text)
    tune = [f"--declaration={tmp_path / 'f.py'}", "tune", f"--build-dir={tmp_path / 'build'}"]
    assert main([*tune, "--select=n=1", "--timeout=1", "--turns=5"]) == 0
    written = (tmp_path / "demo_winners.json").read_text()
    (won,) = json.loads(written)["winners"]
    assert won["picks"] == [
        {"up_to": {"m": 1}, "use": {"kind": "short"}},
        {"up_to": {}, "use": {"kind": "long"}},
    ]
    assert {name.removeprefix("f_cpu_1_"): why for name, why in won["dropped"].items()} == {
        "wrong": "its result is wrong, at m=10000",
        "idle": "its result is wrong, at m=1",
        "crashes": "it crashed: Illegal instruction, at m=1",
        "hangs": "it ran for over 1 s, at m=1",
        "throws": "it crashed: Aborted, at m=1",
        "broken": "it did not compile, at m=1",
    }

    assert main([*tune, "--select=n=2 kind=idle"]) == 2
    assert "some point has no right candidate" in capsys.readouterr().err
    assert (tmp_path / "demo_winners.json").read_text() == written
    sources = generate(tmp_path / "f.py", tmp_path / "out", select="n=1")
    assert kernels(sources) == ["f_cpu_1_short", "f_cpu_1_long"]
