"""The element types. A new one needs a line here, and its conversions in csrc/."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..axis import Axis, Context, Enum
from ..errors import unknown


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    torch: str
    aliases: tuple[str, ...] = ()
    is_fp8: bool = False

    @property
    def cpp(self) -> str:
        return self.name.upper()

    @property
    def is_quantised(self) -> bool:
        """Whether its values mean nothing without a scale."""
        return self.bits <= 8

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
            is_fp8=True,
        ),
        DType("e5m2", 8, "float8_e5m2", ("fp8_e5m2",), is_fp8=True),
        DType("fp32", 32, "float32", ("float", "f32")),
    )
}
FP8 = tuple(name for name, dtype in DTYPES.items() if dtype.is_fp8)
HALVES = tuple(name for name, dtype in DTYPES.items() if dtype.bits == 16)

_NAMES = {word: d.name for d in DTYPES.values() for word in (d.name, d.torch, *d.aliases)}


def dtype_name(spelling: object) -> str:
    """The name of a dtype given in any usual spelling, or as a ``torch.dtype``."""
    word = str(spelling).strip().lower().removeprefix("torch.").replace("-", "_")
    if word not in _NAMES:
        raise unknown("dtype", str(spelling), DTYPES)
    return _NAMES[word]


def dtype_axis(
    name: str, default: Callable[[Context], Iterable[str]], wildcard: Iterable[str] = DTYPES
) -> Axis:
    """An axis that C++ holds as a ``DType``."""
    return Axis(
        name, dtype_name, tuple(wildcard), default, enum=Enum("DType", tuple(DTYPES), str.upper)
    )
