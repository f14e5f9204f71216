"""Small trials for the forms of arguments, and for the edges of pages, tiles and splits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from kernelcut._ops.attention.verify import edits
from kernelcut._ops.attention.verify.calls import Scenario
from kernelcut._ops.attention.verify.trials import Dims, Edit, Lengths, Trial

WINDOWS = ((0, 0), (0, -1), (-1, 0), (-1, 5), (5, -1), (-1, -1))

SMALL: dict[str, Lengths] = {
    "prefill": ((19, 40), (12, 77), (9, 9)),
    "decode": ((1, 40), (3, 77), (8, 9)),
}


def _trial(name: str, scenario: Scenario, *changes: Edit) -> Trial:
    return Trial(name, Dims.FULL, scenario, edits=changes)


def _keys(op: str, *counts: int) -> Lengths:
    queries = (9, 16, 17) if op == "prefill" else (1, 1, 2)
    return tuple((queries[index % 3], keys) for index, keys in enumerate(counts))


def in_each_layout(op: str) -> Iterator[Trial]:
    """These are made in every manner. Each spans several tiles, so that whole ones are loaded."""
    lengths = ((70, 290), (9, 33)) if op == "prefill" else ((1, 290), (2, 33))
    usual = Scenario(lengths, causal=True)
    for name, scenario in {
        "packed": usual,
        "padded": replace(usual, layout="padded", alibi=True),
        "small pages": replace(usual, layout=16),
        "large pages": replace(usual, layout=128, causal=False),
    }.items():
        yield Trial(name, Dims.FULL, scenario, manners="all")


def boundaries(op: str) -> Iterator[Trial]:
    def paged(page_size: int, *counts: int) -> Scenario:
        return Scenario(_keys(op, *counts), heads=(2, 1), layout=page_size)

    yield _trial("full last pages", paged(16, 16, 32, 48, 96, 256), edits.trim_table)
    yield _trial("a key either side of a page", replace(paged(64, 63, 65, 64, 129), causal=True))
    yield _trial("whole splits", replace(paged(32, 512, 127, 384), num_splits=4))
    yield _trial("more splits than tiles", replace(paged(128, 257, 128), num_splits=100))
    yield _trial("shared pages", paged(16, 90, 32, 41), edits.share_two_pages)
    sliding = replace(paged(16, 200, 96), causal=True, window=(63, 0))
    yield _trial("freed pages", sliding, edits.free_keys_before_window)
    counted = Scenario(_keys(op, 4001), heads=(1, 1), layout=16, causal=True)
    yield _trial("equal scores", counted, edits.zero_queries)
    if op == "prefill":
        whole_tiles = Scenario(((64, 64), (192, 192), (63, 128)), heads=(1, 1), causal=True)
        yield _trial("whole tiles of rows", whole_tiles)


def argument_forms(op: str, quantised: bool) -> Iterator[Trial]:
    small = Scenario(SMALL[op])
    for window in WINDOWS:
        yield _trial("window", replace(small, lengths=SMALL[op][1:], window=window))
    yield _trial("causal, in a wider window", replace(small, causal=True, window=(20, 7)))
    yield _trial("offsets that start late", small, edits.drop_first_sequence)
    loose = edits.setting(max_seqlen_q=8 if op == "decode" else 4096, max_seqlen_k=1 << 20)
    yield _trial("loose bounds", replace(small, layout=16, scale=-0.1), loose)
    yield _trial("idle descales", small, edits.add_idle_descales)
    by_head = edits.reshaping(alibi_slopes=edits.TABLE_FORMS["[heads]"], s_aux=Tensor.float)
    yield _trial("slopes by head", replace(small, alibi=True, sinks=True), by_head)
    yield _trial("sinks by sequence", small, edits.sinks_by_sequence)
    if quantised:
        yield from descale_forms(replace(small, layout=16))


def descale_forms(scenario: Scenario) -> Iterator[Trial]:
    """Each descale takes each form in turn, and never the same as another."""
    names = list(edits.TABLE_FORMS)
    for turn in range(len(names)):
        chosen = {each: names[(turn + at) % len(names)] for at, each in enumerate(edits.DESCALES)}
        forms = {descale: edits.TABLE_FORMS[name] for descale, name in chosen.items()}
        words = ", ".join(f"{descale} {name}" for descale, name in chosen.items())
        yield _trial(words, scenario, edits.reshaping(**forms))
