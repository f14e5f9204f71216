"""Spaces with the shapes and the sizes of three real libraries."""

import itertools
import random
import time
from collections import Counter
from dataclasses import replace

import pytest
from libraries import built, family, kernels, library

from kernelcut.codegen import (
    Arch,
    Axis,
    Fold,
    Implementation,
    RoundUp,
    Unsupported,
    UserError,
    generate,
)
from kernelcut.codegen.declare.option import Options
from kernelcut.codegen.plan.planning import make_plan

SM80 = Implementation("sm80", "cuda", archs=["8.0+PTX"])


def bools(*names):
    return map(Axis.of_bools, names)


def flash_attention(folder):
    """sm80 has no FP8 and always packs GQA, and a call falls up to the next built head dim."""
    dims = [
        (64, 64),
        (64, 256),
        (64, 512),
        (96, 96),
        (128, 128),
        (192, 128),
        (192, 192),
        (256, 256),
    ]
    forward = family(
        "fwd",
        Axis.of_names("dtype", ["fp16", "bf16", "e4m3"]),
        Axis.of_tuples("head_dim", dims),
        *bools("split", "paged", "softcap", "pack_gqa"),
        implementations=[SM80, Implementation("sm90", "cuda", archs=["9.0a"])],
        unsupported=[
            Unsupported("fp8", "needs Hopper", lambda p, _: p.dtype == "e4m3", on=["sm80"]),
            Unsupported("v", "needs Hopper", lambda p, _: len(set(p.head_dim)) > 1, on=["sm80"]),
        ],
        folds=[
            Fold("pack", "always packs", lambda p: replace(p, pack_gqa=True), on=["sm80"]),
            Fold(
                "implied",
                "these pack",
                lambda p: replace(p, pack_gqa=p.pack_gqa or p.split or p.paged),
            ),
            RoundUp("next", "the next built head dim serves", "head_dim"),
        ],
    )
    return library(folder, forward)


def xpu_kernels(folder):
    sycl = [Implementation("xe2", "sycl")]
    head = Axis.of_ints("head", [64, 96, 128, 192, 256, 512], default=[128])
    prefill = family(
        "prefill",
        Axis.of_names("op", ["prefill"]),
        head,
        *bools("paged", "causal", "local", "sink", "lse"),
        implementations=sycl,
    )
    decode = family(
        "decode",
        Axis.of_names("op", ["decode"]),
        head,
        Axis.of_ints("group", [8, 16]),
        Axis.of_ints("page", [16, 32, 64, 128, 256], default=[64]),
        *bools("causal", "local", "sink"),
        implementations=sycl,
    )
    return library(folder, prefill, decode)


def marlin(folder):
    """Tuples of types, groups from -1, and tile triples, in a unit for each pair of types."""
    weights = ["kU4", "kU4B8", "kU8", "kU8B128", "kFE4M3fn", "kFE2M1f", "kS4"]
    gemm = family(
        "marlin",
        Axis.of_tuples("types", itertools.product(["kFloat16", "kBFloat16", "kS8"], weights)),
        Axis.of_ints("group_blocks", [-1, 0, 1, 2, 4, 8]),
        Axis.of_ints("m_blocks", [0, 1, 2, 3, 4]),
        Axis.of_tuples("tile", [(128, 128, 256), (64, 256, 256), (64, 128, 128), (128, 64, 128)]),
        implementations=[SM80, Implementation("sm75", "cuda", archs=["7.5"])],
        unsupported=[
            Unsupported(
                "tile", "one wide tile", lambda p, _: p.tile == (64, 256, 256) and p.m_blocks < 2
            ),
            Unsupported("fp16", "Turing", lambda p, _: p.types[0] != "kFloat16", on=["sm75"]),
        ],
        unit_by=["types"],
    )
    return library(folder, gemm)


def test_flash_attention(tmp_path):
    sources = generate(
        flash_attention(tmp_path), tmp_path / "out", backends="cuda", archs="8.0;9.0"
    )
    counts = Counter(source.implementation for source in sources)
    assert counts == {"sm80": 2 * 5 * 8, "sm90": 3 * 8 * 10, None: 1}


def test_xpu_kernels(tmp_path):
    declared = xpu_kernels(tmp_path)
    assert len(kernels(generate(declared, tmp_path / "out", backends="sycl"))) == 32 + 16
    everything = generate(declared, tmp_path / "out", backends="sycl", select="op=* head=* page=*")
    assert len(kernels(everything)) == 6 * 32 + 6 * 2 * 5 * 8


def test_marlin_is_planned_within_two_seconds(tmp_path):
    start = time.process_time()
    plan = make_plan(marlin(tmp_path), Options("", ("cuda",), (Arch(7, 5), Arch(8, 0))))
    assert (len(plan.kernels), len(plan.units)) == ((21 + 7) * 6 * 18, 21 + 7)
    assert plan.estimate.cpu_seconds < len(plan.kernels)
    assert time.process_time() - start < 2


def rebuilt_after_a_miss(declared, missing, **options):
    """Checks that the command of a miss adds its point and no other, and gives the message."""
    declared = replace(declared, rebuild=lambda options: options["select"])
    before = built(declared, **options)
    message = str(before.miss([missing], options["backends"]))
    after = built(declared, **{**options, "select": message.splitlines()[-1]})
    assert set(after.requested) == {*before.requested, missing}
    return message


def test_a_miss_is_short_where_rules_have_cut_up_the_selection(tmp_path):
    declared = marlin(tmp_path)
    missing = declared.families[0].make_point(group_blocks=8)
    select = "types=kFloat16/kU4,kS8/kS4 group_blocks=-1,4"
    message = rebuilt_after_a_miss(declared, missing, backends="cuda", archs="8.0", select=select)
    assert "types=kFloat16/kU4,kS8/kS4 group_blocks=-1,4 m_blocks=* tile=*; " in message


def test_a_miss_is_short_where_no_few_terms_cover_the_selection(tmp_path):
    declared = xpu_kernels(tmp_path)
    missing, *points = random.Random(0).sample(list(declared.families[1].points()), 67)
    select = declared.selector(points)
    message = rebuilt_after_a_miss(declared, missing, backends="sycl", select=select)
    assert len(select) > 2500 and len(message) < 800
    with pytest.raises(UserError, match="is damaged"):
        built(declared, backends="sycl", select=message.splitlines()[-1][:-120])
