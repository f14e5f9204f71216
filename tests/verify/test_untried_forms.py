"""verify fails when an argument has no trial, and says so when the machine does not allow one."""

import functools
import inspect
import mmap
from dataclasses import replace

import pytest
import torch

import kernelcut
from kernelcut._ops.attention.verify import checks
from kernelcut._ops.cache import verify as cache
from kernelcut._verify import coverage, far_offsets
from kernelcut.codegen.declare.family import Limit
from kernelcut.codegen.families.arguments import FLAG, basic

DECODE = "decode_cpu_bf16_bf16_bf16_d64"


def outcome_of(name):
    (kernel,) = (each for each in coverage.choose_kernels() if each.name == name)
    return coverage.check_kernel(kernel, "cpu")


def with_new_argument(function):
    wider = functools.wraps(function)(lambda **call: function(**call))
    signature = inspect.signature(function)
    novelty = inspect.Parameter("novelty", inspect.Parameter.KEYWORD_ONLY, default=False)
    wider.__signature__ = signature.replace(parameters=[*signature.parameters.values(), novelty])
    return wider


def test_a_new_argument_of_attention_needs_a_trial(monkeypatch):
    listed = (*checks.ATTENTION.arguments, basic("novelty", FLAG))
    monkeypatch.setattr(checks, "ATTENTION", replace(checks.ATTENTION, arguments=listed))
    wider = with_new_argument(kernelcut.flash_attn_varlen_func)
    monkeypatch.setattr(kernelcut, "flash_attn_varlen_func", wider)
    assert outcome_of(DECODE).problems == [
        "no trial calls flash_attn_varlen_func with novelty given"
    ]


def test_a_new_argument_of_another_op_needs_a_trial(monkeypatch):
    monkeypatch.setattr(cache, "reshape_and_cache", with_new_argument(cache.reshape_and_cache))
    assert outcome_of("cache_cpu").problems == [
        "no trial calls reshape_and_cache with novelty given"
    ]


def test_a_rule_that_bars_what_the_record_accepts_is_a_failure(monkeypatch):
    rule = Limit("no-sinks", "planted", ("cpu",), lambda _, features: "s_aux" in features)
    monkeypatch.setattr(checks.FAMILY, "limits", (*checks.FAMILY.limits, rule))
    assert "with s_aux given" in "".join(outcome_of(DECODE).problems)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_far_copies_are_equal_and_reach_past_32_bits(dtype):
    tensors = [torch.randint(100, (rows, 3, 16)).to(dtype) for rows in (2, 50)]
    for axis in (0, -2):
        for tensor, copy in zip(tensors, far_offsets.spread(tensors, axis), strict=True):
            assert torch.equal(copy, tensor)
            assert copy.stride(axis) * (copy.size(axis) - 1) > 1 << 32


def test_a_lack_of_memory_is_reported(monkeypatch):
    def refuse(*arguments):
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)
    outcome = outcome_of("merge_cpu")
    assert outcome.status == "passed"
    assert outcome.untried == [
        "memory did not allow the trials of large offsets (Cannot allocate memory)"
    ]
