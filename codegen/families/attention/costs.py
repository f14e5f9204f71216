"""What a unit takes, as measured with g++ 12, nvcc 13.0 and icpx 2025.3 on x86-64, uncached."""

from __future__ import annotations

from ...cost import Cost

# For one arch. Dtypes and head dims move these by about a quarter.
UNITS = {
    ("cpu", "prefill"): Cost(0.15, 40, 0.002),
    ("cpu", "decode"): Cost(1.0, 65, 0.025),
    ("sm80", "prefill"): Cost(3.3, 190, 0.14),
    ("sm80", "decode"): Cost(3.0, 190, 0.12),
    ("sm90", "prefill"): Cost(3.0, 190, 0.13),
    ("sm90", "decode"): Cost(2.7, 190, 0.1),
    ("sycl", "prefill"): Cost(3.2, 215, 0.045),
    ("sycl", "decode"): Cost(3.3, 230, 0.065),
}

WIDE_UNITS = {
    **UNITS,
    ("sm80", "prefill"): Cost(2.2, 190, 0.1),
    ("sm80", "decode"): Cost(2.7, 190, 0.12),
    ("sm90", "prefill"): Cost(4.4, 200, 0.19),  # with the MLA kernel
    ("sm90", "decode"): Cost(5.0, 200, 0.2),
}
