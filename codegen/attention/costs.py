"""What a unit takes to compile."""

from __future__ import annotations

from ..family import Cost

BASE = Cost(15, 450, 0.3)

UNITS = {
    ("cpu", "prefill"): Cost(2, 200, 0.05),
    ("cpu", "decode"): Cost(2, 200, 0.05),
    ("sm80", "prefill"): Cost(10, 400, 0.2),
    ("sm80", "decode"): Cost(10, 400, 0.2),
    ("sm90", "prefill"): Cost(10, 400, 0.2),
    ("sm90", "decode"): Cost(10, 400, 0.2),
}
