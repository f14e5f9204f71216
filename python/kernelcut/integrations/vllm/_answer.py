"""The process behind ``--vllm``. It takes a file to write, and the arguments of ``vllm serve``."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NoReturn

from kernelcut._runtime.manifest import inventory
from kernelcut.codegen.families import LIBRARY
from kernelcut.integrations.vllm._release import require_release
from kernelcut.integrations.vllm._report import Kind, Report


def answer(words: Sequence[str]) -> Report:
    require_release()  # the imports below may fail under an older one
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.utils.network_utils import get_file_store_init_method
    from vllm.v1.worker.workspace import init_workspace_manager

    from kernelcut.integrations.vllm import _layers, _needs, _survey

    config, ranks = _config_of_one_rank(words)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, get_file_store_init_method(), 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(config.device_config.device)
    _survey.build_layers(config, ranks)

    names = defaultdict(list)
    for name, layer in _layers.layers_of(config).items():
        elsewhere = Kind(_layers.kind_elsewhere(layer), "", is_ours=False)
        names[_kind_of(layer.impl.needs) if _layers.is_ours(layer) else elsewhere].append(name)
    kinds = [replace(kind, layers=_layers.in_short(each)) for kind, each in names.items()]
    return Report(_needs.device().backend, kinds)


def _config_of_one_rank(words: Sequence[str]) -> tuple[Any, int]:
    """Ranks share out heads, layers and tokens, and all need the same kernels."""
    from vllm.config import ParallelConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise ValueError(message)

    parser = Parser(prog="vllm")
    make_arg_parser(parser.add_subparsers().add_parser("serve"))
    given = parser.parse_args(["serve", *words])
    given.model = given.model_tag or given.model
    engine = AsyncEngineArgs.from_cli_args(given)
    ranks, defaults = engine.decode_context_parallel_size, parser.parse_args(["serve"])
    for field in fields(ParallelConfig):
        if hasattr(defaults, field.name):
            setattr(engine, field.name, getattr(defaults, field.name))
    for name in ("draft_tensor_parallel_size", "draft_decode_context_parallel_size"):
        (engine.speculative_config or {}).pop(name, None)
    if engine.attention_backend is None and engine.attention_config.backend is None:
        engine.attention_backend = "CUSTOM"
    return engine.create_engine_config(UsageContext.OPENAI_API_SERVER), ranks


def _kind_of(needs: Any) -> Kind:
    def selectors(answers: Iterable[Any]) -> str:
        return "; ".join(dict.fromkeys(each.select for each in answers if each.select))

    unserved = [each for each in needs.required if not each]
    kernels = [name for each in (*needs.required, *needs.faster) for name in each.kernels]
    return Kind(
        needs.summary,
        layers="",
        is_ours=True,
        kernels=", ".join(dict.fromkeys(kernels)),
        refusal=next((each.reason for each in unserved if not each.select), ""),
        built=LIBRARY.selector(inventory().kernels[name].point for name in kernels),
        missing=selectors(unserved),
        fallen_back=selectors(filter(None, needs.required)),
        faster=selectors(needs.faster),
    )


def main(path: str, *words: str) -> None:
    try:
        data = asdict(answer(words))
    except Exception as error:  # whatever stops vLLM here would stop `vllm serve`
        data = {"error": f"{type(error).__name__}: {error}"}
    Path(path).write_text(json.dumps(data))


if __name__ == "__main__":
    main(*sys.argv[1:])
