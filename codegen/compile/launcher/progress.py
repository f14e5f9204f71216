"""Says how far a long build has come, and how long it has left."""

from __future__ import annotations

import time
from pathlib import Path

from .gate import Running, running
from .journal import Entry, read_journal

_LONG_SECONDS = 20
_SECONDS_BETWEEN_LINES = 5


def line_if_due(folder: Path, schedule: Entry) -> str:
    now, stamp = time.time(), folder / "last-line"
    if stamp.exists() and now - stamp.stat().st_mtime < _SECONDS_BETWEEN_LINES:
        return ""
    line = progress(schedule, read_journal(folder), running(folder), now)
    if line:
        stamp.touch()
    return line


def progress(schedule: Entry, journal: list[Entry], others: list[Running], now: float) -> str:
    """The estimates give the units' proportions, and the finished ones this machine's pace."""
    due = {name: each["seconds"] for name, each in schedule["sources"].items() if each.get("due")}
    done = {e["name"]: e for e in journal if e["end"] > schedule["time"] and e["name"] in due}
    if not 0 < len(done) < len(due):
        return ""
    pace = sum(e["end"] - e["start"] for e in done.values()) / sum(due[name] for name in done)
    work = pace * sum(seconds for name, seconds in due.items() if name not in done)
    under_way = sum(now - each.start for each in others)
    lanes = min(len(others) + 1, len(due) - len(done))
    left = max(1, (work - under_way) / lanes)
    if now - min(entry["start"] for entry in done.values()) + left < _LONG_SECONDS:
        return ""
    span = f"{left:.0f} s" if left < 100 else f"{left / 60:.0f} min"
    return f"{schedule['library']}: {len(done)} of {len(due)} units compiled, about {span} left\n"
