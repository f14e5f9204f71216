"""Prints the output of `kernelcut bench --json` as a Markdown table, and plots its ratios.

kernelcut bench --json > results.json
python benchmarks/plot.py results.json docs/performance.svg

The results of `kernelcut bench --sweep` are summed up by kind of batch, and drawn as points.
Those of `benchmarks/serving.py --json` get a column for each model. Several files are joined.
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


def _markdown(rows: list[list[str]], note: str) -> str:
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", f"{note}."])


def _method(report: Json) -> str:
    return f"{caption(report)}. Medians of {report['replays']}"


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
    return _markdown(rows, _method(report))


def sweep_table(report: Json) -> str:
    rows = [["Kind", "Batches", "Geometric mean", "Lowest", "Highest", "Under 0.9"]]
    rows.append(["---", *["--:"] * 5])
    for kind, results in {**_by_kind(report), "All": _raced(report)}.items():
        ratios = [result["ratio"] for result in results]
        figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        slow = sum(ratio < 0.9 for ratio in ratios)
        rows.append([kind, str(len(ratios)), *(f"{x:.2f}" for x in figures), str(slow)])
    return _markdown(rows, _method(report))


def _engine_ratios(report: Json) -> dict[str, dict[str, float]]:
    """By model and cache, and then by load."""
    return {
        f"{each['model']}, {each['cache']}": {row["load"]: row["ratio"] for row in each["rows"]}
        for each in report["engines"]
    }


def _loads(engines: dict[str, dict[str, float]]) -> list[str]:
    """The first model's best comes first."""
    first = next(iter(engines.values()))
    loads = dict.fromkeys(load for ratios in engines.values() for load in ratios)
    return sorted(loads, key=lambda load: -first.get(load, 0))


def engine_table(report: Json) -> str:
    engines = _engine_ratios(report)
    rows = [["Load", *engines], ["---", *["--:"] * len(engines)]]
    for load in _loads(engines):
        rows.append([load, *(f"{by[load]:.2f}" if load in by else "" for by in engines.values())])
    return _markdown(rows, caption(report))


def engine_bars(report: Json) -> Figure:
    engines = _engine_ratios(report)
    loads, width = _loads(engines), 0.85 / len(engines)
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes = figure.subplots()
    for index, (name, ratios) in enumerate(engines.items()):
        offset = (index - (len(engines) - 1) / 2) * width
        places = [loads.index(load) + offset for load in ratios]
        drawn = axes.bar(places, list(ratios.values()), width, label=name)
        axes.bar_label(drawn, fmt="%.2f", fontsize=7)
    axes.axhline(1, color="gray", linewidth=1, zorder=0)
    axes.set_xticks(range(len(loads)), loads)
    axes.set_ylabel("Stock vLLM's time over kernelcut's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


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


def present(report: Json) -> tuple[str, Figure]:
    if "engines" in report:
        return engine_table(report), engine_bars(report)
    if report.get("sweep"):
        return sweep_table(report), points(report)
    return table(report), bars(report)


def joined(paths: list[Path]) -> Json:
    reports = [json.loads(path.read_bytes()) for path in paths]
    key = "engines" if "engines" in reports[0] else "results"
    return {**reports[0], key: [each for report in reports for each in report[key]]}


def save(figure: Figure, report: Json, path: Path) -> None:
    figure.suptitle(caption(report), fontsize="small")
    # Text stays text, and the same results give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernelcut"}):
        figure.savefig(path, format="svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, nargs="+", help="what --json gave")
    parser.add_argument("svg", type=Path, help="where to write the plot")
    args = parser.parse_args()
    try:
        report = joined(args.results)
        markdown, figure = present(report)
        save(figure, report, args.svg)
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError, StopIteration) as error:
        parser.error(f"that is not the output of `kernelcut bench --json` or serving.py: {error}")
    print(markdown)


if __name__ == "__main__":
    main()
