"""Compares a kernel's result with a reference, whichever library holds their numbers."""

from __future__ import annotations

import cmath
from typing import Any


def difference(result: Any, expected: Any, rtol: float, atol: float, at: str = "") -> str | None:
    """Tells the first element that is off. Each may be a number, an array or a list of those."""
    result, expected = (x.tolist() if hasattr(x, "tolist") else x for x in (result, expected))
    lengths = [len(x) if isinstance(x, list | tuple) else None for x in (result, expected)]
    if lengths[0] != lengths[1]:
        return f"result{at} has another shape than the reference"
    if lengths[0] is None:
        allowed = atol + rtol * abs(expected)
        is_close = cmath.isfinite(expected) and abs(result - expected) <= allowed
        if is_close or result == expected or (cmath.isnan(result) and cmath.isnan(expected)):
            return None
        return f"result{at} is {result}, and the reference has {expected}"
    pairs = enumerate(zip(result, expected, strict=True))
    problems = (difference(*pair, rtol, atol, f"{at}[{index}]") for index, pair in pairs)
    return next(filter(None, problems), None)
