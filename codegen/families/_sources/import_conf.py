"""The ``import-conf`` command: a ``kernels.toml`` from vllm-xpu-kernels' ``.conf`` files."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ... import Command, Library, Options, Rule, UserError
from ...hooks import Judge, config, points_of, report, select, selector
from ..attention import FAMILY as ATTENTION, Point
from . import xpu_conf
from .xpu_conf import Entry

_REPEATED = Rule("repeated", "another line says the same")
_FLAGS = Rule("flags-at-run-time", "causal, local, sink and lse work in every kernel")
_QGROUP = Rule("qgroup-at-run-time", "every kernel takes any ratio of query heads to KV heads")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a .conf file")
    parser.add_argument("-o", "--output", type=Path, help="a new file to write (default: stdout)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    library = args.library
    entries = [entry for file in args.files for entry in xpu_conf.read(file)]
    points = _points_by_term(library, entries)
    shapes = [(entry, point) for entry in entries for point in points[entry.term]]
    if not shapes:
        raise UserError(f"{', '.join(map(str, args.files))}: no line selects a kernel")
    folded = _folded(shapes)
    short_prompts = _for_short_prompts(entries)
    entries += short_prompts
    points |= _points_by_term(library, short_prompts)
    kernels = {ATTENTION.fold(point) for own in points.values() for point in own}
    summary = [
        f"Entries: {len(shapes)}, of which {sum(folded.values())} folded away",
        *report.table([[str(count), rule.name, rule.reason] for rule, count in folded.items()]),
        f"Kernels for each combination of dtypes: {len(kernels)}",
    ]
    if short_prompts:
        summary.append("Prefill lines with no decode line select decode too, for short prompts.")
    terms = _terms(entries)
    text = _as_toml(summary, terms)
    if args.output:
        try:
            with args.output.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            raise UserError(f"{args.output} exists: remove it, or name another file") from None

    if args.json:
        requested = select(library, Options("; ".join(terms))).origins
        result = {
            "schema": 1,
            "select": "; ".join(terms),
            "requested": [library.fields(point) for point in requested],
            "entries": len(shapes),
            "folded": [{"rule": r.name, "reason": r.reason, "count": n} for r, n in folded.items()],
            "toml": text,
        }
        print(json.dumps(result))
    else:
        print("\n".join([*summary, f"Wrote {args.output}"]) if args.output else text.rstrip())
    return 0


def _for_short_prompts(entries: Sequence[Entry]) -> list[Entry]:
    """That project's prefill kernels take any prompt, while here a short one runs on decode's."""
    decoded = {entry.head_dim for entry in entries if entry.op == "decode"}
    return [replace(entry, op="decode") for entry in entries if entry.head_dim not in decoded]


def _points_by_term(library: Library, entries: Sequence[Entry]) -> dict[str, list[Point]]:
    points: dict[str, list[Point]] = {}
    for entry in entries:
        points[entry.term] = points.get(entry.term) or _points(library, entry)
    return points


def _points(library: Library, entry: Entry) -> list[Point]:
    """Those of one dtype, which stands for all."""
    with entry.given.blamed():
        (term,) = selector.parse(f"{entry.term} q=bf16", library.axes)
        judge = Judge(library, Options())
        rules = {p: judge.verdict(term, p) for p in points_of(library, term, {})}
        if all(rules.values()):
            raise UserError(f"{entry.given.text} yields no kernel: {next(iter(rules.values()))}")
    return [point for point, rule in rules.items() if rule is None]


def _folded(shapes: Sequence[tuple[Entry, Point]]) -> dict[Rule, int]:
    """How many entries each rule in turn makes the same as another."""
    points = {point for _, point in shapes}
    left: dict[Rule, int] = {
        _REPEATED: len({(point, entry.qgroup, entry.flags) for entry, point in shapes}),
        _FLAGS: len({(point, entry.qgroup) for entry, point in shapes}),
        _QGROUP: len(points),
    }
    for fold in ATTENTION.folds:
        points = set(map(fold.into, points))
        left[fold] = len(points)
    steps = zip(left.items(), [len(shapes), *left.values()], strict=False)
    return {rule: before - after for (rule, after), before in steps if before > after}


def _terms(entries: Sequence[Entry]) -> dict[str, str]:
    """A term for each op and head dim, with the lines that it came from."""
    alike: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        alike[entry.op, entry.head_dim].append(entry)
    terms = {}
    for (op, head_dim), own in alike.items():
        pages = dict.fromkeys(page for entry in own for page in entry.page.split(","))
        lines: dict[str, list[str]] = defaultdict(list)
        for given in dict.fromkeys(entry.given for entry in own):
            lines[given.file.name if given.file else ""].append(str(given.line))
        term = f"op={op} {xpu_conf.DTYPES} head_dim={head_dim} page={','.join(pages)}"
        terms[term] = " ".join(f"{name}:{','.join(numbers)}" for name, numbers in lines.items())
    return terms


def _as_toml(summary: Sequence[str], terms: dict[str, str]) -> str:
    lines = [f"# {line}" for line in summary]
    lines += ["# The files name no dtypes: remove those that you do not run, to build less."]
    lines += [f"schema = {config.SCHEMA}", "select = ["]
    for term, origin in terms.items():
        lines += [f"  # {origin}", f'  "{term}",']
    return "\n".join([*lines, "]", ""])


COMMAND = Command("import-conf", "turn vllm-xpu-kernels' .conf files into TOML", add_arguments, run)
