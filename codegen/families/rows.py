"""The cache rows that hold their own descales. A cache's last dim says which of them it has."""

from __future__ import annotations

from dataclasses import dataclass

from .dims import LATENT_DIMS, ROPE_DIMS

_LEAST_MAXIMUM = 1e-4


@dataclass(frozen=True)
class RowLayout:
    """e4m3 values in groups that share a descale, then those descales, and then bf16 values.

    ``csrc/common/row_layout.h`` has the same fields.
    """

    name: str
    fp8_dims: int
    group_dims: int
    rope_dims: int = 0
    exponents: bool = False  # a descale is the exponent byte of a float, and not a whole one
    descales_apart: bool = False  # a page has all its rows first, and then all their descales
    least_maximum: float = _LEAST_MAXIMUM  # a write takes no group's largest magnitude for less

    def __post_init__(self) -> None:
        if self.group_dims not in (32, 64, 128) or self.fp8_dims % self.group_dims:
            raise ValueError(f"{self.name}: group_dims must be 32, 64 or 128, and divide fp8_dims")

    @property
    def feature(self) -> str:
        """What a kernel's record must accept to attend to such rows."""
        return f"{self.name}_rows"

    @property
    def dims(self) -> int:
        return self.fp8_dims + self.rope_dims

    @property
    def groups(self) -> int:
        return self.fp8_dims // self.group_dims

    @property
    def descale_bytes(self) -> int:
        """Exponents are padded to whole words."""
        return 4 * (-(-self.groups // 4) if self.exponents else self.groups)

    @property
    def slot_bytes(self) -> int:
        return self.fp8_dims + self.descale_bytes + 2 * self.rope_dims


# DeepSeek-V3.2 and GLM-5: 656 bytes.
SCALED_ROWS = RowLayout("scaled", LATENT_DIMS, 128, ROPE_DIMS, least_maximum=448 * _LEAST_MAXIMUM)
# DeepSeek-V4: 584 bytes.
EXPONENT_ROWS = RowLayout(
    "exponent", LATENT_DIMS - ROPE_DIMS, 64, ROPE_DIMS, exponents=True, descales_apart=True
)
# DeepSeek-V4.1: 528 bytes.
MICROSCALED_ROWS = RowLayout("microscaled", LATENT_DIMS, 32, exponents=True)

# MLA's, by the bytes of a slot.
ROW_LAYOUTS = {each.slot_bytes: each for each in (SCALED_ROWS, EXPONENT_ROWS, MICROSCALED_ROWS)}
ROW_FEATURES = frozenset(each.feature for each in ROW_LAYOUTS.values())

# A call may choose other dims, and another group.
INDEX_KEYS = RowLayout("index_keys", 128, 128, descales_apart=True)
