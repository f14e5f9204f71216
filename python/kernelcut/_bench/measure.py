"""Times one workload on kernelcut, its peers and its ceilings."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from kernelcut._bench.report import CEILINGS, Result, Timing
from kernelcut._bench.timing import (
    Flush,
    GraphTimer,
    Timer,
    median_times,
    release_graph_memory,
    timer_factory,
)
from kernelcut._bench.workload import Contender, Workload


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error})"
    return f"{type(error).__name__}: {error}"


@contextmanager
def _recording_failure(name: str, errors: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a peer may raise anything
        errors[name] = _describe(error)


def _peer_timers(
    peer: str,
    contenders: Callable[[], Iterable[Contender]],
    make_timer: Callable[[Contender], Timer],
    errors: dict[str, str],
) -> list[Timer]:
    timers = []
    with _recording_failure(peer, errors):
        for contender in contenders():
            with _recording_failure(contender.name, errors):
                timers.append(make_timer(contender))
    return timers


def _rate(workload: Workload, us: float) -> tuple[float | None, str | None]:
    if workload.bound == "host":
        return None, None
    per_us, prefix = (1e6, "T") if workload.device == "cuda" else (1e3, "G")
    unit = "FLOP" if workload.bound == "compute" else "B"
    return workload.work / us / per_us, f"{prefix}{unit}/s"


def _time_and_check(workload: Workload, peers: list[str], replays: int, result: Result) -> None:
    flush = Flush(workload.device)
    trial, make_timer = workload.prepare(), timer_factory(workload, flush)
    ours = make_timer(trial.ours)
    offered: dict[str, Callable[[], Iterable[Contender]]] = {
        peer: partial(trial.peer, peer) for peer in workload.peers
    }
    offered.update(trial.ceilings.items())
    rivals = [
        (peer, timer)
        for peer, contenders in offered.items()
        if peer in peers
        for timer in _peer_timers(peer, contenders, make_timer, result.peer_errors)
    ]
    timers = [ours, *(timer for _, timer in rivals)]
    our_us, *times = median_times(timers, replays)
    result.us = our_us
    result.rate, result.rate_unit = _rate(workload, our_us)
    timings = [
        Timing(timer.contender.name, us, us / our_us)
        for timer, us in zip(timers[1:], times, strict=True)
    ]
    if isinstance(ours, GraphTimer):
        flush.writes = True
        our_us, *times = median_times(timers, replays)
        result.us_after_write = our_us
        timings = [
            replace(timing, us_after_write=us, ratio_after_write=us / our_us)
            for timing, us in zip(timings, times, strict=True)
        ]

    if fault := trial.our_fault(ours.out):
        result.status, result.reason = "failed", fault
    ranked = sorted(zip(timings, rivals, strict=True), key=lambda pair: pair[0].worse_ratio)
    for timing, (peer, timer) in ranked:
        if peer in CEILINGS:
            setattr(result, peer, getattr(result, peer) or timing)
        elif fault := trial.peer_fault(timer.contender.to_our_layout(timer.out)):
            result.peer_errors[timing.name] = fault
        else:
            result.peers.append(timing)
    if result.peers:
        result.ratio = result.peers[0].worse_ratio


def measure(workload: Workload, peers: list[str], replays: int) -> Result:
    result = Result(workload.name, workload.title)
    if missing := workload.not_built():
        result.status, result.reason, result.select = "not built", missing.reason, missing.select
        return result
    if workload.device == "cuda":
        release_graph_memory()
    try:
        _time_and_check(workload, peers, replays, result)
    except RuntimeError as error:  # such as too little memory: the other results still count
        result.status, result.reason = "failed", _describe(error)
    return result
