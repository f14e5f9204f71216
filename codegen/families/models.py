"""The attention shapes that a Hugging Face decoder config needs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..axis import Settings
from ..errors import UserError, notice
from ..selector import Term
from .attention.axes import HEAD_DIM_STEP, HeadDim
from .attention.rules import MAX_HEAD_DIM
from .dtypes import FP8, HALVES, dtype_name
from .fp8 import adds_fp8

# Each in today's spelling first, and then in older ones.
_DECODER = ("text_config", "llm_config", "language_config")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "d_kv")
_WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "attention_heads",
    "decoder_attention_heads",
)
_DTYPE = ("dtype", "torch_dtype")

_LAYER_KINDS = ("global_", "swa_")  # prefixes of the fields of layers with their own head dim
_TOWERS = ("vision_config", "audio_config")
_UNSUPPORTED = {"kv_lora_rank": "multi-head latent attention (MLA)", "index_topk": "an indexer"}

Config = Mapping[str, Any]


def model_terms(settings: Settings) -> list[Term]:
    terms = []
    for model in filter(None, map(str.strip, settings.get("model", "").split(","))):
        origin = f"model {model!r}"
        try:
            config = _load(model)
            decoder = _decoder(config)
            head_dims, dtypes = _head_dims(decoder), _dtypes(decoder, config)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        for tower in filter(config.get, _TOWERS):
            notice(f"{origin}: {tower} is not read; select its head dim if it is to run here")
        terms.append(Term(origin, {"q": dtypes, "head_dim": head_dims}))
        if adds_fp8(settings):
            outputs = tuple(dtype for dtype in dtypes if dtype in HALVES)
            terms.append(Term(origin, {"q": FP8, "o": outputs, "head_dim": head_dims}))
    return terms


def _load(model: str) -> Config:
    try:
        path = Path(model).expanduser()
        if path.is_dir():
            path /= "config.json"
        elif not path.exists() and _could_be_hub_id(model):
            path = _download(model)
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path.absolute()}: {error.strerror}") from None
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} holds a JSON {type(config).__name__}, where an object is wanted")
    return config


def _could_be_hub_id(model: str) -> bool:
    return not model.endswith(".json") and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model))


def _download(model: str) -> Path:
    not_local = f"there is no {Path(model).absolute()}"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UserError(f"{not_local}, and a Hugging Face id needs huggingface_hub") from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # its HTTP library's errors share no base class with its own
        raise UserError(f"{not_local}, and Hugging Face gave no config.json: {error}") from None


def _field(config: Config, names: Sequence[str]) -> str | None:
    """The first of these fields that is set. Configs write null for those that are not."""
    return next((name for name in names if config.get(name) is not None), None)


def _size(config: Config, name: str) -> int:
    value = config[name]
    if type(value) not in (int, float) or value <= 0 or value % 1:
        raise UserError(f"{name} must be a positive integer, got {json.dumps(value)}")
    return int(value)


def _decoder(config: Config) -> Config:
    name = _field(config, _DECODER)
    decoder = config[name] if name else config
    if not isinstance(decoder, dict):
        raise UserError(f"{name} must be an object, got {json.dumps(decoder)}")
    for name, feature in _UNSUPPORTED.items():
        if decoder.get(name):
            raise UserError(f"{name} shows that it uses {feature}, which is not supported yet")
    return decoder


def _head_dims(decoder: Config) -> tuple[HeadDim, ...]:
    head_dims = [_head_dim(decoder)]
    head_dims += (
        _head_dim(decoder, kind) for kind in _LAYER_KINDS if _field(decoder, [f"{kind}head_dim"])
    )
    per_layer = decoder.get("per_layer_config") or []
    layers = list(per_layer.values()) if isinstance(per_layer, dict) else per_layer
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise UserError("per_layer_config must hold one object for each layer that it changes")
    head_dims += (_head_dim({**decoder, **layer}) for layer in layers)
    return tuple(dict.fromkeys(head_dims))


def _head_dim(config: Config, kind: str = "") -> HeadDim:
    if name := _field(config, (f"{kind}head_dim", *_HEAD_DIM)):
        qk = _served(name, _size(config, name))
    else:
        width, heads = _field(config, _WIDTH), _field(config, _HEADS)
        if width is None or heads is None:
            missing = [names[0] for names in (_WIDTH, _HEADS) if not _field(config, names)]
            raise UserError(f"it has no head_dim, and no {' or '.join(missing)} to derive it from")
        size, rest = divmod(_size(config, width), _size(config, heads))
        if rest:
            raise UserError(f"it has no head_dim, and {width} is not a multiple of {heads}")
        qk = _served(f"{width} / {heads}", size)
    name = _field(config, (f"{kind}v_head_dim", "v_head_dim"))
    return qk, _served(name, _size(config, name)) if name else qk


def _served(source: str, size: int) -> int:
    if size % HEAD_DIM_STEP or size > MAX_HEAD_DIM:
        raise UserError(
            f"{source} is {size}, but the supported head dims are the multiples of "
            f"{HEAD_DIM_STEP} up to {MAX_HEAD_DIM}"
        )
    return size


def _dtypes(*configs: Config) -> tuple[str, ...]:
    """A config with no dtype gets the default ones, and so does fp32, which GPUs run in 16 bits."""
    for config in configs:
        if name := _field(config, _DTYPE):
            try:
                dtype = dtype_name(config[name])
            except UserError as error:
                raise UserError(f"{name}: {error}") from None
            if dtype in FP8:
                raise UserError(f"{name} is {dtype}, which does not tell the activations' dtype")
            return (dtype,) if dtype in HALVES else (*HALVES, dtype)
    return HALVES
