"""Prints the output of `kernelcut bench --json` as a Markdown table, and plots its ratios.

kernelcut bench --json > results.json
python benchmarks/plot.py results.json docs/performance.svg

The results of `kernelcut bench --sweep` are summed up by kind of batch, and drawn as points.
"""

import argparse
import json
import statistics
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

Json = dict[str, Any]

CEILINGS = ("read", "copy", "gemm")


def _ratios(timing: Json) -> list[float]:
    """After a flush by a read, and by a write if there was one."""
    return [ratio for ratio in (timing["ratio"], timing.get("ratio_after_write")) if ratio]


def _cells(result: Json) -> list[str]:
    if result["status"] != "ok":
        return [result["workload"], result["title"], result["status"], *[""] * 5]
    best = next(iter(result["peers"]), None)
    times = [us for us in (result["us"], result.get("us_after_write")) if us]
    ceilings = [
        f"{min(_ratios(result[name])):.0%} of a {name}" for name in CEILINGS if result.get(name)
    ]
    return [
        result["workload"],
        result["title"],
        " / ".join(f"{us:,.1f}" for us in times),
        f"{result['rate']:.4g} {result['rate_unit']}" if result["rate"] else "",
        best["name"] if best else "",
        " / ".join(f"{ratio:.2f}" for ratio in _ratios(best)) if best else "",
        f"**{min(_ratios(best)):.2f}**" if best else "",
        ", ".join(ceilings),
    ]


def _markdown(rows: list[list[str]], report: Json) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", f"{caption(report)}. Medians of {report['replays']}."])


def _raced(report: Json) -> list[Json]:
    return [each for each in report["results"] if each["status"] == "ok" and each["peers"]]


def _by_kind(report: Json) -> dict[str, list[Json]]:
    kinds: dict[str, list[Json]] = {}
    for result in _raced(report):
        kinds.setdefault(result["title"].partition(":")[0], []).append(result)
    return kinds


def caption(report: Json) -> str:
    return "; ".join(f"{name} {value}" for name, value in report["machine"].items())


def table(report: Json) -> str:
    rows = [
        ["Id", "Workload", "us", "Rate", "Best peer", "Ratios", "Worse", "Ceiling"],
        ["---", "---", "--:", "--:", "---", "--:", "--:", "--:"],
        *map(_cells, report["results"]),
    ]
    return _markdown(rows, report)


def sweep_table(report: Json) -> str:
    rows = [["Kind", "Batches", "Geometric mean", "Lowest", "Highest", "Under 0.9"]]
    rows.append(["---", *["--:"] * 5])
    for kind, results in {**_by_kind(report), "All": _raced(report)}.items():
        ratios = [result["ratio"] for result in results]
        figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        slow = sum(ratio < 0.9 for ratio in ratios)
        rows.append([kind, str(len(ratios)), *(f"{x:.2f}" for x in figures), str(slow)])
    return _markdown(rows, report)


def points(report: Json) -> Figure:
    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.subplots()
    for (kind, results), marker in zip(_by_kind(report).items(), cycle("os^Dv"), strict=False):
        times, ratios = ([result[key] for result in results] for key in ("us", "ratio"))
        axes.scatter(times, ratios, s=18, marker=marker, label=kind)
    axes.axhline(1, color="gray", linewidth=1, zorder=0)
    axes.set(xscale="log", xlabel="kernelcut's time, us")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_locator(LogLocator(base=2, subs=(1, 1.25, 1.5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylabel("The best peer's time over kernelcut's")
    axes.set_title(
        "Seed {seed}: a geometric mean of {geometric_mean:.2f}".format(**report["sweep"])
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    return figure


def bars(report: Json) -> Figure:
    results = _raced(report)
    best = [(min(_ratios(each["peers"][0])), each["peers"][0]["name"]) for each in results]
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        [f"{result['workload']}  {result['title']}" for result in results],
        [ratio for ratio, _ in best],
        color=["#2a7f62" if ratio >= 1 else "#c8792b" for ratio, _ in best],
    )
    axes.bar_label(drawn, [f"{ratio:.2f}  {name}" for ratio, name in best], padding=4)
    axes.axvline(1, color="gray", linewidth=1, zorder=0)
    axes.margins(x=0.6, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("The best peer's time over kernelcut's (above 1, kernelcut is faster)")
    return figure


def plot(report: Json, path: Path) -> None:
    figure = points(report) if report.get("sweep") else bars(report)
    figure.suptitle(caption(report), fontsize="small")
    # Text stays text, and the same results give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernelcut"}):
        figure.savefig(path, format="svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="what `kernelcut bench --json` printed")
    parser.add_argument("svg", type=Path, help="where to write the plot")
    args = parser.parse_args()
    try:
        report = json.loads(args.results.read_bytes())
        markdown = sweep_table(report) if report.get("sweep") else table(report)
        plot(report, args.svg)
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.results} is not the output of `kernelcut bench --json`: {error}")
    print(markdown)


if __name__ == "__main__":
    main()
