"""Runs one command of a build."""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from . import journal
from .arithmetic import exact_command, exact_environment
from .gate import admitted, running
from .measure import Outcome, measured
from .progress import line_if_due

_UNFORESEEN = {"kind": "", "memory_mb": None}
_ALONE = {"memory_mb": float("inf")}
_KILLED = (
    "error: a compiler was killed, most likely because memory ran out. "
    "Set MAX_JOBS=1, or another low number, to run fewer compilers at once.\n"
)


def main(folder_name: str, *given: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    command = exact_command(given)
    values = dict(pairwise(command))
    try:
        if not {"-c", "-o"} <= values.keys():  # a link
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            os.execvpe(command[0], command, exact_environment())
        outcome = _compile(Path(folder_name), command, values["-c"], Path(values["-o"]))
    except OSError as error:
        outcome = Outcome(1, f"error: {error}\n", None)
    sys.stderr.write(outcome.messages + _KILLED * _was_killed(outcome))
    return outcome.status if outcome.status >= 0 else 128 - outcome.status


def _compile(folder: Path, command: list[str], source: str, output: Path) -> Outcome:
    schedule = journal.read_schedule(folder)
    name, waits = _name_of(source, schedule), schedule["waits_for_memory"]
    expected = schedule["sources"].get(name, _UNFORESEEN)
    # Should memory run out after all, the system then kills a compiler and nothing else.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")

    for wanted in (expected, expected | _ALONE):
        with admitted(folder, wanted, waits):
            start = time.time()
            outcome = measured(command, exact_environment(), output, folder)
            if not outcome.status:
                entry = {"name": name, "kind": expected["kind"], "start": start, "end": time.time()}
                entry["expected_mb"] = expected["memory_mb"]
                journal.append(folder, entry | ({"cost": outcome.cost} if outcome.cost else {}))
        if not (waits and _was_killed(outcome) and _others_ran(folder, start)):
            break
    if not outcome.status:
        print(end=line_if_due(folder, schedule), flush=True)
    return outcome


def _others_ran(folder: Path, since: float) -> bool:
    return bool(running(folder)) or any(e["end"] > since for e in journal.read_journal(folder))


def _name_of(source: str, schedule: journal.Entry) -> str:
    """The same in every build, wherever the sources lie."""
    path, top = Path(source).resolve(), schedule["source_dir"]
    if path.name in schedule["sources"] or not (top and path.is_relative_to(top)):
        return path.name
    return str(path.relative_to(top))


def _was_killed(outcome: Outcome) -> bool:
    """A driver outlives the process that was killed, and says so in its own words, or in none."""
    if outcome.status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return True
    if outcome.status == 255 and not outcome.messages:  # ccache
        return True
    return bool(outcome.status and re.search("[Kk]illed|signal 9", outcome.messages))
