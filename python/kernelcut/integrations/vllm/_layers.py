"""The attention layers that vLLM has built, and which of them are not kernelcut's."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionType

_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
# vLLM registers these as attention layers too, though they only keep a state or choose keys.
_HELPERS = re.compile("Cache|Indexer|State")


def layers_of(vllm_config: Any) -> dict[str, Any]:
    registered = vllm_config.compilation_config.static_forward_context
    return {name: each for name, each in registered.items() if isinstance(each, AttentionLayerBase)}


def is_ours(layer: Any) -> bool:
    return hasattr(getattr(layer, "impl", None), "needs")


def is_decoder_attention(layer: Any) -> bool:
    return not (
        layer.get_attn_backend().is_ssm()
        or getattr(layer, "attn_type", None) in _ENCODERS
        or _HELPERS.search(type(layer).__name__)
    )


def kind_elsewhere(layer: Any) -> str:
    return f"{type(layer).__name__} on {layer.get_attn_backend().get_name()}"


def in_short(names: Sequence[str]) -> str:
    """Names that differ in a number, as in ``model.layers.{0-2,5}.attn``."""
    numbers: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for name in names:
        before, *rest = re.split(r"(?<=\.)(\d+)(?=\.|$)", name, maxsplit=1)
        numbers[(before, *rest[1:])] += map(int, rest[:1])
    return ", ".join(_runs(sorted(each)).join(around) for around, each in numbers.items())


def _runs(numbers: Sequence[int]) -> str:
    firsts = [n for n in numbers if n - 1 not in numbers]
    lasts = [n for n in numbers if n + 1 not in numbers]
    runs = ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f"{{{runs}}}" if len(numbers) > 1 else runs


def warn_of_layers_elsewhere(vllm_config: Any) -> None:
    elsewhere = defaultdict(list)
    for name, layer in layers_of(vllm_config).items():
        if not is_ours(layer) and is_decoder_attention(layer):
            elsewhere[kind_elsewhere(layer)].append(name)
    if elsewhere:
        init_logger("vllm.kernelcut").warning(
            "CUSTOM was chosen, but these decoder layers do not run on kernelcut: %s.",
            "; ".join(f"{in_short(names)} ({kind})" for kind, names in elsewhere.items()),
        )
