"""Prints the output of `kernelcut bench --json` as a Markdown table, and plots its ratios.

kernelcut bench --json > results.json
python benchmarks/plot.py results.json docs/performance.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

Json = dict[str, Any]

CEILINGS = ("read", "copy", "gemm")


def _cells(result: Json) -> list[str]:
    if result["status"] != "ok":
        return [result["workload"], result["title"], result["status"], *[""] * 5]
    best = next(iter(result["peers"]), None)
    ceilings = [f"{result[name]['ratio']:.0%} of a {name}" for name in CEILINGS if result.get(name)]
    return [
        result["workload"],
        result["title"],
        f"{result['us']:,.1f}",
        f"{result['rate']:.4g} {result['rate_unit']}" if result["rate"] else "",
        f"{best['name']}: {best['us']:,.1f}" if best else "",
        f"**{best['ratio']:.2f}**" if best else "",
        ", ".join(f"{peer['name']} {peer['ratio']:.2f}" for peer in result["peers"][1:]),
        ", ".join(ceilings),
    ]


def caption(report: Json) -> str:
    return "; ".join(f"{name} {value}" for name, value in report["machine"].items())


def table(report: Json) -> str:
    rows = [
        ["Id", "Workload", "us", "Rate", "Best peer, us", "Ratio", "Other peers", "Ceiling"],
        ["---", "---", "--:", "--:", "---", "--:", "---", "--:"],
        *map(_cells, report["results"]),
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", f"{caption(report)}. Medians of {report['replays']}."])


def plot(report: Json, path: Path) -> None:
    results = [each for each in report["results"] if each["status"] == "ok" and each["peers"]]
    best = [result["peers"][0] for result in results]
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{result['workload']}  {result['title']}" for result in results],
        [peer["ratio"] for peer in best],
        color=["#2a7f62" if peer["ratio"] >= 1 else "#c8792b" for peer in best],
    )
    axes.bar_label(bars, [f"{peer['ratio']:.2f}  {peer['name']}" for peer in best], padding=4)
    axes.axvline(1, color="gray", linewidth=1, zorder=0)
    axes.margins(x=0.6, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("The best peer's time over kernelcut's (above 1, kernelcut is faster)")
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
        markdown = table(report)
        plot(report, args.svg)
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.results} is not the output of `kernelcut bench --json`: {error}")
    print(markdown)


if __name__ == "__main__":
    main()
