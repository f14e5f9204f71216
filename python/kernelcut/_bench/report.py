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
    # The same with L2 flushed by a write, where the above have it flushed by a read.
    us_after_write: float | None = None
    ratio_after_write: float | None = None

    @property
    def worse_ratio(self) -> float:
        return min(self.ratio, self.ratio_after_write or self.ratio)


@dataclass
class Result:
    workload: str
    title: str
    status: Literal["ok", "failed", "not built"] = "ok"
    reason: str | None = None
    select: str | None = None
    us: float | None = None
    us_after_write: float | None = None
    ratio: float | None = None  # to the best peer, under the flush that is worse for kernelcut
    rate: float | None = None
    rate_unit: str | None = None
    peers: list[Timing] = field(default_factory=list)  # the strongest first
    read: Timing | None = None
    copy: Timing | None = None
    gemm: Timing | None = None
    peer_errors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sweep:
    """The ratios of the batches that a peer takes."""

    seed: int
    batches: int
    geometric_mean: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Report:
    machine: dict[str, str]
    replays: int
    results: list[Result]
    schema: int = 1
    sweep: Sweep | None = None


def _figures(us: float | None, ratio: float | None = None) -> str:
    return "" if us is None else f"{us:>11,.1f} us  {f'{ratio:.2f}x' if ratio else '':<7}"


def _result_lines(result: Result) -> list[str]:
    lines = [f"{result.workload}  {result.title}"]
    if result.us is not None:
        rate = f"{result.rate:.4g} {result.rate_unit}" if result.rate else ""
        figures = _figures(result.us) + _figures(result.us_after_write)
        lines.append(f"    {'kernelcut':<24}{figures}{rate}")
    for timing in [*result.peers, *filter(None, [result.read, result.copy, result.gemm])]:
        figures = _figures(timing.us, timing.ratio)
        figures += _figures(timing.us_after_write, timing.ratio_after_write)
        best = "best peer" if timing in result.peers[:1] else ""
        lines.append(f"    {timing.name:<24}{figures}{best}")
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
    ]
    if any(result.us_after_write for result in report.results):
        lines.append("L2 is flushed by a read for the left figures, and by a write for the right.")
    lines.append("")
    lines += [line for result in report.results for line in _result_lines(result)]
    if sweep := report.sweep:
        lines += [
            "",
            f"Seed {sweep.seed}, {sweep.batches} batches with a peer: the ratios have a geometric "
            f"mean of {sweep.geometric_mean:.2f}, from {sweep.lowest:.2f} to {sweep.highest:.2f}.",
        ]
    return "\n".join(line.rstrip() for line in lines)
