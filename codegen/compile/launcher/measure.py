"""Runs a compiler, and finds what that took."""

from __future__ import annotations

import os
import re
import struct
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_MB = 1 << 20
_ALLOCATED = 2  # the flag of an ELF section that is loaded
# Each compiles in another process or on another machine, which no figure of ours would count.
_REMOTE = {"sccache", "distcc", "icecc"}
_ASKS_FOR_REPORT = re.compile(r"(-Xptxas|--ptxas-options)[= ]\S*-v|-res(ource)?-usage")
_PTXAS_REPORT = re.compile(
    r"^(ptxas info *: (\d+ bytes gmem|Compil|Function prop|Used \d|Overriding).*"
    r"| *\d+ bytes stack frame.*)\n",
    re.MULTILINE,
)


class Outcome(NamedTuple):
    status: int
    messages: str
    cost: dict[str, float] | None  # None if the compiler did not do the work here


def measured(
    command: Sequence[str], variables: Mapping[str, str], output: Path, folder: Path
) -> Outcome:
    programs = {os.path.basename(word) for word in (*command, variables.get("CCACHE_PREFIX", ""))}
    line = " ".join(command)
    asks_ptxas = " -gencode" in line and not _ASKS_FOR_REPORT.search(line)
    log = folder.absolute() / f"ccache-{os.getpid()}"
    with subprocess.Popen(
        [*command, *(["-Xptxas=-v"] if asks_ptxas else [])],
        env={**variables, "CCACHE_STATSLOG": str(log)},
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as compiler:
        assert compiler.stderr
        report = compiler.stderr.read()
        _, status, used = os.wait4(compiler.pid, 0)
        compiler.returncode = os.waitstatus_to_exitcode(status)

    events = _take_log(log, variables.get("CCACHE_STATSLOG"))
    # An old ccache keeps no log, so any of its answers may be a hit.
    is_unsure = "ccache" in programs and not events and "CCACHE_DISABLE" not in variables
    messages = _PTXAS_REPORT.sub("", report) if asks_ptxas else report
    if compiler.returncode or "cache_hit" in events or is_unsure or programs & _REMOTE:
        return Outcome(compiler.returncode, messages, None)
    cost = {
        "cpu_seconds": round(used.ru_utime + used.ru_stime, 2),
        "peak_memory_mb": used.ru_maxrss // 1024,
        "binary_mb": round(_loaded_bytes(output) / _MB, 3),
    }
    return Outcome(0, messages, cost | _registers_and_spills(report))


def _take_log(log: Path, users_own: str | None) -> str:
    events = log.read_text(errors="replace") if log.exists() else ""
    log.unlink(missing_ok=True)
    if users_own:
        with open(users_own, "a") as file:
            file.write(events)
    return events


def _registers_and_spills(report: str) -> dict[str, float]:
    """The most of any function in the unit."""
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", report)]
    spills = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", report)
    most_spilled = max((int(stores) + int(loads) for stores, loads in spills), default=0)
    return {"registers": max(registers), "spill_bytes": most_spilled} if registers else {}


def _loaded_bytes(output: Path) -> int:
    """Symbols and relocations are much of an object file, and little of what it is linked into."""
    data = output.read_bytes() if output.is_file() else b""
    if not data.startswith(b"\x7fELF\x02\x01"):
        return len(data)
    first, stride, count = struct.unpack_from("<40xQ10xHH", data)
    sections = (struct.unpack_from("<8xQ16xQ", data, first + at * stride) for at in range(count))
    return sum(size for flags, size in sections if flags & _ALLOCATED)
