"""A Hugging Face ``config.json``, from a file, a folder or the hub."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..given import Given, read_bytes

_MAX_CONFIG_MIB = 32  # anything larger is the weights, named by mistake
_HUB_ID = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(?<!\.json)(@(?P<revision>\w[\w./-]*))?")


def hub_id_of(model: Given) -> re.Match[str] | None:
    return None if os.path.exists(model.path) else _HUB_ID.fullmatch(model.text)


def load_config(model: Given) -> dict[str, Any]:
    path = model.path
    if os.path.isdir(path):
        path /= "config.json"
    elif hub_id := hub_id_of(model):
        path = _download(model, hub_id["name"], hub_id["revision"])
    data = read_bytes(path, _MAX_CONFIG_MIB)
    try:
        config = json.loads(data)
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} holds a JSON {type(config).__name__}, where an object is wanted")
    return config


def _download(model: Given, name: str, revision: str | None) -> Path:
    not_local = f"there is no {model.path.absolute()}"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UserError(f"{not_local}, and a Hugging Face id needs huggingface_hub") from None
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except Exception as error:  # its HTTP library's errors share no base class with its own
        raise UserError(f"{not_local}, and Hugging Face gave no config.json: {error}") from None
