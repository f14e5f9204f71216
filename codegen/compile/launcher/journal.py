"""The folder in which a build's launchers meet: what it is to compile, and what that took."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

SCHEDULE = "schedule.json"
JOURNAL = "journal.jsonl"

Entry = dict[str, Any]


def read_schedule(folder: Path) -> Entry:
    schedule: Entry = json.loads((folder / SCHEDULE).read_bytes())
    return schedule


def read_journal(folder: Path) -> list[Entry]:
    """An entry for each finished compile, oldest first, through all builds in the folder."""
    path, entries = folder / JOURNAL, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # cut short by a kill or a full disk
            entries.append(json.loads(line))
    return entries


def append(folder: Path, entry: Entry) -> None:
    with (folder / JOURNAL).open("ab", buffering=0) as journal:
        journal.write(f"{json.dumps(entry)}\n".encode())
