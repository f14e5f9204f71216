"""Merges attention states by their log-sum-exps."""

from ...cost import Cost
from ..builtin import Builtin

FAMILY = Builtin(
    "merge",
    {"cpu": Cost(0.8, 90, 0.02), "cuda": Cost(2.2, 190, 0.15), "sycl": Cost(3.1, 215, 0.04)},
)
