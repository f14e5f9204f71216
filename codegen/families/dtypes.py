"""The element types. A new one needs a line here, and its conversions in csrc/."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .. import Axis, Context, Enum, unknown


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    torch: str
    aliases: tuple[str, ...] = ()
    largest: float | None = None  # of a quantised dtype: what a scale takes a row's largest to
    is_fp8: bool = False
    cache_only: bool = False  # and selected only where a term names it

    @property
    def cpp(self) -> str:
        return self.name.upper()

    @property
    def is_quantised(self) -> bool:
        """Whether its values mean nothing without a scale."""
        return self.largest is not None

    @property
    def output(self) -> str:
        """What a query of this dtype gives, unless the caller passes ``out``."""
        return "bf16" if self.is_quantised else self.name

    @property
    def storage(self) -> str:
        """The member of its C++ struct."""
        return "float value" if self.bits == 32 else f"uint{max(self.bits, 8)}_t bits"


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp16", 16, "float16", ("half", "f16")),
        DType("bf16", 16, "bfloat16"),
        DType(
            "e4m3",
            8,
            "float8_e4m3fn",
            ("e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3"),
            largest=448,
            is_fp8=True,
        ),
        DType("e5m2", 8, "float8_e5m2", ("fp8_e5m2",), largest=57344, is_fp8=True),
        DType("fp32", 32, "float32", ("float", "f32")),
        DType("int8", 8, "int8", ("i8",), largest=127, cache_only=True),
        DType("nvfp4", 4, "uint8", largest=6, cache_only=True),
    )
}
FP8 = tuple(name for name, dtype in DTYPES.items() if dtype.is_fp8)
CACHE_ONLY = tuple(name for name, dtype in DTYPES.items() if dtype.cache_only)
FLOATS = tuple(name for name in DTYPES if name not in CACHE_ONLY)
HALVES = tuple(name for name, dtype in DTYPES.items() if dtype.bits == 16)

_NAMES = {word: d.name for d in DTYPES.values() for word in (d.name, d.torch, *d.aliases)}
del _NAMES["uint8"]  # engines keep FP8 in bytes too


def dtype_name(spelling: object) -> str:
    """The name of a dtype given in any usual spelling, or as a ``torch.dtype``."""
    word = str(spelling).strip().lower().removeprefix("torch.").replace("-", "_")
    if word not in _NAMES:
        raise unknown("dtype", str(spelling), DTYPES)
    return _NAMES[word]


def dtype_axis(
    name: str, default: Callable[[Context], Iterable[str]], wildcard: Iterable[str] = FLOATS
) -> Axis:
    """An axis that C++ holds as a ``DType``."""
    return Axis(
        name, dtype_name, tuple(wildcard), default, enum=Enum("DType", tuple(DTYPES), str.upper)
    )
