"""What the kernels of wide heads are tried on as well: the forms of MLA, and sparse calls."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kernelcut._ops.attention.verify.calls import Scenario
from kernelcut._ops.attention.verify.scenarios import Dims, Trial, ragged

_Lengths = tuple[tuple[int, int], ...]


def _latent(
    name: str,
    lengths: _Lengths,
    heads: int,
    dims: Dims = Dims.FULL,
    gpu_only: bool = False,
    **options: Any,
) -> Trial:
    usual = Scenario(lengths, heads=(heads, 1), layout=64, latent="view")
    return Trial(f"latent {name}", dims, replace(usual, **options), gpu_only)


def _both_ops(short: _Lengths, one_long: _Lengths) -> tuple[Trial, ...]:
    return (
        Trial("square", Dims.SQUARE, Scenario(short, heads=(16, 2), layout=16, causal=True)),
        Trial("v is k", Dims.SQUARE, Scenario(short, heads=(2, 2), latent="view")),
        Trial("narrow view", Dims.SHORT_V, Scenario(short, heads=(3, 1), latent="view")),
        _latent("causal", short, 16, causal=True, sinks=True),
        _latent("q_v", short, 5, latent="q_v", layout=16, causal=True, lse_base="2"),
        _latent("window", short, 3, layout=1, window=(100, 1), num_splits=1),
        _latent("long", one_long, 2, layout="packed", ramp=True),
        _latent("poison", short, 2, latent="q_v", causal=True, poison=True, gaps=True),
        Trial(
            "latent every feature",
            Dims.SMALL_LATENT,
            Scenario(
                short, layout=23, window=(90, 2), softcap=4.0, scale=-0.2, alibi=True, latent="q_v"
            ),
        ),
    )


_FEW_TOKENS = ((3, 400), (0, 5), (1, 0), (5, 70), (1, 1))

WIDE_TRIALS = {
    "prefill": (
        *_both_ops(((37, 150), (9, 0), (20, 7)), ((9, 700),)),
        _latent("many tiles", ragged(6, 90, 900), 71, gpu_only=True, causal=True),
    ),
    "decode": (
        *_both_ops(((1, 330), (4, 129), (0, 9), (2, 0), (3, 2), (1, 64)), ((1, 3100),)),
        _latent("128 heads", ((1, 200), (2, 65)), 128, causal=True),
        _latent("odd heads", ((1, 5000), *ragged(9, 4, 700)), 71, gpu_only=True, causal=True),
        _latent("many sequences", ragged(300, 1, 300), 16, gpu_only=True, latent="q_v"),
    ),
    "sparse": (
        _latent("paged", _FEW_TOKENS, 16, top_k=128),
        _latent("packed q_v", _FEW_TOKENS, 71, top_k=77, layout="packed", latent="q_v", sinks=True),
        _latent("padded", _FEW_TOKENS, 3, top_k=200, layout="padded", scale=-0.1, num_splits=1),
        _latent("slots", _FEW_TOKENS, 128, top_k=65, layout=23, slots=True, lse_base="2"),
        _latent("flat slots", _FEW_TOKENS, 2, top_k=9, layout="packed", slots=True, gaps=True),
        _latent("long", ((2, 3000),), 4, top_k=2048, layout=1, ramp=True),
        _latent("poison", ((9, 40),), 4, top_k=8, poison=True),
        _latent("small", _FEW_TOKENS, 5, Dims.SMALL_LATENT, top_k=90, latent="q_v", num_splits=3),
        Trial("apart", Dims.FULL, Scenario(_FEW_TOKENS, layout=16, top_k=100, sinks=True)),
        Trial("small heads", Dims.SMALLEST, Scenario(_FEW_TOKENS, heads=(3, 3), top_k=33)),
        _latent("many tokens", ((150, 600), *ragged(20, 9, 900)), 64, gpu_only=True, top_k=300),
    ),
}

SCALED_ROW_TRIALS = tuple(
    Trial(f"{name}, scaled rows", dims, replace(scenario, scaled_rows=True, gaps=False), gpu_only)
    for name, dims, scenario, gpu_only in WIDE_TRIALS["sparse"]
    if dims is Dims.FULL and scenario.latent
)
