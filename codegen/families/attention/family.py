"""Ties attention's axes, rules and templates together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace

from ...archs import Arch
from ...errors import unknown
from ...family import Cost, Family, Implementation, Kernel, Source
from ...options import Option
from ...selector import Settings, Term
from ..dtypes import DTYPES
from ..models import model_terms
from . import costs, rules
from .axes import AXES, HEAD_DIM_STEP, OPS, Point, format_head_dim
from .tiles import tile_for

# The header and the function template that a unit instantiates.
_LAUNCHERS = {
    ("cpu", "prefill"): ("cpu/prefill.h", "cpu::prefill"),
    ("cpu", "decode"): ("cpu/decode.h", "cpu::decode"),
    ("sm80", "prefill"): ("cuda/sm80/prefill.cuh", "sm80::prefill"),
    ("sm80", "decode"): ("cuda/decode.cuh", "cuda::decode"),
    ("sm90", "prefill"): ("cuda/sm90/prefill.cuh", "sm90::prefill"),
    ("sm90", "decode"): ("cuda/decode.cuh", "cuda::decode"),
}

_HEAD_DIMS = range(HEAD_DIM_STEP, rules.MAX_HEAD_DIM + 1, HEAD_DIM_STEP)

_FP8_MODES = {
    "auto": ("auto", ""),
    "on": ("on", "1", "true", "yes"),
    "off": ("off", "0", "false", "no"),
}


def _fp8_mode(text: str) -> str:
    for mode, spellings in _FP8_MODES.items():
        if text.lower() in spellings:
            return mode
    raise unknown("fp8 mode", text, _FP8_MODES)


def _constant(name: str) -> str:
    return "k" + "".join(map(str.capitalize, name.split("_")))


class Attention(Family[Point]):
    point = Point
    axes = AXES
    unsupported = rules.UNSUPPORTED
    not_selected = rules.NOT_SELECTED
    folds = rules.FOLDS
    implementations = (
        Implementation("cpu", "cpu"),
        Implementation("sm80", "cuda"),
        Implementation("sm90", "cuda", Arch(9, 0)),
    )
    options = (
        Option("model", "a config.json, its folder or a Hugging Face id, or several with commas"),
        Option(
            "fp8",
            "on adds FP8 to defaults, wildcards and models, and off forbids it "
            "(default: auto, only where a selector names it)",
            _fp8_mode,
        ),
    )
    base_cost = costs.BASE
    backend_costs = costs.BACKENDS

    def terms(self, settings: Settings) -> list[Term]:
        return model_terms(settings)

    def kernel_name(self, point: Point, implementation: str) -> str:
        dims = format_head_dim(rules.tile_dims(point.head_dim), "v")
        return "_".join((point.op, implementation, *point.dtypes, f"d{dims}"))

    def describe(self, kernel: Kernel[Point]) -> dict[str, object]:
        tile = kernel.point.head_dim
        # Pairs with other V dims fold into the tile too, but are too many to list.
        head_dims = [(dim, min(dim, tile[1])) for dim in _HEAD_DIMS]
        return {
            **self.fields(replace(kernel.point, page=kernel.requested[0].page)),
            "serves": {
                "head_dim": [dims for dims in head_dims if rules.tile_dims(dims) == tile],
                "page": "any",
            },
        }

    def cost(self, kernel: Kernel[Point]) -> Cost:
        return costs.UNITS[kernel.implementation.name, kernel.point.op]

    def unit(self, kernel: Kernel[Point]) -> Source:
        point, implementation = kernel.point, kernel.implementation.name
        header, launcher = _LAUNCHERS[implementation, point.op]
        tile = None
        if kernel.implementation.backend == "cuda":
            q_bits, kv_bits = DTYPES[point.q].bits, DTYPES[point.kv].bits
            tile = tile_for(implementation, point.op, q_bits, kv_bits, point.head_dim)
        constants = {**asdict(tile), "hopper": implementation == "sm90"} if tile else {}
        return Source(
            "attention_unit.j2",
            {
                **self.fields(point),
                "name": kernel.name,
                "header": header,
                "launcher": launcher,
                "dtypes": DTYPES,
                "tile": tile,
                "constants": {_constant(name): int(value) for name, value in constants.items()},
            },
        )

    def tables(self, kernels: Sequence[Kernel[Point]], manifest: str) -> dict[str, Source]:
        context = {
            "enums": {
                "DType": {name: f"k{dtype.cpp}" for name, dtype in DTYPES.items()},
                "Implementation": {i.name: _constant(i.name) for i in self.implementations},
                "Op": {op: _constant(op) for op in OPS},
            },
            "dtypes": DTYPES,
            "head_dim_step": HEAD_DIM_STEP,
            "max_head_dim": rules.MAX_HEAD_DIM,
            "tile_dims": rules.TILE_DIMS,
            "tile_of": [
                [rules.TILE_DIMS.index(rules.tile_dims((qk, v))) for v in _HEAD_DIMS]
                for qk in _HEAD_DIMS
            ],
            "kernels": kernels,
            "manifest": manifest,
        }
        names = ("attention_tables.h", "attention_tables.cpp")
        return {name: Source(f"{name}.j2", context) for name in names}


FAMILY = Attention()
