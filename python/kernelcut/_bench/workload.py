"""What a suite declares: workloads, and the calls that are timed for each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from torch import Tensor

from kernelcut._bench.report import Ceiling

# What a workload's time is set against: its arithmetic, its bytes, or nothing on the device.
Bound = Literal["compute", "memory", "host"]


@dataclass(frozen=True)
class Contender:
    """A call that is ready to be timed. On a GPU it is captured in a graph."""

    name: str
    call: Callable[[], Tensor]
    # Both stay outside the timed part.
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    to_our_layout: Callable[[Tensor], Tensor] = lambda out: out
    # The workload's work over this call's, for a ceiling whose own size is fixed.
    time_scale: float = 1.0


@dataclass(frozen=True)
class Trial:
    """One workload's calls. Peers and ceilings are set up only when they are asked for."""

    ours: Contender
    peer: Callable[[str], Iterable[Contender]]  # by a name of Workload.peers
    ceilings: Mapping[Ceiling, Callable[[], Iterable[Contender]]]
    # What is wrong with an output, or None. Called after all timing.
    our_fault: Callable[[Tensor], str | None]
    peer_fault: Callable[[Tensor], str | None]


@dataclass(frozen=True)
class NotBuilt:
    reason: str
    select: str | None


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    name: str  # a capital letter, which its kind of workload shares, and a number
    title: str
    bound: Bound
    device: str = "cuda"
    peers: tuple[str, ...] = ()  # as --peers names them

    @property
    @abstractmethod
    def work(self) -> int:
        """The FLOPs of a workload that is bound by compute, else its bytes."""

    def not_built(self) -> NotBuilt | None:
        """Why this install cannot run it. None suits the ops that every build has."""
        return None

    @abstractmethod
    def prepare(self) -> Trial:
        """Allocates the tensors."""


_W = TypeVar("_W", bound=Workload)


def like(base: _W, name: str, difference: str, **changes: Any) -> _W:
    return replace(base, name=name, title=f"{base.title}, {difference}", **changes)
