"""The configs of a model, from whichever files it was saved with."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import UserError
from ...hooks import Given, hub_id_of, model_file, read_config
from ..dtypes import dtype_name
from . import gguf_fields

Config = dict[str, Any]

_ADAPTER, _PIPELINE = "adapter_config.json", "model_index.json"
_NAMES = ("config.json", "params.json", _ADAPTER, _PIPELINE)
_DENOISER = re.compile(r"(unet|transformer)(_\d+)?")

# These describe weights or labels, and can hold an entry for each.
QUANTISATION = ("quantization_config", "compression_config", "quantization")
_LABELS = ("id2label", "label2id")

_MAX_FIELDS = 20_000
# A library would make an object for each.
_MAX_COUNTS = {
    re.compile(r"(^|_)(n_layer|layers|depths?|n_blocks|num_blocks)$"): 4096,
    re.compile(r"(^|_)experts$"): 65_536,
    re.compile(r"(^|_)num_labels$"): 100_000,
}


def configs(model: Given) -> dict[str, Config]:
    """By the name of their part. Only a pipeline has several, and the name is empty otherwise."""
    source, path = _base(model)
    if path.suffix.lower() == ".gguf":
        return {"": _within_limits(gguf_fields.read(path))}
    source = _beside(source, path)
    config = read_config(path)
    if path.name == _PIPELINE:
        return _denoisers(source, config)
    if not any(map(config.get, QUANTISATION)) and path.name in _NAMES:
        with suppress(UserError):  # only ModelOpt's older checkpoints have this file
            config[QUANTISATION[0]] = read_config(model_file(source, ["hf_quant_config.json"]))
    return {"": _within_limits(config)}


def packages_to_read(model: Given) -> list[str]:
    """What an isolated build must install first."""
    if hub_id_of(model):
        return ["huggingface_hub"]
    path = _file_of(model)
    if path.name == _ADAPTER:
        return ["huggingface_hub"] if hub_id_of(_base_of_adapter(path)) else []
    return ["gguf"] if path.suffix.lower() == ".gguf" else []


def dtype_of_weights(model: Given) -> str:
    """Weights are never downloaded. Those that were saved with no dtype are nearly always fp32."""
    folder = model.path.parent if model.path.is_file() else model.path
    for path in sorted(folder.glob("*.safetensors"))[:1]:
        with suppress(Exception):  # safetensors may be absent, and the file an LFS pointer
            from safetensors import safe_open

            with safe_open(path, "pt") as weights:
                names = weights.keys()
                stored = (weights.get_slice(name).get_dtype() for name in names)
                return dtype_name(next(d for d in stored if d in ("F16", "BF16", "F32")))
    return "fp32"


def without_weights_and_labels(config: Config) -> Config:
    return {
        name: without_weights_and_labels(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in (*QUANTISATION, *_LABELS)
    }


def _file_of(model: Given) -> Path:
    if os.path.isdir(model.path) and not any((model.path / name).exists() for name in _NAMES):
        # The first part of a split file has the fields. A projector's file has only its tower's.
        for path in sorted(model.path.glob("*.gguf"), key=lambda p: ("mmproj" in p.name, p.name)):
            return path
    return model_file(model, _NAMES)


def _beside(model: Given, path: Path) -> Given:
    """The folder or the repository that holds a model's file."""
    return model if hub_id_of(model) else Given(str(path.parent.absolute()))


def _base(model: Given) -> tuple[Given, Path]:
    """The model and its file. An adapter changes no shape, so its base model stands for it."""
    path = _file_of(model)
    if path.name != _ADAPTER:
        return model, path
    base = _base_of_adapter(path)
    try:
        path = _file_of(base)
        if path.name == _ADAPTER or not path.is_file():
            raise UserError("no model is there")
    except UserError as error:
        raise UserError(f"name its base model, {base.text}, in its place: {error}") from None
    return base, path


def _base_of_adapter(path: Path) -> Given:
    name = read_config(path).get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise UserError(f"{path} has no base_model_name_or_path: name the base model in its place")
    # PEFT keeps the path as it was typed, which may start at the adapter or at the working folder.
    beside = Given(name, path).path
    return Given(str(beside) if os.path.exists(beside) else name)


def _denoisers(source: Given, index: Config) -> dict[str, Config]:
    parts = [
        name
        for name, named_class in index.items()
        if _DENOISER.fullmatch(name) and isinstance(named_class, list) and all(named_class)
    ]
    if not parts:
        raise UserError("its pipeline has no unet or transformer: name the folder of one part")
    paths = {part: model_file(source, [f"{part}/config.json"]) for part in parts}
    return {part: _within_limits(read_config(path)) for part, path in paths.items()}


def _within_limits(config: Config) -> Config:
    for count, (name, value) in enumerate(_fields(without_weights_and_labels(config)), 1):
        if count > _MAX_FIELDS:
            raise UserError(f"its config has more than the limit of {_MAX_FIELDS:,} values")
        for pattern, most in _MAX_COUNTS.items() if type(value) in (int, float) else ():
            if value > most and pattern.search(name):
                raise UserError(f"{name} is {value!r:.40}, which is above the limit of {most:,}")
    return config


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every value, however deep, with the name of the field that holds it."""
    yield name, value
    if isinstance(value, dict):
        for inner, each in value.items():
            yield from _fields(each, inner)
    elif isinstance(value, list):
        for each in value:
            if not isinstance(each, str):  # a vocabulary may be long, and is never read
                yield from _fields(each, name)
