"""There is no backward pass. A call that autograd watches runs, and a pass through it raises."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

NO_BACKWARD = (
    "kernelcut has no backward pass, and a gradient reached one of its results; "
    "train with another attention, or detach the result"
)


class GradientError(ValueError):
    """The extension's refusal of a tensor that needs a gradient. Ops with results catch it."""


def detach_all(arguments: dict[str, Any]) -> list[Tensor]:
    """Detaches in the dict the tensors that need a gradient, and gives them as they were."""
    if not torch.is_grad_enabled():
        return []
    watched = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.requires_grad
    }
    for name, tensor in watched.items():
        refuse_tangents([tensor])  # detaching would drop one
        arguments[name] = tensor.detach()
    return list(watched.values())


def forbid_backward(results: Iterable[Tensor | None], sources: list[Tensor]) -> None:
    """Makes ``results`` depend on ``sources``, in place and with no change to their bits."""
    links = [torch.ops.kernelcut.link(source) for source in sources]
    for result in results:
        # An index or a quantised value has no gradient in torch either.
        if links and result is not None and result.is_floating_point() and result.itemsize > 1:
            result.add_(sum(links[1:], links[0]))


def refuse_tangents(values: Iterable[object]) -> None:
    if forward_ad._current_level < 0:
        return
    unpack: Any = forward_ad.unpack_dual
    for value in values:
        if isinstance(value, Tensor) and unpack(value).tangent is not None:
            raise NotImplementedError(
                "an argument has a tangent, but kernelcut has no forward-mode derivative"
            )


def _link(source: Tensor) -> Tensor:
    """Adding -0.0 changes no number, and 0.0 would change -0.0."""
    return source.new_full((), -0.0, dtype=torch.float32)


def _refuse(gradient: Tensor) -> Tensor:
    raise RuntimeError(NO_BACKWARD)


def _remember(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


def _backward(ctx: Any, gradient: Tensor) -> Any:
    """The refusal is an op, since a compiler traces this even for a pass that never comes."""
    return torch.ops.kernelcut.refuse_gradient(gradient).to(ctx.dtype).expand(ctx.shape)


_LIBRARY: Any = torch.library.Library("kernelcut", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _run in (("link", _link), ("refuse_gradient", _refuse)):
    _LIBRARY.define(f"{_name}(Tensor tensor) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelcut::{_name}", _link, lib=_LIBRARY)
torch.library.register_autograd("kernelcut::link", _backward, setup_context=_remember, lib=_LIBRARY)
