"""Gradients, tangents and lazily negated views, in every op."""

import pytest
import torch
from op_samples import SAMPLES, assert_same_results, make_sample
from torch.autograd import forward_ad

CACHE_WRITES = [name for name in SAMPLES if name.endswith("write")]
HAVE_NO_FLOAT_RESULT = [name for name in SAMPLES if name.endswith(("gather", "indexer", "top-k"))]


def float_inputs(sample):
    return [
        name
        for name, value in sample.arguments.items()
        if name not in sample.written
        and isinstance(value, torch.Tensor)
        and value.dtype in (torch.float32, torch.bfloat16)
    ]


def assert_runs_and_backward_raises(sample, name, function=None):
    wanted = sample.results()
    plain = sample.arguments[name]
    watched = sample.arguments[name] = plain.detach().requires_grad_()
    results = sample.results(function)
    sample.arguments[name] = plain
    assert_same_results([each.detach() for each in results], wanted)
    with pytest.raises(RuntimeError, match="kernelcut has no backward pass"):
        torch.autograd.grad(results[0].sum(), watched)


@pytest.mark.parametrize(
    "name", [name for name in SAMPLES if name not in CACHE_WRITES + HAVE_NO_FLOAT_RESULT]
)
def test_a_call_runs_and_a_backward_pass_raises(device, name):
    sample = make_sample(name, device)
    for argument in float_inputs(sample):
        assert_runs_and_backward_raises(sample, argument)


@pytest.mark.parametrize(
    ("name", "argument", "backend"),
    [
        ("paged attention", "s_aux", "aot_eager"),
        ("packed attention", "v", "aot_eager"),
        ("merge pair", "suffix_lse", "aot_eager"),
        pytest.param("append", "k", "inductor", marks=pytest.mark.slow),
    ],
)
def test_so_does_a_compiled_one(device, name, argument, backend):
    sample = make_sample(name, device)
    torch.compiler.reset()
    compiled = torch.compile(sample.function, fullgraph=True, backend=backend)
    assert_runs_and_backward_raises(sample, argument, compiled)


def test_indices_need_no_gradient(device):
    sample = make_sample("indexer", device)
    wanted = sample.results()[0].sort().values
    sample.arguments["weights"].requires_grad_()
    assert torch.equal(sample.results()[0].sort().values, wanted)


@pytest.mark.parametrize("name", CACHE_WRITES)
def test_a_cache_refuses_to_cut_a_gradient_off(device, name):
    sample = make_sample(name, device)
    sample.arguments[float_inputs(sample)[0]].requires_grad_()
    with pytest.raises(ValueError, match="requires a gradient, but kernelcut has no backward"):
        sample.results()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_tangent_is_refused(sample, needs_gradient):
    for name in float_inputs(sample):
        plain = sample.arguments[name]
        with forward_ad.dual_level():
            primal = plain.clone().requires_grad_(needs_gradient)
            sample.arguments[name] = forward_ad.make_dual(primal, torch.ones_like(plain))
            with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                sample.results()
        sample.arguments[name] = plain


def test_a_call_with_no_tangent_runs_beside_forward_mode(device):
    sample = make_sample("append", device)
    wanted = sample.results()
    with forward_ad.dual_level():
        assert_same_results(sample.results(), wanted)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in HAVE_NO_FLOAT_RESULT])
def test_lazily_negated_views_keep_their_sign(device, name):
    sample = make_sample(name, device)
    wanted = sample.results()
    for each in float_inputs(sample):
        sample.arguments[each] = torch._neg_view(-sample.arguments[each])
    for got, expected in zip(sample.results(), wanted, strict=True):
        # A v that was a view of k is one no longer, and may meet another kernel.
        torch.testing.assert_close(got.float(), expected.float(), atol=2**-6, rtol=2**-6)


def test_a_lazily_negated_view_is_not_written(device):
    sample = make_sample("packed attention", device)
    with pytest.raises(ValueError, match="out must not be a lazily negated view"):
        sample.function(**sample.arguments | {"out": torch._neg_view(sample.arguments["out"])})
