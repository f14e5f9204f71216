"""A library's benchmark in a process of its own, which a candidate may crash or hang."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ..declare.family import Kernel
from ..errors import UserError

_START = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).serve_bench(*map(int, sys.argv[2:]))"


class CandidateFailed(Exception):
    """The message says how."""


class Bench:
    """Speaks to bench.cpp.j2. After any failure, the next request gets a new process."""

    def __init__(self, program: Path, kernels: Sequence[Kernel[Any]], most_seconds: int) -> None:
        self._program, self._most_seconds = program, most_seconds
        self._rows = {kernel.name: row for row, kernel in enumerate(kernels)}
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        self._problem: tuple[Kernel[Any], int] | None = None
        self._is_prepared = False

    def prepare(self, kernel: Kernel[Any], shape: int) -> None:
        """Later calls get new inputs and outputs, for this kernel's point and that shape."""
        self._problem, self._is_prepared = (kernel, shape), False

    def check(self, kernel: Kernel[Any]) -> None:
        self._is_prepared = False  # or it could pass on the result that another has left
        self.seconds(kernel, 1)
        if not self._ask("r", kernel, 0):
            self.close()  # it may have written anywhere
            raise CandidateFailed("its result is wrong")

    def seconds(self, kernel: Kernel[Any], calls: int) -> float:
        """For each of so many calls."""
        if not self._is_prepared:
            assert self._problem
            try:
                self._ask("p", *self._problem)
            except CandidateFailed as error:
                raise UserError(f"the benchmark of {kernel.family.name} failed: {error}") from None
            self._is_prepared = True
        return self._ask("t", kernel, calls)

    def close(self) -> None:
        if self._running:
            process, replies = self._running
            process.kill()
            process.communicate()
            replies.close()
        self._running, self._is_prepared = None, False

    def _ask(self, request: str, kernel: Kernel[Any], number: int) -> float:
        process, replies = self._running = self._running or self._start()
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(f"{request} {self._rows[kernel.name]} {number}\n".encode())
        reply = replies.readline().decode(errors="replace").strip()
        if reply and not reply.startswith("!"):
            return float(reply)
        why = reply[1:] if reply else self._ending(process.wait())
        self.close()
        raise CandidateFailed(why)

    def _start(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        # Replies have a pipe to themselves, so that a kernel may print.
        reading, writing = os.pipe()
        arguments = map(str, (self._program.absolute(), writing, self._most_seconds))
        process = subprocess.Popen(
            [sys.executable, "-ISc", _START, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds=[writing],
        )
        os.close(writing)
        return process, os.fdopen(reading, "rb")

    def _ending(self, status: int) -> str:
        if status == -signal.SIGALRM:
            return f"it ran for over {self._most_seconds} s"
        return f"it crashed: {signal.strsignal(-status)}" if status < 0 else f"it exited ({status})"
