"""Spaces with the shapes and the sizes of three real libraries."""

import itertools
import time
from collections import Counter
from dataclasses import replace

from libraries import family, kernels, library

from kernelcut.codegen import Arch, Axis, Fold, Implementation, RoundUp, Unsupported, generate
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
