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
    every = {each.name: arguments.get(each.name, each.kind.default) for each in call.arguments}
    for each in call.arguments:
        if each.scales and not (
            every[each.scales] is not None and is_quantised(every[each.scales])
        ):
            every[each.name] = None
    return every


def define_call(
    call: Call, run: Callable[[Arguments], Any], fake: Callable[[Arguments], Any] | None = None
) -> Callable[[Arguments], Any]:
    """The op of a declared call. It, ``run`` and ``fake`` all take the arguments as a dict."""
    names = [each.name for each in call.arguments]

    def by_position(function: Callable[[Arguments], Any]) -> Callable[..., Any]:
        return lambda *values: function(dict(zip(names, values, strict=True)))

    op = define(call.schema, by_position(run), by_position(fake) if fake else None)
    return lambda arguments: op(*with_defaults(call, arguments).values())


def taking_gradients(call: Call, op: Callable[[Arguments], Any]) -> Callable[[Arguments], Any]:
    """Lets an op take tensors that need a gradient. A backward pass through it then raises."""
    written = [each.name for each in call.arguments if each.kind.is_written]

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


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Makes ``torch.ops.kernelcut.<name>``. ``fake`` gives results of the right shapes from the
    same arguments, and an op that only writes to its arguments needs none."""
    name = schema.partition("(")[0]

    def checked_fake(*arguments: Any, **keywords: Any) -> Any:
        tensors = (a for a in (*arguments, *keywords.values()) if isinstance(a, torch.Tensor))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise ValueError(
                f"an argument of {name} requires a gradient, but kernelcut has no backward pass; "
                "call it under torch.no_grad() or torch.inference_mode(), or detach the tensor"
            )
        keep_written_copies()
        return fake(*arguments, **keywords) if fake else None

    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"kernelcut::{name}", checked_fake, lib=_LIBRARY)
    NAMES.append(name)
    op = getattr(torch.ops.kernelcut, name).default
    is_tensor = {each.name: "Tensor" in str(each.type) for each in op._schema.arguments}
    parameters = list(is_tensor)

    def fitted(parameter: str, value: Any) -> Any:
        return value if is_tensor[parameter] else _plain(value)

    def call(*arguments: Any, **keywords: Any) -> Any:
        refuse_tangents((*arguments, *keywords.values()))
        return op(
            *[fitted(parameters[index], value) for index, value in enumerate(arguments)],
            **{parameter: fitted(parameter, value) for parameter, value in keywords.items()},
        )

    return call


def _plain(value: Any) -> Any:
    """An eager call takes a NumPy scalar or a tensor for a number, and a schema does not."""
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return value.item() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value
