"""The forms in which each argument must be tried, which are read off the calls that were made."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor

from kernelcut.codegen.families.arguments import Call
from kernelcut.codegen.families.records import Record, RecordedFamily
from kernelcut.codegen.install.inventory import Built

Arguments = dict[str, Any]
Seen = dict[tuple[str, str], set[str]]  # forms, by function and argument

signature = cache(inspect.signature)


@dataclass(frozen=True)
class Api:
    """A public function that reaches a kernel.

    Each of its arguments must be tried, and left out too if it has a default. So a new argument
    fails ``verify`` until it has a trial.
    """

    function: Callable[..., Any]
    forms: Mapping[str, Collection[str]] = field(default_factory=dict)  # further ones to require
    exempt: Collection[str] = ()  # arguments that never reach this kernel
    required: Collection[str] = ()  # those that have a default, but that this kernel needs
    written: Collection[str] = ()
    rigid: Collection[str] = ()  # tensors whose strides the caller may not choose, but the first
    pinned: Collection[str] = ()  # tensors that must be passed as they are

    def untried(self, seen: Seen) -> Iterator[str]:
        function = self.function.__name__
        for name, parameter in signature(self.function).parameters.items():
            if name in self.exempt:
                continue
            needed = parameter.default is parameter.empty or name in self.required
            optional = () if needed else ("absent",)
            wanted = ("given", *optional, *self.forms.get(name, ()))
            if missing := [form for form in wanted if form not in seen.get((function, name), ())]:
                yield f"no trial calls {function} with {name} {', or '.join(missing)}"


def record_of(kernel: Built) -> Record[Any]:
    assert isinstance(kernel.family, RecordedFamily)
    record = kernel.family.record(kernel.point, kernel.implementation.name, kernel.variant)
    assert record
    return record


def exemptions(function: Callable[..., Any], call: Call, kernel: Built) -> set[str]:
    """The hints that are not in its op's argument list, and what its record does not accept."""
    accepted = record_of(kernel).accepts
    reaching = {each.name for each in call.arguments if each.basic or each.name in accepted}
    return signature(function).parameters.keys() - reaching


def note_forms(seen: Seen, function: Callable[..., Any], arguments: Arguments) -> None:
    for name, parameter in signature(function).parameters.items():
        value = arguments.get(name, parameter.default)
        seen.setdefault((function.__name__, name), set()).update(_forms(value, parameter.default))


def _forms(value: object, default: object) -> Iterator[str]:
    """Such as "given", "2-D", "float16" and "expanded" for a tensor, or "(0, -1)" for a pair."""
    if isinstance(value, Tensor):
        yield from ("given", f"{value.dim()}-D", str(value.dtype).removeprefix("torch."))
        if 0 in value.stride():
            yield "expanded"
    elif value is None or value == default:
        yield "absent"
    else:
        yield "given"
        if not isinstance(value, tuple) or not any(isinstance(each, Tensor) for each in value):
            yield str(value)
