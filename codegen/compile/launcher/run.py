"""Runs one command of a build."""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from itertools import pairwise
from pathlib import Path

from . import journal
from .arithmetic import exact_command, exact_environment
from .gate import admitted
from .measure import Outcome, measured
from .progress import line_if_due

_UNFORESEEN = {"kind": "", "memory_mb": None}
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
    name = _name_of(source, schedule)
    expected = schedule["sources"].get(name, _UNFORESEEN)
    with admitted(folder, expected, schedule["waits_for_memory"]):
        start = time.time()
        outcome = measured(command, exact_environment(), output, folder)
        if outcome.status:
            return outcome
        entry = {"name": name, "kind": expected["kind"], "expected_mb": expected["memory_mb"]}
        entry |= {"start": start, "end": time.time()}
        journal.append(folder, entry | ({"cost": outcome.cost} if outcome.cost else {}))
    print(end=line_if_due(folder, schedule), flush=True)
    return outcome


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
