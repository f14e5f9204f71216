"""``--vllm`` of ``kernelcut doctor`` and ``kernelcut add``: what vLLM's layers say they need."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from kernelcut.codegen import UserError

# One process stands for all the ranks, so it needs no address but the loopback.
_SETTINGS = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_LOG_LINES = 20

Finding = tuple[Literal["ok", "note", "problem"], str, str]  # a status, a message and a selector


@dataclass(frozen=True)
class Kind:
    """Layers that are alike."""

    summary: str
    layers: str
    is_ours: bool
    kernels: str = ""  # that are built
    refusal: str = ""  # why no build serves them
    built: str = ""  # a selector, as are the next
    missing: str = ""
    fallen_back: str = ""
    faster: str = ""

    @property
    def lacking(self) -> list[str]:
        return list(filter(None, (self.missing, self.fallen_back, self.faster)))


@dataclass(frozen=True)
class Report:
    backend: str
    kinds: list[Kind]

    def select(self) -> str:
        """Every kernel that the layers would use. Raises if no build would do."""
        if not any(kind.is_ours for kind in self.kinds):
            raise UserError("no layer of this model would run on kernelcut")
        for kind in self.kinds:
            if kind.refusal:
                raise UserError(f"kernelcut cannot serve {kind.summary}: {kind.refusal}")
        wanted = (each for k in self.kinds for each in (k.built, *k.lacking))
        return "; ".join(dict.fromkeys(filter(None, wanted)))


def ask_vllm(arguments: str) -> Report:
    """vLLM runs in a process of its own, as it logs to stdout and keeps much global state."""
    try:
        words = shlex.split(arguments.replace("\\\n", " "))
    except ValueError as error:
        raise UserError(f"--vllm takes the arguments of `vllm serve`: {error}") from None
    if words[:2] == ["vllm", "serve"]:
        del words[:2]
    if not words:
        raise UserError("--vllm takes the arguments of `vllm serve`, which start with a model")
    if find_spec("vllm") is None:
        raise UserError("--vllm needs vLLM, which is not installed beside kernelcut")
    with TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-m", f"{__package__}._answer", str(answer), *words]
        log = subprocess.run(
            command,
            env=os.environ | _SETTINGS,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ).stdout
        if not answer.exists():
            raise UserError("\n".join(["vLLM stopped:", *log.splitlines()[-_LOG_LINES:]]))
        data = json.loads(answer.read_text())
    if "error" in data:
        raise UserError(f"vLLM does not start with these arguments: {data['error']}")
    return Report(data["backend"], [Kind(**kind) for kind in data["kinds"]])


def findings(arguments: str) -> Iterator[Finding]:
    """The doctor's line for each kind of layer, and then the one command that adds kernels."""
    try:
        report = ask_vllm(arguments)
        yield from map(_finding, report.kinds)
        if any(kind.refusal for kind in report.kinds):
            return
        select = report.select()
        if any(kind.lacking for kind in report.kinds):
            command = shlex.join(["kernelcut", "add", "--vllm", arguments])
            yield "note", f"to add what is not built, run: {command}", select
    except UserError as error:
        yield "problem", str(error), ""


def _finding(kind: Kind) -> Finding:
    subject = f"{kind.summary} ({kind.layers})"
    if not kind.is_ours:
        return "note", f"{subject} stays on vLLM's own kernels", ""
    if kind.refusal:
        return "problem", f"{subject} cannot be served: {kind.refusal}", ""
    if kind.missing:
        return "problem", f"{subject} lacks {kind.missing}", kind.missing
    if kind.fallen_back:
        return (
            "note",
            f"{subject} needs KERNELCUT_FALLBACK for {kind.fallen_back}",
            kind.fallen_back,
        )
    if kind.faster:
        return "note", f"{subject} runs {kind.kernels}, and can use {kind.faster}", kind.faster
    return "ok", f"{subject} runs {kind.kernels}", ""
