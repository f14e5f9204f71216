"""Writes new K and V to a paged cache."""

from ...cost import Cost
from ..builtin import Builtin

FAMILY = Builtin(
    "cache",
    {"cpu": Cost(0.6, 90, 0.02), "cuda": Cost(1.8, 190, 0.03), "sycl": Cost(3.2, 215, 0.05)},
)
