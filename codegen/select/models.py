"""A Hugging Face ``config.json``, from a file, a folder or the hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..given import Given, read_bytes

_MAX_CONFIG_MIB = 32  # anything larger is the weights, named by mistake
_MAX_CONFIG_VALUES = 1_000_000  # a quantised model may list every expert's matrices
_HUB_ID = re.compile(
    r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(?<!\.json)(?<!\.gguf)(@(?P<revision>\w[\w./-]*))?"
)


def hub_id_of(model: Given) -> re.Match[str] | None:
    return None if os.path.exists(model.path) else _HUB_ID.fullmatch(model.text)


def load_config(model: Given) -> dict[str, Any]:
    return read_config(model_file(model, ["config.json"]))


def model_file(model: Given, names: Sequence[str]) -> Path:
    """The file that was given, or the first of these that a folder or a repository has."""
    if os.path.isdir(model.path):
        paths = [model.path / name for name in names]
        return next(filter(os.path.exists, paths), paths[0])
    if hub_id := hub_id_of(model):
        return _download(model, hub_id["name"], hub_id["revision"], names)
    return model.path


def read_config(path: Path) -> dict[str, Any]:
    data = read_bytes(path, _MAX_CONFIG_MIB)
    if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_CONFIG_VALUES:
        raise UserError(f"{path} holds more than the limit of {_MAX_CONFIG_VALUES:,} values")
    try:
        config = json.loads(data)
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} holds a JSON {type(config).__name__}, where an object is wanted")
    return config


def _download(model: Given, name: str, revision: str | None, files: Sequence[str]) -> Path:
    not_local = f"there is no {model.path.absolute()}"
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise UserError(f"{not_local}, and a Hugging Face id needs huggingface_hub") from None
    errors: list[Exception] = []
    for file in files:
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except Exception as error:  # its HTTP library's errors share no base class with its own
            errors.append(error)
            if not isinstance(error, EntryNotFoundError):
                break
    raise UserError(f"{not_local}, and Hugging Face gave no {files[0]}: {errors[0]}")
