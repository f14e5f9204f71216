"""The release of vLLM that the plugin is written for."""

from __future__ import annotations

import re

import vllm
from vllm.logger import init_logger

RELEASE = "0.36.0"


def require_release() -> None:
    """An older one lacks what the backends import, and a newer one may read more of them."""
    found, wanted = _numbers(vllm.__version__), _numbers(RELEASE)
    if found and found < wanted:
        raise ValueError(
            f"kernelcut's backend needs vLLM {RELEASE} or later, and this is {vllm.__version__}. "
            f"Run `pip install vllm=={RELEASE}`, or leave out --attention-backend CUSTOM"
        )
    if found != wanted:
        init_logger("vllm.kernelcut").warning_once(
            "kernelcut's backend was tested with vLLM %s, and this is %s.",
            RELEASE,
            vllm.__version__,
        )


def _numbers(version: str) -> tuple[int, ...]:
    """There are none in the version of a checkout that was never built."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
