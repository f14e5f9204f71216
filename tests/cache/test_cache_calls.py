"""reshape_and_cache on random shapes, in graphs and on bad arguments."""

import pytest
import torch

from kernelcut import _C, reshape_and_cache
from kernelcut._ops.cache import verify
from kernelcut._runtime.routing import Router, routed
from kernelcut._runtime.switches import Switches


@pytest.fixture
def call(device):
    key, value = torch.randn(2, 3, 2, 16).to(device, torch.bfloat16)
    key_cache, value_cache = torch.zeros(2, 2, 4, 2, 16, dtype=torch.uint8, device=device)
    return {
        "key": key,
        "value": value,
        "key_cache": key_cache,
        "value_cache": value_cache,
        "slot_mapping": torch.tensor([7, 0, 2], device=device),
        "kv_cache_dtype": "fp8",
        "k_scale": torch.tensor(0.5, device=device),
        "v_scale": torch.tensor([0.25, 2], device=device),
    }


def written_by(write, call):
    """Both caches after a write to copies of them, which are views of one tensor."""
    caches = torch.stack([call["key_cache"], call["value_cache"]])
    write(**call | {"key_cache": caches[0], "value_cache": caches[1]})
    return caches


def test_random_calls_match_the_reference(device):
    for seed in range(1000, 1120):
        case = verify.random_case(seed)
        assert not verify.faults(case, device), case


@pytest.mark.filterwarnings("ignore:kernelcut. the slow reference")
def test_the_reference_serves_when_the_kernel_is_disabled(call):
    wanted = written_by(reshape_and_cache, call)
    with routed(Router(switches=Switches(disable="op=cache", fallback=True))):
        assert torch.equal(written_by(reshape_and_cache, call), wanted)
    assert _C.last_kernels() == []


def test_many_tokens_are_all_written(device):
    key = torch.randn(1001, 2, 128, device=device)
    cache, slots = key.new_zeros(143, 7, 2, 128), torch.randperm(1001, device=device)
    reshape_and_cache(key, None, cache, None, slots)
    assert torch.equal(cache.flatten(0, 1)[slots], key)


def test_no_tokens_write_nothing(call):
    assert not written_by(
        reshape_and_cache, call | {"slot_mapping": call["slot_mapping"][:0]}
    ).any()


@pytest.mark.parametrize("slot", [8, 2**31, 2**32 + 1, 2**63 - 1])
def test_a_slot_past_the_cache_is_named_and_nothing_is_written(call, slot, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    call["slot_mapping"][1] = slot
    with pytest.raises(ValueError, match=rf"slot_mapping\[1\] = {slot}"):
        reshape_and_cache(**call)
    assert not call["key_cache"].any()


@pytest.mark.parametrize("slot", [8, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)])
def test_a_gpu_skips_a_slot_outside_the_cache(gpu, call, slot):
    call["slot_mapping"][1] = -1
    wanted = written_by(reshape_and_cache, call)
    call["slot_mapping"][1] = slot
    assert torch.equal(written_by(reshape_and_cache, call), wanted)


def test_the_op_passes_opcheck(call):
    e4m3 = 1  # the place of "fp8" among the names
    keys = call["key"], None, call["key_cache"], None
    arguments = (*keys, call["slot_mapping"], e4m3, call["k_scale"], None, None, None)
    report = torch.library.opcheck(torch.ops.kernelcut.reshape_and_cache, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_the_call_compiles_into_one_graph(call):
    compiled = torch.compile(reshape_and_cache, backend="aot_eager", fullgraph=True)
    assert torch.equal(written_by(compiled, call), written_by(reshape_and_cache, call))


def test_inductor_copies_neither_of_two_caches_in_one_tensor(call, monkeypatch):
    written, write = [], _C.cache_write

    def noting(router, arguments):
        caches = arguments["key_cache"], arguments["value_cache"]
        written.extend(cache.data_ptr() for cache in caches if cache is not None)
        return write(router, arguments)

    monkeypatch.setattr(_C, "cache_write", noting)
    torch.compiler.reset()
    torch.compile(reshape_and_cache, fullgraph=True)(**call)
    assert written == [call["key_cache"].data_ptr(), call["value_cache"].data_ptr()]


@pytest.mark.parametrize("name", ["key", "value", "k_scale", "v_scale"])
def test_a_compiled_call_names_the_bad_argument(call, name):
    torch.compiler.reset()
    compiled = torch.compile(reshape_and_cache, backend="aot_eager", fullgraph=True)
    with pytest.raises(TypeError, match=f"^{name} must"):
        compiled(**call | {name: call[name].long()})


def test_a_graph_replays_on_new_slots_and_scales(gpu, call):
    written_by(reshape_and_cache, call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        caches = written_by(reshape_and_cache, call)
    call["slot_mapping"].sub_(1)
    call["k_scale"].fill_(3)
    graph.replay()
    assert torch.equal(caches, written_by(reshape_and_cache, call))


MISTAKES = [
    ("key", lambda x: x[0], ValueError),
    ("key", lambda x: x.double(), TypeError),
    ("key", lambda x: x.to(torch.float8_e5m2), TypeError),
    ("key", lambda x: x.clone().requires_grad_(), ValueError),
    ("value", lambda x: x[:2], ValueError),
    ("value", lambda x: x.half(), TypeError),
    ("value", lambda x: x.repeat(1, 1, 2)[..., ::2], ValueError),
    ("value", lambda x: None, ValueError),
    ("key_cache", lambda x: x[0], ValueError),
    ("key_cache", lambda x: x.transpose(1, 2), ValueError),
    ("key_cache", lambda x: x[:1].expand_as(x), ValueError),
    ("key_cache", lambda x: None, TypeError),
    ("value_cache", lambda x: x[:1], ValueError),
    ("slot_mapping", lambda x: x.float(), TypeError),
    ("slot_mapping", lambda x: x.repeat(2), ValueError),
    ("slot_mapping", lambda x: x[None], ValueError),
    ("kv_cache_dtype", lambda _: "auto", TypeError),
    ("kv_cache_dtype", lambda _: "bfloat16", TypeError),
    ("kv_cache_dtype", lambda _: "int4", ValueError),
    ("k_scale", lambda _: None, ValueError),
    ("k_scale", lambda _: 0.5, TypeError),
    ("v_scale", lambda x: x.repeat(2), ValueError),
    ("v_scale", lambda x: x[:0], ValueError),
    ("v_scale", lambda x: x.int(), TypeError),
]


@pytest.mark.parametrize(("name", "spoil", "error"), MISTAKES)
def test_a_bad_argument_is_named_and_nothing_is_written(call, name, spoil, error):
    with pytest.raises(error, match=f"^{name} "):
        reshape_and_cache(**call | {name: spoil(call[name])})
    assert not call["key_cache"].any()


def test_a_cache_must_hold_the_named_dtype(call):
    with pytest.raises(TypeError, match=r"^kv_cache_dtype .*e5m2"):
        reshape_and_cache(**call | {"key_cache": call["key_cache"].view(torch.float8_e5m2)})


def test_one_cache_cannot_take_both_keys_and_values(call):
    with pytest.raises(ValueError, match=r"^value_cache must not share"):
        reshape_and_cache(**call | {"value_cache": call["key_cache"]})
