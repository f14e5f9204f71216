"""``kernelcut add``: compiles the kernels that this install lacks."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from kernelcut._add import adding, cache
from kernelcut.codegen import UserError
from kernelcut.integrations.vllm import _report as vllm_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("selector", nargs="*", help="the points to add, such as q=bf16 head_dim=96")
    parser.add_argument("--model", action="append", default=[], help="a model to add kernels for")
    parser.add_argument("--vllm", metavar="ARGS", help="the arguments of a `vllm serve` to serve")
    parser.add_argument("--config", default="", help="a kernels.toml, or a preset's name")
    parser.add_argument("--fp8", default="", help="on, off or auto, as in the build option")
    parser.add_argument("--xmx", default="", help="on or off, as in the build option")
    parser.add_argument("--backends", default="", help="default: those of this install")
    parser.add_argument("--archs", default="", help="default: those of this install and machine")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    select, model = " ".join(args.selector), ",".join(args.model)
    if args.vllm is not None:
        report = vllm_report.ask_vllm(args.vllm)
        select = "; ".join(filter(None, (select, report.select())))
        args.backends = args.backends or report.backend
    if not any(
        text.strip(" ;,")
        for text in (select, model, args.config, args.backends, args.archs, args.xmx)
    ):
        raise UserError("name what to add: a selector, --model, --config, --backends or --archs")
    plan = adding.plan_of(select, model, args.config, args.fp8, args.backends, args.archs, args.xmx)
    names = adding.add(plan, _announce, renew=True)
    if args.json:
        print(json.dumps({"schema": 1, "added": names, "folder": str(cache.folder())}))
    elif names:
        print("\n".join([f"Added to {cache.folder()}:", *(f"  {name}" for name in names)]))
    else:
        print("Nothing to add: this install has every kernel that was asked for.")
    return 0


def _announce(names: Sequence[str]) -> None:
    print(f"Kernels to compile: {len(names)}", file=sys.stderr, flush=True)
