"""Sees each public call that a check makes: its arguments, and the kernels that it launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.compiler import is_compiling

from kernelcut import _C
from kernelcut._verify.forms import Api, Arguments, Seen, note_forms, signature

_Result = TypeVar("_Result")
Run = Callable[[Arguments], Any]


class Fault(RuntimeError):
    """Something wrong with a call that its results do not show."""


class NotTried(Exception):
    """This machine does not allow a check."""


@dataclass(frozen=True)
class Manner:
    """A way to make any call, which must not change its results."""

    name: str
    call: Callable[[Run, Arguments, Api], Any]


PLAINLY = Manner("", lambda run, arguments, _: run(arguments))


@dataclass(frozen=True)
class Check:
    label: str
    run: Callable[[], list[str]]  # makes calls through `watched`, and gives what is wrong
    manner: Manner = PLAINLY

    def __str__(self) -> str:
        return f"{self.label}, {self.manner.name}" if self.manner.name else self.label


class Witness:
    """Follows the checks of one kernel."""

    def __init__(self, apis: Iterable[Api]) -> None:
        self._apis = {api.function.__name__: api for api in apis}
        self._seen: Seen = {}
        self._manner = PLAINLY
        self.launched: list[str] = []  # by the last check

    def run(self, check: Check) -> list[str]:
        self._manner, self.launched = check.manner, []
        token = _current.set(self)
        try:
            return check.run()
        finally:
            _current.reset(token)

    def call(self, function: Callable[..., _Result], arguments: Arguments) -> _Result:
        api = self._apis.get(function.__name__) or Api(function)
        result: _Result = self._manner.call(lambda given: function(**given), arguments, api)
        note_forms(self._seen, function, arguments)
        self.launched += [name for name in _C.last_kernels() if name not in self.launched]
        return result

    def untried(self) -> list[str]:
        return [form for api in self._apis.values() for form in api.untried(self._seen)]


_current: ContextVar[Witness | None] = ContextVar("kernelcut_witness", default=None)


def watched(function: Callable[..., _Result], /, *positional: Any, **named: Any) -> _Result:
    """Calls a public function: in the manner of the check that is running, if one is."""
    witness = None if is_compiling() else _current.get()
    if witness is None:
        return function(*positional, **named)
    by_position = dict(zip(signature(function).parameters, positional, strict=False))
    return witness.call(function, by_position | named)
