"""``kernelcut explain``: about this install, or with any build option about that plan."""

from __future__ import annotations

import argparse
from dataclasses import replace

from kernelcut.codegen import cli
from kernelcut.codegen.declare.option import Options
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.plan.planning import Plan, make_plan
from kernelcut.codegen.select.options import options_of, parse_archs
from kernelcut.codegen.select.selection import Selection

add_arguments = cli.add_explain_arguments


def run(args: argparse.Namespace) -> int:
    if any(option.text(vars(args), LIBRARY.name) for option in options_of(LIBRARY)):
        return cli.run_explain(args)
    return cli.run_explain(args, _installed_plan(), "this install")


def _installed_plan() -> Plan:
    """Planned again from the manifest's points, since its files and compilers may be gone."""
    from kernelcut._runtime.manifest import manifest

    built = manifest()
    options = built["options"]
    targets = tuple(parse_archs(LIBRARY, arch)[0] for arch in options["archs"])
    # A selector of nothing would mean the default selection.
    select = built["selector"] or f"op={built['always'][0]['op']}"
    plan = make_plan(
        LIBRARY,
        Options(select, tuple(options["backends"]), targets, {"xmx": options.get("xmx", "")}),
    )
    given = [f"{name}={options[name]!r}" for name in ("select", "model", "config") if options[name]]
    origin = f"the build's {' '.join(given) or 'default selection'}"
    return replace(plan, selection=Selection({p: [origin] for p in plan.requested}, {}, {}))
