"""Tells the launchers of a build what to expect of each source."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

from ..plan.planning import Plan, Unit
from .jobs import chosen_job_count, job_count
from .launcher import journal

_LAUNCHER = Path(journal.__file__).with_name("__main__.py")
FOLDER_SUFFIX = "_costs"


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    units: Mapping[str, Unit]  # by the names of their files
    generated: Path  # the folder of those

    @property
    def folder(self) -> Path:
        return self.generated.absolute() / f"{self.plan.library.name}{FOLDER_SUFFIX}"

    @property
    def launcher(self) -> list[str]:
        """Goes before each command. It avoids the venv, which may be new in each build."""
        return [os.path.realpath(sys.executable), "-IS", str(_LAUNCHER), str(self.folder)]

    @cached_property
    def jobs(self) -> int:
        """At most: the launchers hold a unit back while there is no memory for it."""
        peaks = [self.plan.estimate_of(unit).cost.peak_memory_mb for unit in self.units.values()]
        return job_count(median(peaks or [0]))

    def write(self, source_dir: Path | None = None) -> None:
        """Once the units' files have been written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        compiled_at = {entry["name"]: entry["end"] for entry in journal.read_journal(self.folder)}
        sources: dict[str, journal.Entry] = {
            name: {"kind": "", "memory_mb": each.cost.peak_memory_mb}
            for name, each in self.plan.record.sources.items()
        }
        for name, unit in self.units.items():
            is_due = (self.generated / name).stat().st_mtime > compiled_at.get(name, 0)
            sources[name] = {**self._expected_of(unit), "due": is_due}
        schedule = {
            "library": self.plan.library.name,
            "time": time.time(),
            "backends": self.plan.options.backends,
            "source_dir": source_dir and str(source_dir.resolve()),
            "waits_for_memory": not chosen_job_count(),
            "sources": sources,
        }
        (self.folder / journal.SCHEDULE).write_text(json.dumps(schedule))

    def _expected_of(self, unit: Unit) -> journal.Entry:
        estimate, first = self.plan.estimate_of(unit), unit.kernels[0]
        return {
            "kind": f"{first.family.name} {first.implementation.name}",
            "memory_mb": estimate.cost.peak_memory_mb if estimate.is_known else None,
            "seconds": max(estimate.cost.cpu_seconds, 0.01),
            "unit": {
                "backend": first.backend.name,
                "implementation": first.implementation.name,
                "archs": len(unit.target.archs) or 1,
                "kernels": [kernel.name for kernel in unit.kernels],
            },
        }
