"""What a kernel's record says is all that the router knows of it."""

from dataclasses import replace

import pytest

from kernelcut.codegen import Implementation
from kernelcut.codegen.families import attention, sparse
from kernelcut.codegen.families.attention.family import Attention
from kernelcut.codegen.families.records import Record


def first_to_serve(family, features, **values):
    point = family.make_point(**values, head_dim="576/512")
    variants = family.variants(family.fold(point), "sm90")
    return next(v for v in variants if not family.limit(point, "sm90", frozenset(features), v))


@pytest.mark.parametrize(
    ("op", "kv", "features", "variant"),
    [
        ("decode", "bf16", ["few_rows"], "mla"),
        ("prefill", "bf16", [], "mla"),
        ("decode", "e4m3", [], "mla_transposed"),
        ("decode", "e4m3", ["few_rows"], "mla_few_rows"),
        ("decode", "e4m3", ["few_rows", "num_splits"], "mla_transposed"),
        ("prefill", "e4m3", ["few_rows"], "mla_transposed"),
        ("prefill", "bf16", ["attn_mask"], ""),
        ("decode", "int8", ["few_rows"], ""),
        ("sparse", "bf16", [], "mla"),
        ("sparse", "bf16", ["few_rows", "num_splits"], "mla_few_rows"),
        ("sparse", "e4m3", [], "mla_transposed"),
    ],
    ids=str,
)
def test_the_router_names_each_mla_kernel(op, kv, features, variant):
    family = sparse.FAMILY if op == "sparse" else attention.FAMILY
    assert first_to_serve(family, features, op=op, q="bf16", kv=kv) == variant


@pytest.mark.parametrize(
    ("head_dim", "features", "rule"),
    [
        ("128/64", {"q_v"}, "q-v-wide-only"),
        ("576/256", {"q_v"}, "q-v-rope-dim"),
        ("576/512", {"q_v", "token_scales"}, "one-kind-of-scale"),
        ("128", {"softcap"}, "feature-not-accepted"),
    ],
)
def test_a_new_implementation_refuses_what_its_record_does_not_list(head_dim, features, rule):
    record = Record(Implementation("new", "cuda"), "new.cuh", "attend", {"q_v", "token_scales"})
    free = replace(record, implementation=Implementation("free", "cuda"))

    class WithMore(Attention):
        records = (record, replace(free, beyond=attention.FAMILY.usual_limits()))

    family = WithMore()
    point = family.make_point(op="decode", q="bf16", head_dim=head_dim)
    assert family.limit(point, "new", frozenset(features)).name == rule
    assert (family.limit(point, "free", frozenset(features)) is None) == ("q_v" in features)
