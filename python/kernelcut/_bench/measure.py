"""Times one workload on kernelcut and its peers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import kernelcut
from kernelcut._bench import accuracy, contenders
from kernelcut._bench.contenders import Contender
from kernelcut._bench.problem import Problem, make_problem
from kernelcut._bench.report import YARDSTICK, Result, Timing
from kernelcut._bench.timing import Timer, median_times, timer_factory
from kernelcut._bench.workloads import Workload
from kernelcut.codegen.families.attention import FAMILY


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
    peer: str, problem: Problem, make_timer: Callable[[Contender], Timer], errors: dict[str, str]
) -> list[Timer]:
    timers = []
    with _recording_failure(peer, errors):
        for contender in getattr(contenders, peer)(problem):
            with _recording_failure(contender.name, errors):
                timers.append(make_timer(contender))
    return timers


def _rate(workload: Workload, us: float) -> tuple[float | None, str | None]:
    if workload.bound == "host":
        return None, None
    amount, unit = (
        (workload.flops, "FLOP") if workload.bound == "compute" else (workload.kv_bytes, "B")
    )
    per_us, prefix = (1e6, "T") if workload.device == "cuda" else (1e3, "G")
    return amount / us / per_us, f"{prefix}{unit}/s"


def _time_and_check(workload: Workload, peers: list[str], replays: int, result: Result) -> None:
    problem, make_timer = make_problem(workload), timer_factory(workload)
    ours = make_timer(contenders.ours(problem))
    rivals = [
        (peer, timer)
        for peer in peers
        for timer in _peer_timers(peer, problem, make_timer, result.peer_errors)
    ]
    our_us, *times = median_times([ours, *(timer for _, timer in rivals)], replays)
    result.us = our_us
    result.rate, result.rate_unit = _rate(workload, our_us)

    expected = accuracy.expected_sample(problem)
    if fault := accuracy.our_fault(expected, ours.out):
        result.status, result.reason = "failed", fault
    for us, (peer, timer) in sorted(zip(times, rivals, strict=True), key=lambda pair: pair[0]):
        timing = Timing(timer.contender.name, us, us / our_us)
        if peer == YARDSTICK:
            result.read = result.read or timing
        elif fault := accuracy.peer_fault(expected, timer.contender.to_packed(timer.out)):
            result.peer_errors[timing.name] = fault
        else:
            result.peers.append(timing)


def measure(workload: Workload, peers: list[str], replays: int) -> Result:
    result = Result(workload.name, workload.title)
    answers = {
        point: kernelcut.supports(**vars(point), device=workload.device)
        for point in workload.points
    }
    if missing := [point for point, answer in answers.items() if not answer]:
        result.status, result.reason = "not built", answers[missing[0]].reason
        result.select = answers[missing[0]].select and FAMILY.selector(missing)
        return result
    try:
        _time_and_check(workload, peers, replays, result)
    except RuntimeError as error:  # such as too little memory: the other results still count
        result.status, result.reason = "failed", _describe(error)
    return result
