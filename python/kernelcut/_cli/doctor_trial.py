"""What transformers makes of a config: the model is built and run with shapes, but no weights."""

from __future__ import annotations

import copy
import inspect
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kernelcut.codegen.families._sources.model_shapes import ATTENTION, Shape, padded
from kernelcut.codegen.families.dtypes import dtype_name
from kernelcut.codegen.given import Given

_RECORDER = "kernelcut_trial"
# The names under which attention modules keep the head dim of their queries.
_HEAD_DIM = ("qk_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim")


@dataclass
class Trial:
    dtype: str  # that from_pretrained gives the model
    shapes: list[Shape] = field(default_factory=list)
    fault: str = ""  # why no build can run the model
    untried: str = ""  # why transformers could not tell

    def add(self, ops: tuple[str, ...], qk: int, v: int) -> None:
        shape = Shape(ops, padded((qk, v)), "as transformers builds it", essential=True)
        if shape not in self.shapes:
            self.shapes.append(shape)


def run(model: Given, config: dict[str, Any], dtype: str | None) -> Trial:
    trial = Trial(dtype or "fp32")
    if not config.get("model_type"):
        trial.untried = "it has no model_type"
        return trial
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trial.dtype = dtype or _dtype_of_weights(model)
            _inspect(config, trial)
    except ImportError as error:
        trial.untried = str(error).strip().partition("\n")[0]
    except Exception as error:  # each class has checks and errors of its own
        trial.untried = f"transformers does not build it: {error!r:.200}"
    return trial


def _dtype_of_weights(model: Given) -> str:
    """Weights are never downloaded. Those that were saved with no dtype are nearly always fp32."""
    from safetensors import safe_open

    folder = model.path.parent if model.path.is_file() else model.path
    for path in sorted(folder.glob("model*.safetensors"))[:1]:
        with safe_open(path, "pt") as weights:
            names = weights.keys()
            stored = (weights.get_slice(name).get_dtype() for name in names)
            return dtype_name(next((d for d in stored if d in ("F16", "BF16", "F32")), "F32"))
    return "fp32"


def _without_weights(saved: dict[str, Any], attention: str) -> Any:
    import torch
    import transformers

    config = transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(copy.deepcopy(saved))
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    model_class = next(filter(None, named), None)
    build: Any = model_class._from_config if model_class else transformers.AutoModel.from_config
    options = {} if model_class else {"trust_remote_code": False}
    with torch.device("meta"):
        return build(config, attn_implementation=attention, **options).eval()


def _inspect(config: dict[str, Any], trial: Trial) -> None:
    _register_recorder(trial)
    try:
        model = _without_weights(config, _RECORDER)
    except (KeyError, ValueError):  # as where a model picks a layer's class by the attention's name
        name = type(_without_weights(config, "eager")).__name__
        trial.fault = f"transformers' {name} cannot be loaded with a registered attention"
        return
    layers = [module for module in model.modules() if _takes_any_attention(module)]
    if not layers:
        trial.fault = f"transformers' {type(model).__name__} never calls a registered attention"
        return
    for layer in layers:  # text alone does not reach the towers
        sizes = (vars(layer).get(name) for name in _HEAD_DIM)
        if qk := next((size for size in sizes if isinstance(size, int)), None):
            trial.add(ATTENTION, qk, vars(layer).get("v_head_dim") or qk)
    _run_on_text(model)


def _takes_any_attention(module: Any) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _register_recorder(trial: Trial) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    from kernelcut.integrations._layer import refusal

    def record(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
        trial.fault = trial.fault or refusal(options)
        ops = ATTENTION if options.get("indices") is None else ("sparse",)
        trial.add(ops, query.shape[-1], value.shape[-1])
        return query.new_empty(*query.transpose(1, 2).shape[:3], value.shape[-1]), None

    AttentionInterface.register(_RECORDER, record)
    AttentionMaskInterface.register(_RECORDER, sdpa_mask)


def _run_on_text(model: Any) -> None:
    import torch

    tokens = torch.zeros(1, 16, dtype=torch.long, device="meta")
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    # The pass ends early in a model that takes no text, or that needs a tensor's values.
    with suppress(Exception), torch.no_grad():
        model(input_ids=tokens, **decoder)
