"""Registers ops with torch.library. Eager calls bypass them, which saves the dispatcher's time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from kernelcut._ops.gradients import GradientError, detach_all, forbid_backward, refuse_tangents
from kernelcut._ops.inductor import keep_written_copies
from kernelcut._runtime.dtypes import is_quantised
from kernelcut.codegen.families.arguments import Call

Arguments = dict[str, Any]
# Each argument's name, its default and the operand that it scales. Before each run, a compiled
# graph checks all that its trace has read, and a Call has more to check than these.
_Parameters = tuple[tuple[str, object, str | None], ...]

_LIBRARY = torch.library.Library("kernelcut", "FRAGMENT")  # type: ignore[no-untyped-call]

NAMES: list[str] = []


def is_traced() -> bool:
    """Whether a compiler, a tracer, a dispatch mode or forward-mode autograd is watching."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or (
            _is_torch_function_mode_enabled()
            and torch._ops._len_torch_dispatch_stack_pre_dispatch()  # type: ignore[no-untyped-call]
        )
    )


def with_defaults(call: Call, arguments: Arguments) -> Arguments:
    """Every argument of a call, with None for the scales that an eager call would ignore."""
    return _filled(_parameters(call), arguments)


def _parameters(call: Call) -> _Parameters:
    return tuple((each.name, each.kind.default, each.scales) for each in call.arguments)


def _filled(parameters: _Parameters, arguments: Arguments) -> Arguments:
    every = {name: arguments.get(name, default) for name, default, _ in parameters}
    for name, _, operand in parameters:
        if operand and not (every[operand] is not None and is_quantised(every[operand])):
            every[name] = None
    return every


def define_call(
    call: Call, run: Callable[[Arguments], Any], fake: Callable[[Arguments], Any] | None = None
) -> Callable[[Arguments], Any]:
    """Makes ``torch.ops.kernelcut.<name>``. It, ``run`` and ``fake`` take the arguments as a dict.

    ``fake`` gives results of the right shapes, and an op that only writes to its arguments needs
    none.
    """
    name, parameters = call.name, _parameters(call)
    names = tuple(each.name for each in call.arguments)
    numbers = tuple(each.name for each in call.arguments if not each.kind.is_tensor)

    def by_position(*values: Any) -> Any:
        return run(dict(zip(names, values, strict=True)))

    def checked_fake(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=True))
        if detach_all(arguments):
            raise ValueError(
                f"an argument of {name} requires a gradient, but kernelcut has no backward pass; "
                "call it under torch.no_grad() or torch.inference_mode(), or detach the tensor"
            )
        keep_written_copies()
        return fake(arguments) if fake else None

    _LIBRARY.define(call.schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, by_position, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"kernelcut::{name}", checked_fake, lib=_LIBRARY)
    NAMES.append(name)
    op = getattr(torch.ops.kernelcut, name).default

    def by_name(arguments: Arguments) -> Any:
        refuse_tangents(arguments.values())
        every = _filled(parameters, arguments)
        for number in numbers:
            every[number] = _plain(every[number])
        return op(*every.values())

    return by_name


def taking_gradients(call: Call, op: Callable[[Arguments], Any]) -> Callable[[Arguments], Any]:
    """Lets an op take tensors that need a gradient. A backward pass through it then raises."""
    written = tuple(each.name for each in call.arguments if each.kind.is_written)

    def linked(arguments: Arguments) -> Any:
        detached = dict(arguments)
        sources = detach_all(detached)
        result = op(detached)
        if sources:
            returned = result if isinstance(result, tuple | list) else [result]
            forbid_backward([*returned, *(arguments.get(name) for name in written)], sources)
        return result

    return linked


def eager_or_op(
    call: Call, eager: Callable[[Arguments], Any], fake: Callable[[Arguments], Any] | None = None
) -> Callable[[Arguments], Any]:
    """Runs a call directly, unless a tracer or autograd must see its op."""
    op = taking_gradients(call, define_call(call, eager, fake))

    def either(arguments: Arguments) -> Any:
        if is_traced():
            return op(arguments)
        try:
            return eager(arguments)
        except GradientError:
            return op(arguments)

    return either


def _plain(value: Any) -> Any:
    """An eager call takes a NumPy scalar or a tensor for a number, and a schema does not."""
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return value.item() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value
