"""The kernels that a layer needs, and the error for a model that lacks some."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from kernelcut._runtime.devices import Device, locate
from kernelcut._runtime.manifest import inventory
from kernelcut._runtime.routing import current_router
from kernelcut._runtime.supports import Support, supports
from kernelcut.integrations.vllm import _common as common, _survey as survey


def ask(*, paged: bool, **call: Any) -> Support:
    """Whether the install serves a call of the model that is being built."""
    model: dict[str, Any] = {"q": torch.get_default_dtype(), "o": torch.get_default_dtype()}
    return supports(
        **model | call,
        page=common.PAGE_STEP if paged else None,
        device=current_platform.device_type,
        num_splits=common.num_splits(),
    )


def device() -> Device:
    router = current_router.get()
    return router.device(*locate(current_platform.device_type, router.backend))


def is_built(answer: Support) -> bool:
    """Whether a kernel serves the call now, with no fallback."""
    return bool(answer) and answer.select is None


@dataclass(frozen=True)
class Needs:
    """Each impl keeps one as ``needs``."""

    summary: str  # the kind of layer, in words
    required: Sequence[Support]
    faster: Sequence[Support] = ()  # used if they are built

    def enforce(self) -> None:
        """Stops the start-up, before any weight is loaded, with all that the model lacks."""
        if all(self.required) or survey.current.get():
            return
        self._refuse_what_no_build_serves()
        everyone = [self, *_needs_of_the_whole_model()]
        for needs in everyone:
            needs._refuse_what_no_build_serves()
        answers = [answer for needs in everyone for answer in (*needs.required, *needs.faster)]
        select = "; ".join(dict.fromkeys(answer.select for answer in answers if answer.select))
        place = device()
        cause = f"this model needs kernels that this install lacks on {place}: {select}"
        raise inventory().not_built(cause, select, place.backend, place.arch)

    def _refuse_what_no_build_serves(self) -> None:
        for answer in self.required:
            if not answer and answer.select is None:
                raise ValueError(f"kernelcut cannot serve {self.summary}: {answer.reason}")


def _needs_of_the_whole_model() -> list[Needs]:
    """The start-up is lost by now, so the layers that it has registered may go."""
    config = get_current_vllm_config()
    layers = config.compilation_config.static_forward_context
    built_so_far = list(layers.values())
    if config.model_config is not None:
        layers.clear()
        with suppress(Exception):  # the missing kernel is what the user must hear of
            survey.build_layers(config)
    impls = (getattr(layer, "impl", None) for layer in (*built_so_far, *layers.values()))
    return [impl.needs for impl in impls if impl is not None and hasattr(impl, "needs")]
