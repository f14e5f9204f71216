"""The merge calls on random shapes, in graphs and on bad arguments."""

import pytest
import torch
from merge_helpers import merged, random_state
from tensors import assert_identical

from kernelcut import _C, AttentionState, merge_attn_states, merge_states
from kernelcut._ops.merge import verify
from kernelcut._runtime.routing import Router, routed
from kernelcut._runtime.switches import Switches
from kernelcut.distributed import correct_attn_out


def test_random_calls_match_the_reference(device):
    for seed in range(1000, 1120):
        case = verify.random_case(seed)
        assert not verify.faults(case, device), case


@pytest.mark.filterwarnings("ignore:kernelcut. the slow reference")
def test_the_reference_serves_when_the_kernel_is_disabled():
    with routed(Router(switches=Switches(disable="op=merge", fallback=True))):
        for seed in range(20):
            assert not verify.faults(verify.random_case(seed), "cpu")
            assert _C.last_kernels() == []


def test_the_reference_tells_a_wrong_base(device, monkeypatch):
    monkeypatch.setattr(
        verify, "merge_states", lambda v, s, lse_base: merge_states(v, s, lse_base="2")
    )
    case = verify.Case("stack", "bf16", (3, 9, 2, 16), "e", ("dense",))
    assert verify.faults(case, device)[0].startswith("out[")


def test_threads_give_the_same_result_as_one_token_at_a_time(device):
    prefix, suffix = random_state(device, 301, 8, 128), random_state(device, 301, 8, 128)
    out, lse = merged(prefix, suffix)
    for token in 0, 150, 300:
        one = slice(token, token + 1)
        sides = ((side[0][one], side[1][:, one]) for side in (prefix, suffix))
        assert_identical(merged(*sides), (out[one], lse[:, one]))


def test_the_ops_pass_opcheck(device):
    (out, lse), other = random_state(device), random_state(device)
    lses = torch.stack([lse.T, other[1].T])
    calls = {
        "merge_attn_states": (out.clone(), out, lse, *other, lse.clone(), 3, None, "e"),
        "merge_states": (torch.stack([out, other[0]], 1), lses.movedim(0, 1), "2"),
        "correct_attn_out": (out, lses, 1, "e"),
    }
    for name, arguments in calls.items():
        report = torch.library.opcheck(getattr(torch.ops.kernelcut, name), arguments)
        assert set(report.values()) == {"SUCCESS"}


def every_call(out, lse, other_out, other_lse):
    ours = AttentionState.from_flash_attn(out, lse)
    theirs = AttentionState.from_flashinfer(other_out, other_lse.T)
    two, three = ours.merge(theirs), theirs.merge(ours, ours)
    term = correct_attn_out(out.clone(), torch.stack([lse.T, other_lse.T]), 0)
    return two.out, two.lse, three.out, three.lse, *term


def test_the_calls_compile_into_one_graph(device):
    compiled = torch.compile(every_call, backend="aot_eager", fullgraph=True)
    tensors = *random_state(device), *random_state(device)
    assert_identical(compiled(*tensors), every_call(*tensors))


def test_a_graph_replays_on_new_values(gpu):
    tensors = *random_state(gpu), *random_state(gpu)
    every_call(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = every_call(*tensors)
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    assert_identical(results, every_call(*tensors))


FP8 = torch.float8_e4m3fn
MISTAKES = [
    ("prefix_output", lambda x: x[0], ValueError),
    ("prefix_output", lambda x: x.to(FP8), TypeError),
    ("prefix_output", lambda x: x.double(), TypeError),
    ("suffix_output", lambda x: x[:4], ValueError),
    ("suffix_output", lambda x: x.half(), TypeError),
    ("suffix_output", lambda x: x.repeat(1, 1, 2)[..., ::2], ValueError),
    ("prefix_lse", lambda x: x.T, ValueError),
    ("suffix_lse", lambda x: x.half(), TypeError),
    ("suffix_lse", lambda x: None, TypeError),
    ("output", lambda x: x.float(), TypeError),
    ("output", lambda x: x[..., :8], ValueError),
    ("output", lambda x: x[:1].expand_as(x), ValueError),
    ("output_lse", lambda x: x[:, :4], ValueError),
    ("output_lse", lambda x: x[:1].expand_as(x), ValueError),
    ("prefill_tokens_with_context", lambda _: -1, ValueError),
    ("prefill_tokens_with_context", lambda _: 1.5, TypeError),
    ("lse_base", lambda _: 2, ValueError),
]


@pytest.fixture
def call(device):
    names = "output", "output_lse", "prefix_output", "prefix_lse", "suffix_output", "suffix_lse"
    return dict(zip(names, (x for _ in range(3) for x in random_state(device)), strict=True))


@pytest.mark.parametrize(("name", "spoil", "error"), MISTAKES)
def test_a_bad_argument_is_named_and_nothing_is_written(call, name, spoil, error):
    before = call["output"].clone()
    with pytest.raises(error, match=f"^{name} "):
        merge_attn_states(**call | {name: spoil(call.get(name))})
    assert_identical(call["output"], before)


def test_output_scale_goes_with_an_fp8_output(call):
    scale, fp8 = call["output_lse"].new_ones(2), {"output": call["output"].to(FP8)}
    with pytest.raises(ValueError, match=r"^output must be FP8"):
        merge_attn_states(**call, output_scale=scale[0])
    for bad in None, scale, scale[:0], scale[0].half(), 1.0:
        with pytest.raises((TypeError, ValueError), match=r"^output_scale must"):
            merge_attn_states(**call | fp8, output_scale=bad)


def test_a_result_may_not_overwrite_other_elements_of_an_input(call):
    transposed = call["prefix_output"].view(3, 5, 16).transpose(0, 1)
    with pytest.raises(ValueError, match=r"^output must be prefix_output itself"):
        merge_attn_states(**call | {"output": transposed})
    with pytest.raises(ValueError, match=r"^output_lse must be suffix_lse itself"):
        merge_attn_states(**call | {"output_lse": call["suffix_lse"].view(5, 3).T})


def test_stacks_must_agree(device):
    v, s = torch.zeros(5, 2, 3, 16, device=device), torch.zeros(5, 2, 3, device=device)
    for name, mistake in [
        ("v", lambda: merge_states(v[0], s, lse_base="e")),
        ("s", lambda: merge_states(v, s[:, :1], lse_base="e")),
        ("lses", lambda: correct_attn_out(v[:, 0], s, 0)),
        ("cp_rank", lambda: correct_attn_out(v[:, 0], s.movedim(1, 0), 2)),
        ("cp_rank", lambda: correct_attn_out(v[:, 0], s.movedim(1, 0), -1)),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            mistake()
