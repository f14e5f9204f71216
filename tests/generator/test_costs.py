"""What a build measures, and what comes of a record: estimates, order, job counts and progress."""

import json
import shutil
from dataclasses import replace
from itertools import accumulate

import pytest
from installs import needs
from libraries import family, library

from kernelcut.codegen import Axis, Backend, Cost, Implementation, UserError, generate
from kernelcut.codegen.compile.launcher import gate, machine, progress
from kernelcut.codegen.compile.objects import compile_objects
from kernelcut.codegen.compile.refresh import refresh_record
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.plan.cost_record import CostRecord

AXES = (Axis.of_names("dtype", ["half", "byte"]), Axis.of_ints("n", [1, 2, 3]))
# Stands in for a compiler. It logs each compile, and its units take time to overlap.
COMPILER = """#!/bin/sh
for word; do [ "$last" = -c ] && name=${word##*/}; last=$word; done
echo "start $name" >> "${0%/*}/log"; sleep 0.2; : > "$last"; echo "end $name" >> "${0%/*}/log"
"""


@pytest.fixture(autouse=True)
def own_job_count(monkeypatch):
    for name in ("MAX_JOBS", "CXX", "CCACHE_DISABLE"):
        monkeypatch.delenv(name, raising=False)


def entry(name, seconds, memory=100):
    figures = {"cpu_seconds": seconds, "peak_memory_mb": memory, "binary_mb": 0.1}
    return {**figures, "backend": "cpu", "implementation": "cpu", "archs": 1, "kernels": [name]}


def recorded(folder, *entries, **attributes):
    units = {each["kernels"][0]: each for each in entries}
    (folder / "costs.json").write_text(json.dumps({"schema": 1, "sources": {}, "units": units}))
    return library(folder, family("f", *AXES, **attributes), costs=folder / "costs.json")


def estimates(declared, **options):
    *sources, _ = generate(declared, declared.templates / "out", **options)
    return {each.path.stem: each.plan.estimate_of(each.unit) for each in sources}


def compile_all(declared, select):
    sources = generate(declared, declared.templates / "out", select=select)[:-1]
    compile_objects(sources, lambda _: [], declared.templates / "objects")


def test_a_build_measures_its_units_and_a_record_gathers_builds(tmp_path):
    declared = recorded(tmp_path, entry("f_cpu_byte_3", 50))
    compile_all(declared, "dtype=half n=1,2")
    assert refresh_record(declared, tmp_path, declared.costs).measured == 2
    found = estimates(declared)
    assert found["f_cpu_byte_3"].cost.cpu_seconds == 50
    assert 0 < found["f_cpu_half_1"].cost.cpu_seconds < 5
    assert 5 < found["f_cpu_half_1"].cost.peak_memory_mb < 200


@needs(shutil.which("ccache"), "ccache")
def test_a_hit_in_the_compiler_cache_is_no_measurement(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "ccache g++")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    declared = recorded(tmp_path)
    compile_all(declared, "dtype=half n=1")
    assert refresh_record(declared, tmp_path, declared.costs).measured == 1
    for folder in ("out", "objects"):
        shutil.rmtree(tmp_path / folder)
    compile_all(declared, "dtype=half n=1")
    with pytest.raises(UserError, match="measured nothing"):
        refresh_record(declared, tmp_path, declared.costs)


def test_a_unit_that_the_record_lacks_is_estimated_from_those_most_like_it(tmp_path):
    known = [entry("f_cpu_half_1", 10), entry("f_cpu_half_2", 12, 900), entry("f_cpu_byte_1", 40)]
    found = estimates(recorded(tmp_path, *known))
    assert found["f_cpu_half_3"].cost == Cost(11, 900, 0.1)
    assert found["f_cpu_byte_3"].cost.cpu_seconds == pytest.approx(40)
    (shared,) = estimates(recorded(tmp_path, *known, unit_by="dtype"), select="dtype=byte").values()
    assert 100 < shared.cost.cpu_seconds < 120
    assert not estimates(recorded(tmp_path))["f_cpu_half_1"].is_known


@pytest.mark.parametrize(
    "text", ["<<<<<<< HEAD", "", "[]", '{"schema": 2}', '{"schema": 1, "units": {"a": {}}}']
)
def test_a_damaged_record_is_named(tmp_path, text):
    (tmp_path / "costs.json").write_text(text)
    with pytest.raises(UserError, match=r"costs\.json is no record of costs"):
        CostRecord.load(tmp_path / "costs.json")


def test_kernelcut_has_a_record():
    assert {unit.backend for unit in CostRecord.load(LIBRARY.costs).units.values()} >= {"cuda"}


def events(folder, declared, compiler=COMPILER):
    (folder / "compiler").write_text(compiler)
    (folder / "compiler").chmod(0o755)
    toy = Backend("toy", ".toy", program=str(folder / "compiler"))
    compile_all(replace(declared, extra_backends=[toy]), "")
    return [line.split() for line in (folder / "log").read_text().splitlines()]


def most_at_once(log):
    return max(accumulate(1 if event == "start" else -1 for event, _ in log))


def toy_library(folder, costs):
    def cost(_, kernel):
        return costs(kernel.point)

    own = family("f", *AXES, implementations=[Implementation("toy", "toy")], cost=cost)
    return library(folder, own, extra_backends=[Backend("toy", ".toy")])


def test_the_longest_units_start_first(tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    log = events(tmp_path, toy_library(tmp_path, lambda point: Cost([5, 9, 1][point.n - 1], 9, 0)))
    assert "".join(name[-5] for event, name in log if event == "start") == "221133"


@pytest.mark.skipif(machine.core_count() < 2, reason="needs two cores")
def test_a_large_unit_runs_alone_and_small_ones_together(tmp_path):
    huge = machine.free_memory_mb() * 2

    def costs(point):
        return Cost(point.n, huge if point.n == 3 else 9, 0)

    log = events(tmp_path, toy_library(tmp_path, costs))
    for at in (at for at, (event, name) in enumerate(log) if event == "start" and "_3." in name):
        assert log[at + 1] == ["end", log[at][1]]
    assert most_at_once(log) > 1


@pytest.mark.skipif(machine.core_count() < 2, reason="needs two cores")
def test_a_compiler_that_is_killed_beside_others_runs_again_alone(tmp_path):
    once = '[ $name = f_toy_half_3.toy ] && mkdir "${0%/*}/killed" && sleep 1 && kill -9 $$\n'
    compiler = COMPILER.replace('echo "start', once + 'echo "start')
    log = events(tmp_path, toy_library(tmp_path, lambda point: Cost(point.n, 9, 0)), compiler)
    at = log.index(["start", "f_toy_half_3.toy"])
    assert (tmp_path / "killed").exists() and len(log) == 2 * 6
    assert at % 2 == 0 and log[at + 1] == ["end", "f_toy_half_3.toy"]


def test_a_build_with_no_record_learns_before_it_runs_many():
    def at_once(*peaks, known=None):
        done = [{"kind": "f", "expected_mb": known, "cost": {"peak_memory_mb": p}} for p in peaks]
        done.append({"kind": "g", "expected_mb": None, "cost": {"peak_memory_mb": 10}})
        return int(16_000 // gate.memory_to_reserve({"kind": "f", "memory_mb": known}, done))

    assert at_once() == at_once(4700) == at_once(200, 200, 4700) == 2
    assert 2 < at_once(200) < at_once(*[200] * 4) < at_once(*[200] * 20) == at_once(known=200)
    assert at_once(4700, known=200) == 2  # a record that has gone stale


def test_a_long_build_tells_the_time_left_at_this_machines_pace():
    sources = {f"unit{n}": {"seconds": 10, "due": n < 12} for n in range(20)}
    schedule = {"library": "demo", "time": 0, "sources": sources}

    def line(each_takes):
        done = [{"name": f"unit{n}", "start": 0, "end": each_takes} for n in range(2)]
        return progress.progress(schedule, done, [gate.Running(0, each_takes)], each_takes)

    assert line(60) == "demo: 2 of 12 units compiled, about 5 min left\n"
    assert line(1) == ""
