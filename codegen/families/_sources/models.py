"""The ``model`` build option: from Hugging Face configs to selector terms."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from ...errors import UserError, notice
from ...given import Given, read_bytes
from ...options import Option, Options
from ...selector import Term
from ..dtypes import FP8
from ..fp8 import adds_fp8
from . import model_shapes

OPTION = Option(
    "model", "a config.json, its folder or a Hugging Face id, or several with commas", adds=True
)
_MAX_CONFIG_MIB = 32  # anything larger is the weights, named by mistake


def terms(options: Options) -> list[Term]:
    found = []
    for model in options.added_up(OPTION.name, ","):
        origin = f"{model.where}model {model.text!r}"
        try:
            needs = model_shapes.read(_load(model))
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        for reason in needs.unread:
            notice(f"{origin}: {reason}; select its head dim if that part is to run here")
        for shape in needs.shapes:
            dtypes = _dtypes(shape.ops, needs.dtypes, adds_fp8(options.settings))
            named = {"op": shape.ops, **dtypes, "head_dim": (shape.head_dim,)}
            found.append(Term(f"{origin} ({shape.source})", named, optional=not shape.essential))
    return found


def _dtypes(
    ops: tuple[str, ...], own: tuple[str, ...], with_fp8: bool
) -> dict[str, tuple[Hashable, ...]]:
    """FP8 caches come with the default of kv, and the output keeps the model's dtype."""
    if ops == ("indexer",):
        return {"q": ("e4m3",)}
    return {"q": own + FP8, "o": own} if with_fp8 and ops != ("sparse",) else {"q": own}


def _load(model: Given) -> dict[str, Any]:
    path = model.path
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and _could_be_hub_id(model.text):
        path = _download(model)
    data = read_bytes(path, _MAX_CONFIG_MIB)
    try:
        config = json.loads(data)
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} holds a JSON {type(config).__name__}, where an object is wanted")
    return config


def _could_be_hub_id(model: str) -> bool:
    return not model.endswith(".json") and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model))


def _download(model: Given) -> Path:
    not_local = f"there is no {model.path.absolute()}"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UserError(f"{not_local}, and a Hugging Face id needs huggingface_hub") from None
    try:
        return Path(hf_hub_download(model.text, "config.json"))
    except Exception as error:  # its HTTP library's errors share no base class with its own
        raise UserError(f"{not_local}, and Hugging Face gave no config.json: {error}") from None
