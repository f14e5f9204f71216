"""Has vLLM build a model and its drafter with no weights, so that their layers can be read."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

_LOAD_FORMAT = "kernelcut_survey"
_LARGE = 1 << 20  # elements
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class Survey(NamedTuple):
    ranks: int  # of decode context parallelism, which one process cannot have


current: ContextVar[Survey | None] = ContextVar("kernelcut_survey", default=None)


def build_layers(vllm_config: Any, ranks: int = 1) -> None:
    """They register themselves in the config's ``static_forward_context``."""
    from vllm.compilation.backends import set_model_tag

    token = current.set(Survey(ranks))
    try:
        # vLLM will not enter a drafter's tag twice, and a miss may come from inside it.
        with set_current_vllm_config(vllm_config), set_model_tag(_LOAD_FORMAT):
            target = _build(vllm_config, vllm_config.model_config)
            if vllm_config.speculative_config is not None:
                _build_drafter(vllm_config, target)
    finally:
        current.reset(token)


def _build(vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    device = vllm_config.device_config.device
    with set_default_torch_dtype(model_config.dtype), torch.device(device), _WithoutWeights():
        return initialize_model(vllm_config, model_config=model_config, prefix=prefix)


class _WithoutWeights(TorchFunctionMode):
    """Only large tensors go to the meta device: constructors read the values of small ones."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones):
            shape = kwargs.get("size") or (args if isinstance(args[0], int) else args[0])
            if math.prod(shape) >= _LARGE:
                kwargs = kwargs | {"device": "meta", "pin_memory": False}
        elif func == _SET_DATA and args[0].is_meta != args[1].is_meta:
            return None  # a small weight that is made a view of a large one
        return func(*args, **kwargs)


class _DrafterBuiltError(Exception):
    """Ends the speculator's loading before it reads any weight."""


class _Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        """There is nothing to load."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> None:
        _build(vllm_config, model_config, prefix)
        raise _DrafterBuiltError


def _build_drafter(vllm_config: Any, target: Any) -> None:
    """Each method of speculation derives its drafter's config in its own way, so it loads it."""
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.gpu.spec_decode import init_speculator
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    speculation = vllm_config.speculative_config
    method = resolve_obj_by_qualname(speculation.speculator_config.speculator_class)
    if not issubclass(method, DraftModelSpeculator):
        return
    register_model_loader(_LOAD_FORMAT)(_Loader)
    vllm_config.load_config.load_format, speculation.draft_load_config = _LOAD_FORMAT, None
    with torch.device("cpu"), suppress(_DrafterBuiltError):  # as outside a model's constructor
        init_speculator(vllm_config, vllm_config.device_config.device, None).load_model(target)
