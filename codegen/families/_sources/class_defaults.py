"""A config with the defaults of its class in transformers. Also a script, from stdin to stdout."""

from __future__ import annotations

import copy
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

_TIMEOUT_SECONDS = 120


def filled_in(config: dict[str, Any]) -> dict[str, Any] | None:
    """None if transformers is absent, or does not take the config."""
    if sys.modules.get("transformers") and sys.modules.get("torch"):
        return _by_transformers(config)
    # Another process can import transformers without torch. pip hides the packages of the
    # environment that it builds for through variables, which -E ignores.
    flags = [] if find_spec("transformers") else ["-E"]
    try:
        answer = subprocess.check_output(
            [sys.executable, *flags, __file__],
            input=json.dumps(config).encode(),
            stderr=subprocess.DEVNULL,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.SubprocessError:
        return None
    whole: dict[str, Any] | None = json.loads(answer)
    return whole


def _by_transformers(config: dict[str, Any]) -> dict[str, Any] | None:
    from transformers import CONFIG_MAPPING

    try:
        whole = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
        return dict(json.loads(whole.to_json_string(use_diff=False)))
    except Exception:  # each class has checks and errors of its own
        return None


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    with redirect_stdout(sys.stderr):
        result = _by_transformers(json.load(sys.stdin))
    json.dump(result, sys.stdout)
