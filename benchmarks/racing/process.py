"""An engine in a process of its own, so that several start side by side and take turns."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import active_children, get_context
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, TypeVar

from racing.models import Model, seed_weights

Result = TypeVar("Result")

_SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_llm: Any = None  # in an engine's process


def _start(folder: str, options: dict[str, Any], settings: dict[str, str]) -> None:
    global _llm
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM's log stays out of the table
    os.environ.update(_SETTINGS | settings)
    from vllm import LLM
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    # MLA copies its weights as they load, so they must be seeded by then.
    class SeededLoader(DummyModelLoader):  # type: ignore[misc]
        def load_weights(self, model: Any, model_config: Any) -> None:
            super().load_weights(model, model_config)
            seed_weights(model)

    register_model_loader("dummy")(SeededLoader)
    _llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)


def _call(job: Callable[..., Result], *arguments: object) -> Result:
    return job(_llm, *arguments)


class Engine:
    def __init__(
        self, home: Path, model: Model, settings: dict[str, str] | None = None, **options: object
    ) -> None:
        folder = mkdtemp(dir=home)
        Path(folder, "config.json").write_text(json.dumps(model.config))
        # The cache's size is given, so the share of the GPU only has to be free at the start.
        sizes = {"max_model_len": 40960, "max_num_seqs": 128, "gpu_memory_utilization": 0.02}
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self.started = self._process.submit(_start, folder, sizes | options, settings or {})

    def submit(self, job: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Calls job(llm, *arguments) there, after all that was submitted before."""
        return self._process.submit(_call, job, *arguments)


@contextmanager
def home_of_engines() -> Iterator[Path]:
    """A folder for their files. The engines end with it."""
    with TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        finally:
            for process in active_children():
                process.kill()
