"""Tracers, autograd, threads, forks and overlapping views."""

import itertools
import math
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from op_samples import assert_same_results
from tensors import ints
from torch.fx.experimental.proxy_tensor import make_fx

import kernelcut


def attend(q, k, v, offsets, **options):
    return kernelcut.flash_attn_varlen_func(q, k, v, 40, offsets, 40, offsets, **options)


def inputs(device, offsets=(0, 40), tokens=40):
    qkv = torch.randn(3, tokens, 2, 128, dtype=torch.bfloat16, device=device)
    return (*(each.clone() for each in qkv), ints(list(offsets), device))


def jit_trace(function, example):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(function, example, check_trace=False)


TRACERS = {
    "make_fx": lambda function, example: make_fx(function)(*example),
    "before dispatch": lambda function, example: make_fx(function, pre_dispatch=True)(*example),
    "symbolic": lambda function, example: make_fx(function, tracing_mode="symbolic")(*example),
    "jit": jit_trace,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_function_keeps_its_attention(device, tracer):
    def step(q, k, v, offsets):
        return 2 * attend(q, k, v, offsets, causal=True)

    traced, fresh = TRACERS[tracer](step, inputs(device)), inputs(device)
    assert torch.equal(traced(*fresh), step(*fresh))


def test_make_fx_records_every_op(sample):
    names = [name for name, value in sample.arguments.items() if isinstance(value, torch.Tensor)]

    def replaying(**arguments):
        def function(*tensors):
            return sample.function(**arguments | dict(zip(names, tensors, strict=True)))

        graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)
        tensors = [arguments[name] for name in names]
        traced = graph(*tensors)
        assert "torch.ops.kernelcut." in traced.code
        return traced(*tensors)

    assert_same_results(sample.results(replaying), sample.results())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("offsets", [(0, 40), (5, 6, 9), (7,)])
def test_the_padding_rows_of_a_new_output_are_zeros(device, offsets, compiled):
    given = inputs(device, offsets, tokens=64)
    torch.compiler.reset()
    call = torch.compile(attend, fullgraph=True, backend="aot_eager", disable=not compiled)
    for _ in range(2):
        [torch.full_like(given[0], math.nan) for _ in range(4)]  # leaves NaN in freed memory
        out, lse = call(*given, return_softmax_lse=True)
    for padding in slice(offsets[0]), slice(offsets[-1], None):
        assert not out[padding].any()
        assert (lse[:, padding] == -math.inf).all()


def write_out(saved, device):
    attend(*inputs(device), out=saved)


def write_cache(saved, device):
    kernelcut.reshape_and_cache(inputs(device)[0], None, saved[None], None, ints([3], device))


def write_merged(saved, device):
    side = inputs(device)[0], torch.zeros(2, 40, device=device)
    kernelcut.merge_attn_states(saved, *side, *side)


def append(saved, device):
    q, k, v, _ = (each[None, :1] for each in inputs(device))
    kernelcut.compat.flash_attn_with_kvcache(
        q, saved[None], saved[None].clone(), k, v, cache_seqlens=3
    )


@pytest.mark.parametrize("write", [write_out, write_cache, write_merged, append])
def test_autograd_learns_of_a_write_to_what_it_saved(device, write):
    saved = inputs(device)[0]
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    write(saved, device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_shifted_view_of_an_input_is_refused(device):
    rows, lse = inputs(device, tokens=41)[0], torch.zeros(2, 40, device=device)
    _, k, v, offsets = inputs(device)
    with pytest.raises(ValueError, match="output must be prefix_output itself, or share no memory"):
        kernelcut.merge_attn_states(rows[1:], rows[:-1], lse, k, lse)
    with pytest.raises(ValueError, match="out must not share memory with q, k or v"):
        attend(rows[:-1], k, v, offsets, out=rows[1:])


def test_views_are_refused_exactly_when_they_overlap():
    rng, verdicts = random.Random(0), set()
    memory, lse = torch.zeros(200), torch.zeros(2, 3)

    def view():
        steps = rng.randint(1, 24), rng.randint(1, 24), 1
        rows = memory.as_strided((3, 2, 3), steps, rng.randint(0, 40))
        places = itertools.product(*map(range, rows.shape))
        return rows, [rows.storage_offset() + np.dot(place, steps) for place in places]

    for _ in range(1000):
        (out, written), (side, read) = view(), view()
        is_safe = len(set(written)) == len(written) and (
            written == read or not {*written} & {*read}
        )
        try:
            kernelcut.merge_attn_states(out, side, lse, side, lse)
        except ValueError:
            assert not is_safe
        else:
            assert is_safe
        verdicts.add(is_safe)
    assert verdicts == {False, True}


def test_one_backend_context_may_be_entered_twice():
    on_the_cpu = kernelcut.use_backend("cpu")
    for _ in range(2):
        with on_the_cpu, on_the_cpu:
            assert (
                "asks for the cpu"
                in kernelcut.supports(q="bf16", head_dim=64, device="cuda").reason
            )
    assert "asks for" not in kernelcut.supports(q="bf16", head_dim=64, device="cuda").reason


def test_first_calls_from_threads_and_after_a_fork():
    subprocess.run([sys.executable, Path(__file__).with_name("first_calls.py")], check=True)
