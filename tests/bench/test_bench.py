import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kernelcut
from kernelcut import _bench
from kernelcut._bench import suites, timing
from kernelcut._bench.report import Timing
from kernelcut._bench.workload import Contender
from kernelcut._ops.attention.workloads import accuracy, contenders, sweep
from kernelcut._ops.attention.workloads.problem import make_problem
from kernelcut._runtime import supports as _supports
from kernelcut.codegen import families
from kernelcut.codegen.families.attention import make_point

WORKLOADS = suites.workloads()
PLOT = Path(__file__).parents[2] / "benchmarks" / "plot.py"


def shrunk(workload):
    """The same kind of batch, small enough for a test on the CPU."""
    queries = tuple(min(count, 40) for count in workload.queries[:3])
    keys = tuple(min(count, 40) for count in workload.keys[:3])
    return replace(workload, queries=queries, keys=keys, device="cpu")


@pytest.fixture
def bench(monkeypatch, capsys):
    for name in ("U1", "U2"):
        monkeypatch.setitem(WORKLOADS, name, shrunk(WORKLOADS[name]))

    def run(*words):
        parser = argparse.ArgumentParser()
        _bench.add_arguments(parser)
        chosen = [] if "--sweep" in words else ["--workloads", "U"]
        status = _bench.run(parser.parse_args([*chosen, "--replays", "2", *words]))
        out = capsys.readouterr().out
        return status, json.loads(out) if "--json" in words else out

    return run


def test_work_is_counted_over_the_visible_keys():
    assert WORKLOADS["P1"].flops == 4 * 32 * 4 * 128 * (4096 * 4097 // 2)
    assert WORKLOADS["P6"].flops == WORKLOADS["P1"].flops * (192 + 128) // 256
    assert WORKLOADS["P8"].flops == 8 * 32 * 4 * 128 * sum(range(8192 - 511, 8193))
    assert WORKLOADS["D1"].kv_bytes == 1 << 30
    assert WORKLOADS["F1"].kv_bytes == 1 << 29
    assert WORKLOADS["F4"].keys == WORKLOADS["D4"].keys
    assert [point.op for point in WORKLOADS["X1"].points] == ["prefill", "decode"]


def test_pages_are_shuffled_and_not_shared():
    problem = make_problem(replace(shrunk(WORKLOADS["D4"]), keys=(100, 16, 333)))
    pages = torch.cat(problem.pages).tolist()
    assert pages != sorted(pages) == list(range(7 + 1 + 21))


@pytest.mark.skipif(
    os.environ.get("KERNELCUT_TEST_STRICT") != "1"
    and not kernelcut.supports(q="bf16", head_dim=128, device="cpu"),
    reason="not built: q=bf16 head_dim=128",
)
class TestOnTheCpu:
    def test_reports_ratios_to_the_peers(self, bench):
        status, report = bench("--json")
        assert status == 0
        assert report["machine"]["torch"] == torch.__version__
        prefill, decode = report["results"]
        for result in prefill, decode:
            (peer,) = result["peers"]
            assert (result["status"], peer["name"], result["peer_errors"]) == ("ok", "sdpa", {})
            assert peer["ratio"] == peer["us"] / result["us"]
        assert prefill["read"] is None
        assert decode["read"]["us"] > 0
        assert decode["rate"] == pytest.approx(3 * 40 * 8 * 256 * 2 / decode["us"] / 1e3)

    def test_peers_can_be_left_out(self, bench):
        assert "sdpa" in bench()[1]
        assert "sdpa" not in bench("--peers", "read,fa3")[1]

    def test_a_wrong_output_fails_the_command(self, bench, monkeypatch):
        right = kernelcut.flash_attn_varlen_func
        monkeypatch.setattr(
            kernelcut, "flash_attn_varlen_func", lambda *qkv, **rest: right(*qkv, **rest) * 1.1
        )
        status, text = bench()
        assert status == 1
        assert text.count("FAILED: out[sequence") == 2

    def test_a_nan_in_any_row_is_found(self):
        problem = make_problem(shrunk(WORKLOADS["U1"]))
        expected, out = accuracy.expected_sample(problem), contenders.ours(problem).call()
        assert accuracy.our_fault(expected, out) is None
        out[min(set(range(40)) - set(expected.rows.tolist()))] = torch.nan
        assert "NaN" in accuracy.our_fault(expected, out)

    def test_failing_and_wrong_peers_are_reported_and_do_not_count(self, bench, monkeypatch):
        def peer(problem):
            yield Contender("raises", lambda: 1 / 0)
            yield Contender("zeros", lambda: torch.zeros_like(problem.q))
            raise ModuleNotFoundError("no module")

        monkeypatch.setitem(contenders.PEERS, "fa3", peer)
        status, report = bench("--json")
        result = report["results"][0]
        assert status == 0
        assert [peer["name"] for peer in result["peers"]] == ["sdpa"]
        assert result["peer_errors"] == {
            "raises": "ZeroDivisionError: division by zero",
            "fa3": "not installed (no module)",
            "zeros": "wrong output, with relative error 1",
        }

    def test_a_sweep_is_summed_up_and_plotted(self, bench, monkeypatch, tmp_path):
        monkeypatch.setattr(sweep, "draw", lambda seed, count: [WORKLOADS["U1"], WORKLOADS["U2"]])
        report = bench("--sweep", "--seed", "4", "--json")[1]
        low, high = sorted(result["peers"][0]["ratio"] for result in report["results"])
        mean = pytest.approx((low * high) ** 0.5)
        assert report["sweep"] == {
            "seed": 4,
            "batches": 2,
            "geometric_mean": mean,
            "lowest": low,
            "highest": high,
        }
        results, svg = tmp_path / "results.json", tmp_path / "plot.svg"
        results.write_text(json.dumps(report))
        table = subprocess.check_output([sys.executable, PLOT, results, svg], text=True)
        assert f"| All | 2 | {(low * high) ** 0.5:.2f} | {low:.2f} | {high:.2f} |" in table
        assert "Seed 4" in svg.read_text()

    def test_plot_gives_a_table_and_an_svg(self, bench, tmp_path):
        report = bench("--json")[1]
        results, svg = tmp_path / "results.json", tmp_path / "plot.svg"
        results.write_text(json.dumps(report))
        table = subprocess.check_output([sys.executable, PLOT, results, svg], text=True)
        ratio = f"{report['results'][1]['peers'][0]['ratio']:.2f}"
        assert table.splitlines()[3].startswith("| U2 |")
        assert f"**{ratio}**" in table.splitlines()[3]
        assert ratio in svg.read_text()


def test_plot_joins_the_engines_of_several_runs(tmp_path):
    for cache, ratios in {"bf16": {"chat": 1.05, "document": 3.0}, "fp8": {"chat": 0.9}}.items():
        rows = [{"load": load, "ratio": ratio} for load, ratio in ratios.items()]
        report = {"machine": {}, "engines": [{"model": "M", "cache": cache, "rows": rows}]}
        (tmp_path / cache).write_text(json.dumps(report))
    table = subprocess.check_output(
        [sys.executable, PLOT, "bf16", "fp8", "svg"], cwd=tmp_path, text=True
    )
    assert table.splitlines()[2:4] == ["| document | 3.00 |  |", "| chat | 1.05 | 0.90 |"]
    assert "0.90" in (tmp_path / "svg").read_text()


@pytest.mark.parametrize("name", ["G1", "G2", "W1", "W2"])
def test_merges_and_cache_writes_are_set_against_a_copy(bench, monkeypatch, name):
    monkeypatch.setitem(WORKLOADS, name, replace(WORKLOADS[name], tokens=32, device="cpu"))
    status, report = bench("--json", "--workloads", name)
    (result,) = report["results"]
    assert (status, result["peer_errors"]) == (0, {})
    assert [peer["name"] for peer in result["peers"]] == ["torch"]
    assert result["copy"]["ratio"] == result["copy"]["us"] / result["us"]


def test_a_ceiling_of_a_fixed_size_is_scaled_to_the_workload(monkeypatch):
    monkeypatch.setattr(timing.Timer, "sample", lambda self, count: [8.0] * count)
    timer = timing.Timer(Contender("gemm", None, time_scale=0.25), None)
    assert timing.median_times([timer], 3) == [2]


def test_a_missing_kernel_is_listed_with_its_selector(bench, monkeypatch):
    missing = _supports.Support(False, "no kernel", "some selector")
    monkeypatch.setattr(kernelcut, "supports", lambda **point: missing)
    status, text = bench()
    assert status == 0
    assert 'add the selector "op=decode q=bf16 kv=bf16 o=bf16 head_dim=128 page=16"' in text


def test_contenders_take_turns_in_a_rotating_order():
    order = []
    timers = [timing.Timer(Contender(n, lambda n=n: order.append(n)), None) for n in "ab"]
    timing.median_times(timers, 7)
    assert "".join(order) == "ab" + "aaabbb" + "bbbaaa" + "ab"


@pytest.mark.parametrize("words", [("--workloads", "P9"), ("--peers", "fa5"), ("--replays", "0")])
def test_a_bad_option_is_named(bench, words):
    with pytest.raises(ValueError, match=f"{words[0]} .*{words[1]}"):
        bench(*words)


def test_the_workloads_are_listed_without_being_run(bench):
    status, text = bench("--list", "--workloads", "P1", "u")
    assert status == 0
    assert [line.split()[0] for line in text.splitlines()] == ["P1", "U1", "U2"]
    assert [row["device"] for row in bench("--list", "--json")[1]] == ["cpu", "cpu"]


def test_the_options_need_no_torch():
    code = "import sys, kernelcut._bench; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_append_workload_checks_its_output(bench, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "E7", replace(WORKLOADS["E7"], keys=20, device="cpu", peers=()))
    status, report = bench("--json", "--workloads", "E7")
    assert (status, report["results"][0]["status"]) == (0, "ok")
    trial = WORKLOADS["E7"].prepare()
    assert trial.our_fault(trial.ours.call().roll(1, 0))


def test_a_window_limits_the_work():
    narrow = replace(WORKLOADS["P1"], queries=(50, 3), keys=(50, 900), window=16)
    pairs = sum(min(key + 1, 16) for key in range(50)) + 3 * 16
    assert narrow.flops == 32 * 4 * 128 * pairs
    assert narrow.kv_bytes == (50 + 18) * 8 * 256 * 2


def test_a_peer_is_ranked_by_its_worse_flush():
    assert Timing("peer", 12.0, 1.2).worse_ratio == 1.2
    assert Timing("peer", 12.0, 1.2, us_after_write=9.0, ratio_after_write=0.9).worse_ratio == 0.9


def test_a_seed_fixes_a_sweep_that_spans_serving_traffic():
    batches = list(sweep.draw(5, 200))
    assert batches[:7] == list(sweep.draw(5, 7)) != list(sweep.draw(6, 7))
    assert {batch.page for batch in batches} == {None, 1, 16, 64}
    assert {batch.kv for batch in batches} == {"bf16", "e4m3"}
    for feature in ("window", "softcap", "sinks"):
        assert {bool(getattr(batch, feature)) for batch in batches} == {True, False}
    assert 256 < max(len(batch.keys) for batch in batches) <= 512
    assert 4096 < max(max(batch.queries) for batch in batches) <= 8192
    assert 65536 < max(max(batch.keys) for batch in batches) <= 131072
    for batch in batches:
        assert batch.heads % batch.kv_heads == 0
        assert all(1 <= q <= k for q, k in zip(batch.queries, batch.keys, strict=True))


def test_a_sweep_draws_every_head_dim_that_the_serving_preset_builds():
    preset = Path(families.__file__).with_name("_sources") / "presets" / "serving.toml"
    listed = ",".join(re.findall(r"head_dim=([\d,/]+)", preset.read_text()))
    built = {make_point(op="decode", q="bf16", head_dim=dim).head_dim for dim in listed.split(",")}
    assert len(built) > 5
    assert {batch.head_dim for batch in sweep.draw(7, 200)} == built


@pytest.mark.parametrize("words", [("--seed", "3"), ("--batches", "9")])
def test_the_options_of_a_sweep_need_one(bench, words):
    with pytest.raises(ValueError, match="need --sweep"):
        bench(*words)
