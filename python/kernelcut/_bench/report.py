"""The results of a run, as ``--json`` gives them and as text."""

from dataclasses import dataclass, field
from typing import Literal, get_args

# Timed like peers, but they do only a part of the job, so none is ever the best peer.
Ceiling = Literal["read", "copy", "gemm"]
CEILINGS: tuple[Ceiling, ...] = get_args(Ceiling)


@dataclass(frozen=True)
class Timing:
    name: str
    us: float
    ratio: float  # its time over kernelcut's


@dataclass
class Result:
    workload: str
    title: str
    status: Literal["ok", "failed", "not built"] = "ok"
    reason: str | None = None
    select: str | None = None
    us: float | None = None
    rate: float | None = None
    rate_unit: str | None = None
    peers: list[Timing] = field(default_factory=list)  # the fastest first
    read: Timing | None = None
    copy: Timing | None = None
    gemm: Timing | None = None
    peer_errors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    machine: dict[str, str]
    replays: int
    results: list[Result]
    schema: int = 1


def _result_lines(result: Result) -> list[str]:
    lines = [f"{result.workload}  {result.title}"]
    if result.us is not None:
        rate = f"{result.rate:.4g} {result.rate_unit}" if result.rate else ""
        lines.append(f"    {'kernelcut':<24}{result.us:>11,.1f} us  {rate}")
    for timing in [*result.peers, *filter(None, [result.read, result.copy, result.gemm])]:
        best = "  best peer" if timing in result.peers[:1] else ""
        lines.append(f"    {timing.name:<24}{timing.us:>11,.1f} us  {timing.ratio:.2f}x{best}")
    if result.status == "failed":
        lines.append(f"    FAILED: {result.reason}")
    elif result.status == "not built":
        remedy = f'add the selector "{result.select}"' if result.select else result.reason
        lines.append(f"    not built: {remedy}")
    return lines + [f"    {name}: {error}" for name, error in result.peer_errors.items()]


def render(report: Report) -> str:
    lines = [
        "; ".join(f"{name} {value}" for name, value in report.machine.items()),
        f"Medians of {report.replays}. A ratio is a peer's time over ours: above 1, we are faster.",
        "",
    ]
    lines += [line for result in report.results for line in _result_lines(result)]
    return "\n".join(line.rstrip() for line in lines)
