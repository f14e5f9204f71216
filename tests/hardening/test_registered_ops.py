"""Every op is registered with torch.library, and works in a compiled graph."""

import importlib
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from op_samples import SAMPLES, assert_same_results, make_sample
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import kernelcut
from kernelcut._ops import registration

# Nothing has loaded the op's module when the compiler meets its name.
FIRST_CALL_IS_COMPILED = """
import torch, kernelcut
q = torch.ones(1, 1, 1, 128, dtype=torch.bfloat16)
def step(cache):
    return kernelcut.compat.flash_attn_with_kvcache(q, cache[0], cache[1], q, q, cache_seqlens=1)
cache = torch.zeros(2, 1, 8, 1, 128, dtype=torch.bfloat16)
torch.compile(step, fullgraph=True, backend="aot_eager")(cache)
print(cache.sum().item())
"""


class OpCalls(TorchDispatchMode):
    """Lists the calls of kernelcut's ops, and stands in zeros for their results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "kernelcut":
            return op(*args, **kwargs or {})
        self.calls.append((op, args, kwargs))
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            shapes = op(*args, **kwargs or {})
        return tree_map_only(
            torch.Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype, device=t.device), shapes
        )


def op_calls(sample):
    seen = OpCalls()

    def backend(graph, example_inputs):
        def run(*inputs):
            with seen:
                return graph(*inputs)

        return run

    torch.compiler.reset()
    torch.compile(sample.function, fullgraph=True, backend=backend)(**sample.arguments)
    return seen.calls


def test_every_registered_op_has_a_sample():
    for module in pkgutil.iter_modules(kernelcut.__path__, "kernelcut."):
        if module.name not in ("kernelcut.__main__", "kernelcut.libkernelcut_sycl"):
            importlib.import_module(module.name)  # registers its ops
    calls = [call for name in SAMPLES for call in op_calls(make_sample(name, "cpu"))]
    assert {op.name() for op, _, _ in calls} == {
        f"kernelcut::{name}" for name in registration.NAMES
    }


# opcheck copies each argument by itself, and that sample's k and v must be one tensor.
@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "sparse slots"])
def test_opcheck(device, name, monkeypatch):
    # opcheck looks for writes with torch.allclose, which takes no FP8.
    allclose = torch.allclose
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **how: allclose(a.double(), b.double(), **how)
    )
    calls = op_calls(make_sample(name, device))
    assert calls
    for op, args, kwargs in calls:
        op(*args, **kwargs or {})  # opcheck would wrap the error of a kernel that is not built
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_whole_graph_gives_the_bits_of_an_eager_call(sample, dynamic):
    wanted = sample.results()
    torch.compiler.reset()
    compiled = torch.compile(sample.function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_same_results(sample.results(compiled), wanted)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("left padded", {"softmax_scale": 1 / np.sqrt(32), "num_splits": np.int64(1)}),
        ("left padded", {"softcap": torch.tensor(3.0)}),
        ("left padded", {"k_descale": 1.0, "v_descale": 1.0}),
        ("merge pair", {"prefill_tokens_with_context": np.int64(3)}),
        ("merge term", {"cp_rank": np.int64(1)}),
        ("indexer", {"topk": np.int64(16)}),
        ("paged logits", {"max_context_len": np.int64(128)}),
    ],
)
def test_a_graph_takes_the_numbers_that_an_eager_call_takes(device, name, options):
    sample = make_sample(name, device)
    sample.arguments |= options
    wanted = sample.results()
    torch.compiler.reset()
    assert_same_results(sample.results(torch.compile(sample.function, backend="aot_eager")), wanted)


@pytest.mark.slow
def test_inductor_compiles_them_all_in_one_graph(device):
    samples = [make_sample(name, device) for name in SAMPLES]
    wanted = [result for sample in samples for result in sample.results()]
    torch.compiler.reset()
    compiled = torch.compile(
        lambda: [r for each in samples for r in each.results()], fullgraph=True
    )
    assert_same_results(compiled(), wanted)


@pytest.mark.slow
def test_inductor_keeps_a_written_clone_of_part_of_an_input():
    """Each result leaves most of what is written as it was, so the wrong part would show."""
    new, slot = -torch.ones(1, 1, 128), torch.tensor([5])

    def step(pool, bytes_pool):
        whole, (k, v), index_keys = pool[1, 0].clone(), pool[2].clone(), bytes_pool[1].clone()
        kernelcut.reshape_and_cache(new, None, whole, None, slot)
        kernelcut.reshape_and_cache(new, new, k, v, slot)
        kernelcut.indexer_k_quant_and_cache(new, index_keys, slot)
        return [whole, k, v, index_keys]

    pools = torch.randn(3, 2, 2, 4, 1, 128), torch.randint(256, (2, 2, 4, 132)).byte()
    wanted = step(*pools)
    torch.compiler.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        assert_same_results(torch.compile(step, fullgraph=True)(*pools), wanted)


def test_a_compiled_cache_write_refuses_a_tensor_that_needs_a_gradient(device):
    sample = make_sample("cache write", device)
    sample.arguments["key"].requires_grad_()
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="requires a gradient, but kernelcut has no backward"):
        sample.results(torch.compile(sample.function, fullgraph=True, backend="aot_eager"))


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    if not kernelcut.supports(op="decode", q="bf16", head_dim=128, device="cpu"):
        pytest.skip("needs a CPU kernel")
    assert subprocess.check_output([sys.executable, "-c", FIRST_CALL_IS_COMPILED]) == b"256.0\n"
