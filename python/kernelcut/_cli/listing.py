"""``kernelcut list``: the manifest of this install."""

from __future__ import annotations

import argparse
import json
from typing import Any

from kernelcut._runtime.manifest import INSTALLED, manifest
from kernelcut.codegen.plan.report import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the whole manifest as JSON")


def run(args: argparse.Namespace) -> int:
    built = manifest()
    print(json.dumps(built) if args.json else _as_text(built))
    return 0


def _as_text(built: dict[str, Any]) -> str:
    lines = ["Selected:", *(f"  {term}" for term in built["selector"].split("; ")), "", "Built:"]
    lines += [f"  {backend} with {compiler}" for backend, compiler in built["compilers"].items()]
    for name, target in built["targets"].items():
        newer = " and newer" if target["ptx"] else ""
        lines.append(f"  {name} for arch {', '.join(target['archs'])}{newer}")

    kernels = [*built["kernels"], *built["always"]]
    lines += ["", f"Kernels, each for contiguous KV and any page size: {len(kernels)}"]
    lines += table([(kernel["name"], _notes(kernel)) for kernel in kernels])
    if any(kernel.get("added") for kernel in kernels):
        lines += ["", f"Added kernels are in {INSTALLED.cache.folder}"]
    return "\n".join(lines)


def _notes(kernel: dict[str, Any]) -> str:
    return ", ".join(filter(None, [_head_dims(kernel), "added" if kernel.get("added") else ""]))


def _head_dims(kernel: dict[str, Any]) -> str:
    served = kernel.get("serves", {}).get("head_dim")
    if not isinstance(served, list):
        return ""
    (lowest, _), (highest, v) = served[0], served[-1]
    return f"head dims {lowest} to {highest}" + (f", v up to {v}" if v != highest else "")
