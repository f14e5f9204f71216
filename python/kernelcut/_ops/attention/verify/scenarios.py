"""What each kernel is tried on. The lengths straddle tiles of 16, 64 and 128 rows and keys."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from kernelcut._ops.attention.verify.calls import Scenario


class Dims(Enum):
    """Which of the head dims that a kernel serves to call it with."""

    FULL = "its tile's own"
    SMALLEST = "an odd multiple of 8, so that FP8 rows are aligned to only 8 bytes"
    LESS_16 = "16 fewer than the tile's"
    SHORT_V = "the tile's for q and k, and fewer for v"
    SQUARE = "the tile's for v, and as many for q and k"
    SMALL_LATENT = "odd multiples of 8 for v and for the rest of k"


class Trial(NamedTuple):
    name: str
    dims: Dims
    scenario: Scenario
    gpu_only: bool = False  # large enough to give every SM several tiles


def ragged(count: int, queries: int, keys: int) -> tuple[tuple[int, int], ...]:
    """Lengths that scatter up to the bounds."""
    return tuple((1 + i * 389 % queries, i * 7919 % keys) for i in range(count))


def _every_feature(lengths: tuple[tuple[int, int], ...], window: tuple[int, int]) -> Scenario:
    return Scenario(
        lengths,
        heads=(71, 1),
        window=window,
        softcap=20.0,
        scale=0.3,
        alibi=True,
        sinks=True,
        lse_base="2",
        num_splits=1,
    )


_PREFILL = (
    Trial("plain", Dims.FULL, Scenario(((128, 256),), heads=(1, 1))),
    Trial(
        "causal",
        Dims.FULL,
        Scenario(((300, 300), (0, 9), (129, 400), (70, 20), (17, 0)), heads=(2, 2), causal=True),
    ),
    Trial(
        "paged",
        Dims.FULL,
        Scenario(((130, 391), (33, 128), (9, 13)), heads=(4, 1), layout=16, lse_base="2"),
    ),
    Trial(
        "mixed",
        Dims.FULL,
        Scenario(
            ((1, 530), (140, 300), (8, 77), (0, 0), (9, 257), (3, 2)),
            heads=(8, 2),
            layout=256,
            causal=True,
            sinks=True,
            num_splits=3,
        ),
    ),
    Trial(
        "window",
        Dims.SMALLEST,
        Scenario(((200, 450), (65, 40)), heads=(2, 2), layout=1, causal=True, window=(150, 0)),
    ),
    Trial(
        "band",
        Dims.LESS_16,
        Scenario(
            ((260, 260), (50, 10), (20, 300)),
            heads=(2, 1),
            layout="padded",
            window=(37, 21),
            alibi=True,
        ),
    ),
    Trial(
        "softcap",
        Dims.SHORT_V,
        Scenario(
            ((41, 270), (19, 19)), heads=(7, 1), layout=23, causal=True, softcap=3.0, gaps=True
        ),
    ),
    Trial(
        "every feature",
        Dims.SMALLEST,
        _every_feature(((11, 140), (10, 4)), window=(100, 3)),
    ),
    Trial("ramp", Dims.FULL, Scenario(((70, 700),), heads=(2, 1), layout="padded", ramp=True)),
    Trial(
        "poison",
        Dims.FULL,
        Scenario(((130, 130), (20, 257)), heads=(2, 1), causal=True, poison=True, gaps=True),
    ),
    Trial(
        "many tiles",
        Dims.FULL,
        Scenario(((1100, 1100), *ragged(6, 500, 900)), heads=(16, 4), causal=True),
        gpu_only=True,
    ),
    Trial(
        "many paged tiles",
        Dims.FULL,
        Scenario(ragged(8, 600, 1500), heads=(16, 2), layout=16, causal=True),
        gpu_only=True,
    ),
)

_DECODE = (
    Trial("plain", Dims.FULL, Scenario(((1, 256),), heads=(4, 1), num_splits=1)),
    Trial(
        "paged",
        Dims.FULL,
        Scenario(((1, 1300), (1, 13), (0, 5), (1, 0), (1, 129), (1, 1)), heads=(8, 2), layout=16),
    ),
    Trial(
        "causal",
        Dims.FULL,
        Scenario(
            ((2, 300), (8, 131), (5, 2), (3, 64), (7, 0), (4, 17), (6, 258), (1, 77)),
            heads=(8, 2),
            layout=256,
            causal=True,
            sinks=True,
            lse_base="2",
        ),
    ),
    Trial(
        "window",
        Dims.SMALLEST,
        Scenario(
            ((1, 900), (4, 200), (8, 30)),
            heads=(2, 2),
            layout=1,
            causal=True,
            window=(150, 0),
            sinks=True,
            num_splits=8,
        ),
    ),
    Trial(
        "band",
        Dims.LESS_16,
        Scenario(
            ((8, 260), (7, 3), (1, 300)), heads=(3, 3), layout="padded", window=(37, 2), alibi=True
        ),
    ),
    Trial(
        "softcap",
        Dims.SHORT_V,
        Scenario(
            ((3, 570), (1, 19)), heads=(14, 2), layout=23, softcap=3.0, num_splits=2, gaps=True
        ),
    ),
    Trial(
        "every feature",
        Dims.SMALLEST,
        _every_feature(((1, 400), (3, 140), (8, 4)), window=(300, 3)),
    ),
    Trial("ramp", Dims.FULL, Scenario(((1, 2100), (2, 500)), heads=(4, 1), ramp=True)),
    Trial(
        "poison",
        Dims.FULL,
        Scenario(((8, 130), (5, 513)), heads=(2, 1), layout=16, causal=True, poison=True),
    ),
    Trial(
        "many sequences",
        Dims.FULL,
        Scenario(((1, 9000), *ragged(40, 2, 1200)), heads=(32, 8), layout=16, causal=True),
        gpu_only=True,
    ),
)

TRIALS = {"prefill": _PREFILL, "decode": _DECODE}

# For the selected points, which differ from the above only in head dim and page size.
SHORT_LENGTHS = {"prefill": ((19, 70),), "decode": ((1, 70),), "sparse": ((2, 70),)}
