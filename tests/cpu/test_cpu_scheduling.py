"""The ways in which a call is cut into tasks and shared among threads."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from kernelcut import _C, flash_attn_varlen_func
from kernelcut._ops.attention import reference
from kernelcut._ops.attention.verify import invariance
from kernelcut._ops.attention.verify.calls import Scenario, make_call
from kernelcut.codegen.families.attention import Point

FP32 = ("fp32", "fp32", "fp32")
MIXED = ((230, 400), (1, 1500), (8, 700), (3, 2), (1, 0))


def fp32_call(lengths=MIXED, head_dim=128, **options):
    """fp32 shows a change in the order of a sum, which 16 bits would mostly round away."""
    return make_call(Scenario(tuple(lengths), **options), FP32, (head_dim, head_dim), "cpu", 0)


def result_of(call, **changes):
    """out and the LSE, as one array that holds only the rows of the sequences."""
    out, lse = flash_attn_varlen_func(**call | {"out": None} | changes)
    used = int(call["cu_seqlens_q"][-1])
    return numpy.concatenate([out.numpy()[:used], lse.numpy().T[:used, :, None]], axis=-1)


def assert_right(call):
    wrong = reference.compare(reference.attention(**call), *flash_attn_varlen_func(**call))
    assert not wrong, wrong[0]


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("splits", [0, 5])
def test_any_thread_count_is_right(device, set_threads, threads, splits):
    call = fp32_call() | {"num_splits": splits}
    set_threads(threads)
    assert_right(call)


@pytest.mark.parametrize("window", [(-1, 0), (100, 7)])
def test_one_split_gives_the_same_bits_on_any_thread_count(device, set_threads, window):
    call, results = fp32_call(), []
    for threads in (1, 2, 7, 32):
        set_threads(threads)
        results.append(result_of(call, num_splits=1, causal=False, window_size=window))
    for result in results[1:]:
        numpy.testing.assert_array_equal(result, results[0])


@pytest.mark.parametrize(("queries", "splits"), [(12, 0), (1, 1)])
def test_few_queries_over_many_keys_are_shared_among_threads(device, set_threads, queries, splits):
    set_threads(4)

    def scratch_bytes(keys):
        assert_right(fp32_call([(queries, keys)], heads=(4, 1), causal=True, num_splits=splits))
        return _C.last_scratch_bytes()

    # Only the partial results of splits make the scratch grow.
    assert scratch_bytes(9000) > scratch_bytes(300)


def test_fixed_splits_give_the_same_bits_in_any_batch(device, set_threads):
    call = fp32_call([(2, 9000), (1, 700)], heads=(2, 2), num_splits=1)
    set_threads(1)
    both = result_of(call)
    set_threads(7)
    starts = {name: call[name][:2] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    numpy.testing.assert_array_equal(result_of(call | starts), both[:2])


@pytest.mark.parametrize(
    ("heads", "head_dim", "prefix", "options", "threads"),
    [
        ((2, 2), 128, 0, {}, 1),
        ((7, 1), 104, 4000, {}, 7),
        ((8, 2), 112, 8100, {"window": (5000, 0), "sinks": True}, 32),
        ((3, 3), 120, 300, {"softcap": 3.0, "alibi": True}, 2),
        ((20, 1), 128, 4000, {"latent": "view"}, 5),
    ],
)
def test_one_split_gives_a_token_the_same_bits_in_any_step(
    device, set_threads, heads, head_dim, prefix, options, threads
):
    set_threads(threads)
    point = Point("prefill", *FP32, (head_dim, head_dim), 16)
    scenario = Scenario(((150, 150 + prefix),), heads, 16, causal=True, num_splits=1, **options)
    assert invariance.faults(point, device, scenario, masks="alibi" in options) == []


@pytest.mark.parametrize("ranges", [[(0, 9000)], [(0, 4), (8195, 9000)], [(4100, 9000)]])
def test_segments_are_right_whether_one_thread_or_several_take_them(device, set_threads, ranges):
    call = fp32_call([(1, 8200), (200, 4200)], heads=(2, 2), causal=True, num_splits=1)
    call["key_ranges"] = call["cu_seqlens_q"].new_tensor([ranges] * len(call["q"]))
    set_threads(1)
    assert_right(call)
    alone = result_of(call)
    set_threads(32)
    numpy.testing.assert_array_equal(result_of(call), alone)


@pytest.mark.parametrize("group", [1, 2, 3, 7])
@pytest.mark.parametrize("head_dim", [104, 112, 128])
def test_row_counts_around_every_vector_and_panel(device, group, head_dim):
    lengths = [(queries, queries + 61) for queries in (*range(1, 18), 24, 25, 32, 33, 48, 49, 193)]
    assert_right(fp32_call(lengths, head_dim, heads=(2 * group, 2)))


def test_callers_on_several_threads_each_get_a_team(device, set_threads):
    set_threads(3)
    call = fp32_call()
    wanted = result_of(call)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(result_of, [call] * 12):
            numpy.testing.assert_array_equal(result, wanted)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_threads(device, set_threads):
    set_threads(3)
    call = fp32_call()
    wanted = result_of(call)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: numpy.testing.assert_array_equal(result_of(call), wanted)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
