import numpy as np
import pytest
import torch
from compat_helpers import DIM, HEADS, KV_HEADS, assert_attends, normal
from tensors import assert_same_bits, ints

from kernelcut.compat import flash_attn_with_kvcache

BATCH, CAPACITY, PAGE = 3, 64, 16
LENGTHS, LEFTPAD, ROWS = [37, 0, 15], [5, 0, 15], [4, 0, 2]
LAYOUTS = {
    "plain": lambda cache: cache,
    "head major": lambda cache: cache.transpose(1, 2).contiguous().transpose(1, 2),
    "token major": lambda cache: cache.transpose(0, 1).contiguous().transpose(0, 1),
    "one of two": lambda cache: torch.stack([cache, cache], 1)[:, 1],
}


def make_call(device, new=3, paged=False, rows=False, leftpad=False, layout="plain", kv=None):
    owners = 5 if rows else BATCH
    shape = (owners * CAPACITY // PAGE, PAGE) if paged else (owners, CAPACITY)
    caches = normal(device, 2, *shape, KV_HEADS, DIM, dtype=kv or torch.bfloat16)
    call = {
        "q": normal(device, BATCH, new or 1, HEADS, DIM),
        "k_cache": LAYOUTS[layout](caches[0].clone()),
        "v_cache": LAYOUTS[layout](caches[1].clone()),
        "cache_seqlens": ints(LENGTHS, device),
        "return_softmax_lse": True,
    }
    if new:
        call["k"], call["v"] = normal(device, 2, BATCH, new, KV_HEADS, DIM)
    if paged:
        call["block_table"] = torch.randperm(shape[0], device=device).int().view(owners, -1)
    if rows:
        call["cache_batch_idx"] = ints(ROWS, device)
    if leftpad:
        call["cache_leftpad"] = ints(LEFTPAD, device)
    return call


def with_rotary(call, pairs=16, **options):
    """Quarter turns are exact in every dtype, so the caches can be compared bit for bit."""
    quarters = torch.randint(4, (CAPACITY, pairs), device=call["q"].device)
    cos, sin = (f(quarters * torch.pi / 2).round().bfloat16() for f in (torch.cos, torch.sin))
    return call | {"rotary_cos": cos, "rotary_sin": sin, **options}


def rotated(call, rows, positions):
    if "rotary_cos" not in call:
        return rows
    turns = torch.complex(call["rotary_cos"].float(), call["rotary_sin"].float())[positions, None]
    pair = torch.arange(turns.shape[-1])
    real, imaginary = (
        (2 * pair, 2 * pair + 1)
        if call.get("rotary_interleaved", True)
        else (pair, pair + len(pair))
    )
    result = rows.float()
    turned = torch.complex(result[..., real], result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(rows.dtype)


def assert_right(call, function=flash_attn_with_kvcache):
    """Checks the results, and that the caches changed in the appended slots alone."""
    wanted = {name: call[f"{name}_cache"].float() for name in "kv"}
    lengths = call["cache_seqlens"].tolist()
    out, lse = function(**call)
    assert call["cache_seqlens"].tolist() == lengths
    names = ("causal", "window_size", "softcap", "attention_chunk")
    masks = {name: call[name] for name in names if name in call} | {"s_aux": call.get("sinks")}

    for b, length in enumerate(lengths):
        row = int(call["cache_batch_idx"][b]) if "cache_batch_idx" in call else b
        token = torch.arange(CAPACITY, device=out.device)
        page = call["block_table"][row, token // PAGE] if "block_table" in call else 0 * token + row
        place = token % call["k_cache"].shape[1]
        descales = {n: call[n][b] for n in ("k_descale", "v_descale") if n in call}

        q, end = call["q"][b], length
        if "k" in call:
            end += len(call["k"][b])
            start = int(call["rotary_seqlens"][b]) if "rotary_seqlens" in call else length
            at = list(range(start, start + end - length))
            ordered = "causal" in call or call.get("window_size") or "attention_chunk" in call
            q = rotated(call, q, at if ordered else [start] * len(q))
            for name, new in (("k", rotated(call, call["k"][b], at)), ("v", call["v"][b])):
                dtype = call[f"{name}_cache"].dtype
                if new.dtype != dtype:
                    new = (new.float() / descales[f"{name}_descale"][:, None]).to(dtype)
                wanted[name][page[length:end], place[length:end]] = new.float()
        seen = slice(int(call["cache_leftpad"][b]) if "cache_leftpad" in call else 0, end)
        k, v = (wanted[n][page[seen], place[seen]].to(call["k_cache"].dtype) for n in "kv")
        assert_attends(out[b], lse[b], q, k, v, **masks, **descales)
    for name in "kv":
        assert torch.equal(call[f"{name}_cache"].float(), wanted[name])


def largest_allocation(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = profile.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.parametrize("new", [0, 1, 20])
@pytest.mark.parametrize("leftpad", [False, True], ids=["", "leftpad"])
@pytest.mark.parametrize("rows", [False, True], ids=["", "batch_idx"])
@pytest.mark.parametrize("paged", [False, True], ids=["", "paged"])
def test_appends_and_attends(device, paged, rows, leftpad, new):
    assert_right(make_call(device, new, paged, rows, leftpad) | {"causal": True})


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
@pytest.mark.parametrize("paged", [False, True], ids=["", "paged"])
def test_leftpad_on_each_way_to_store_a_cache(device, layout, paged):
    assert_right(make_call(device, paged=paged, leftpad=True, layout=layout))


@pytest.mark.parametrize(
    "mask",
    [{"window_size": None}, {"causal": True}, {"window_size": (9, -1)}, {"attention_chunk": 7}],
    ids=str,
)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [8, DIM // 2])
def test_rotary(device, pairs, interleaved, mask):
    call = make_call(device, leftpad=True)
    assert_right(with_rotary(call, pairs, rotary_interleaved=interleaved, **mask))


def test_rotary_positions_apart_from_the_lengths(device):
    starts = ints([2, 50, 9], device)
    assert_right(with_rotary(make_call(device), causal=True, rotary_seqlens=starts))


@pytest.mark.parametrize("quantised", [False, True])
def test_fp8_cache_with_a_descale_for_each_sequence(device, quantised):
    call = with_rotary(make_call(device, paged=True, kv=torch.float8_e4m3fn))
    for name in "kv":
        call[f"{name}_descale"] = 2.0 ** torch.randint(-3, 2, (BATCH, KV_HEADS), device=device)
        if quantised:
            call[name] = call[name].to(torch.float8_e4m3fn)
    assert_right(call)


def test_an_fp8_cache_with_no_descales_has_descales_of_1(device):
    call = with_rotary(make_call(device, kv=torch.float8_e4m3fn))
    ones = torch.ones(BATCH, KV_HEADS, device=device)

    def without_descales(k_descale, v_descale, **others):
        return flash_attn_with_kvcache(**others)

    assert_right(call | {"k_descale": ones, "v_descale": ones}, without_descales)


@pytest.mark.parametrize("leftpad", [False, True], ids=["", "leftpad"])
@pytest.mark.parametrize("paged", [False, True], ids=["", "paged"])
def test_a_head_dim_that_is_no_multiple_of_8(device, paged, leftpad):
    call = with_rotary(make_call(device, paged=paged, leftpad=leftpad), causal=True)
    for name in ("q", "k", "v", "k_cache", "v_cache"):
        call[name] = call[name][..., :59].contiguous()
    assert_right(call)


@pytest.mark.parametrize("layout", ["plain", "head major"])
def test_sglangs_keywords(device, layout):
    call = make_call(device, paged=True)
    out = LAYOUTS[layout](torch.empty_like(call["q"]))

    def into_out(**arguments):
        result = flash_attn_with_kvcache(**arguments, out=out, ver=3)
        assert result[0] is out
        return result

    assert_right(call | {"sinks": normal(device, HEADS), "causal": True}, into_out)


def test_a_window_given_as_a_tensor(device):
    def with_tensor(window_size, **others):
        return flash_attn_with_kvcache(**others, window_size=torch.tensor(window_size))

    assert_right(with_rotary(make_call(device), window_size=(9, 1)), with_tensor)


def test_the_kernel_works_out_the_lengths(device, monkeypatch):
    """As on a GPU, where the host does not read them."""
    monkeypatch.setattr("kernelcut.compat._kvcache.checks_metadata", lambda q: False)
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)  # the CPU checks them all the same
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    call = with_rotary(make_call(device, paged=True), causal=True)
    assert_right(call)


def test_lengths_as_an_integer_or_left_out(device):
    call = make_call(device, new=0)
    for given, length in ((9, 9), (None, CAPACITY)):
        wanted, _ = flash_attn_with_kvcache(**call | {"cache_seqlens": ints([length] * 3, device)})
        assert_same_bits(flash_attn_with_kvcache(**call | {"cache_seqlens": given})[0], wanted)


def test_a_cache_with_more_rows_than_the_batch(device):
    call = make_call(device, rows=True)
    del call["cache_batch_idx"]
    assert_right(call)


def test_packed_queries_and_new_keys(device):
    call = with_rotary(make_call(device, new=12, paged=True), causal=True, num_splits=1)
    call["page_table"] = call.pop("block_table")
    counts, apart = [12, 0, 2], call | {name: call[name].clone() for name in ("k_cache", "v_cache")}
    wanted = [
        flash_attn_with_kvcache(
            **apart
            | {name: call[name][b : b + 1, :count] for name in "qkv"}
            | {name: call[name][b : b + 1] for name in ("cache_seqlens", "page_table")}
        )[0][0]
        for b, count in enumerate(counts)
    ]
    for name in "qkv":  # with rows at the end that belong to no sequence
        call[name] = torch.cat([call[name][0], call[name][2]])
    offsets = ints([0, 12, 12, 14], device)
    out, lse = flash_attn_with_kvcache(
        **call, cu_seqlens_q=offsets, cu_seqlens_k_new=offsets, max_seqlen_q=12
    )
    assert lse.shape == (HEADS, 24)
    assert_same_bits(out[:14], torch.cat(wanted))
    for name in ("k_cache", "v_cache"):
        assert_same_bits(call[name], apart[name])


def test_a_latent_cache_with_a_second_query(device):
    cache = normal(device, BATCH, CAPACITY, 1, 576)
    q, new = normal(device, BATCH, 1, 16, 576), normal(device, BATCH, 1, 1, 576)
    rope, latent = (..., slice(512, None)), (..., slice(512))
    out = flash_attn_with_kvcache(
        q[rope], cache[rope], cache[latent], new[rope], new[latent], cache_seqlens=20, qv=q[latent]
    )
    assert_same_bits(cache[:, 20:21], new)
    assert_attends(out[1], None, q[1], cache[1, :21], cache[1, :21][latent])


@pytest.mark.parametrize("paged", [False, True], ids=["", "paged"])
def test_the_caches_are_never_copied(device, paged):
    call = with_rotary(make_call(device, paged=paged, rows=True, leftpad=True, layout="head major"))
    call["num_splits"] = 1  # so that a GPU takes no scratch
    assert largest_allocation(lambda: flash_attn_with_kvcache(**call)) < call["k_cache"].nbytes / 8


@pytest.mark.parametrize("paged", [False, True], ids=["", "paged"])
def test_a_graph_replays_with_new_lengths(gpu, paged, monkeypatch):
    """Capture fails on any wait for the device, so even the checks must hold back."""
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    call = with_rotary(make_call(gpu, paged=paged, rows=True, leftpad=True), causal=True)
    flash_attn_with_kvcache(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = flash_attn_with_kvcache(**call)
    call["cache_seqlens"] += 7
    assert_right(call, lambda **_: graph.replay() or results)


@pytest.mark.parametrize("inside", [False, True], ids=["cut outside", "cut inside"])
def test_inductor_appends_in_place_to_two_halves_of_one_tensor(device, inside):
    call = with_rotary(make_call(device, rows=True, leftpad=True), causal=True, num_splits=1)
    both = torch.stack([call["k_cache"], call["v_cache"]], 1)
    call["k_cache"], call["v_cache"] = both.unbind(1)

    def step(k_cache, v_cache, **others):
        caches = (both[:, 0], both[:, 1]) if inside else (k_cache, v_cache)
        return flash_attn_with_kvcache(others.pop("q"), *caches, **others)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    assert_right(call, compiled)
    assert largest_allocation(lambda: compiled(**call)) < call["k_cache"].nbytes / 8


def test_compiles_with_dynamic_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(
        flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for new in (3, 11):
        assert_right(with_rotary(make_call(device, new, paged=True, leftpad=True)), compiled)


BAD_ENTRIES = [
    ("cache_seqlens", 62, r"cache_seqlens\[2\] must be between 0 and 61; got 62"),
    ("cache_seqlens", -1, r"cache_seqlens\[2\] must be between 0 and 64; got -1"),
    ("cache_batch_idx", 5, r"cache_batch_idx\[2\] must be between 0 and 4; got 5"),
    ("cache_batch_idx", -1, r"cache_batch_idx\[2\] must be between 0 and 4; got -1"),
    ("cache_leftpad", 16, r"cache_leftpad\[2\] must be between 0 and 15; got 16"),
    ("cache_leftpad", -(2**31), r"cache_leftpad\[2\] must be between 0 and 15"),
    ("rotary_seqlens", 2**31 - 1, r"rotary_seqlens\[2\] must be between 0 and 61"),
]


def call_with_bad_entry(device, paged, name, value):
    call = make_call(device, paged=paged, rows=True, leftpad=True)
    call = with_rotary(call, rotary_seqlens=ints(LENGTHS, device), num_splits=1)
    bad = call | {name: call[name].clone()}
    bad[name][2] = value
    return call, bad


@pytest.mark.parametrize(("name", "value", "message"), BAD_ENTRIES)
def test_checks_name_a_bad_entry_before_anything_is_written(
    device, monkeypatch, name, value, message
):
    if device != "cpu":
        monkeypatch.setenv("KERNELCUT_CHECK", "1")
    _, call = call_with_bad_entry(device, False, name, value)
    before = call["k_cache"].clone()
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(**call)
    assert_same_bits(call["k_cache"], before)


def test_falling_query_offsets_are_named_before_anything_is_written(device, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    call = make_call(device)
    call |= {"q": call["q"].flatten(0, 1), "cu_seqlens_q": ints([0, 6, 3, 9], device)}
    before = call["k_cache"].clone()
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[2\] must be between 6 and 9; got 3"):
        flash_attn_with_kvcache(**call, max_seqlen_q=6)
    assert_same_bits(call["k_cache"], before)


@pytest.mark.parametrize(("name", "value"), [entry[:2] for entry in BAD_ENTRIES])
@pytest.mark.parametrize("paged", [False, True], ids=["", "paged"])
def test_on_a_gpu_a_bad_entry_harms_no_other_sequence(gpu, paged, name, value):
    good, bad = call_with_bad_entry(gpu, paged, name, value)
    bad |= {name: bad[name].clone() for name in ("k_cache", "v_cache")}
    assert_same_bits(flash_attn_with_kvcache(**bad)[0][:2], flash_attn_with_kvcache(**good)[0][:2])
    others = good["block_table"][[0, 1, 3, 4]].flatten() if paged else [0, 1, 3, 4]
    assert_same_bits(bad["k_cache"][others], good["k_cache"][others])


REFUSALS = {
    "cache_seqlens must say where": lambda call: {"cache_seqlens": None},
    "cache_seqlens must be between 0 and 64; got 65": lambda call: {"cache_seqlens": 65},
    "cache_seqlens must be torch.int32": lambda call: {"cache_seqlens": torch.tensor(LENGTHS)},
    "v must be a torch.Tensor; got NoneType": lambda call: {"v": None},
    "v must come with k": lambda call: {"k": None},
    "rotary_cos must come with k": lambda call: {"k": None, "v": None},
    "rotary_sin must be a torch.Tensor": lambda call: {"rotary_sin": None},
    "rotary_cos must have at least 64 rows": lambda call: {
        name: call[name][:60] for name in ("rotary_cos", "rotary_sin")
    },
    "k must hold 3 sequences": lambda call: {"k": call["k"][:2]},
    r"k must have shape \[3, 3, 2, 64\]": lambda call: {"k": call["k"][:, :, :1]},
    r"k_cache must have shape \[3, ": lambda call: {
        name: call[name][:2] for name in ("k_cache", "v_cache")
    },
    "ver must be 2, 3 or 4": lambda call: {"ver": 1},
    "out must have shape": lambda call: {"out": call["q"][:2]},
    "k_cache must not share memory with k": lambda call: {"k": call["k_cache"][:, :3]},
    r"block_table must name one of the 3 pages.*block_table\[2, 0\] = 7": lambda call: {
        "block_table": ints([[0], [1], [7]], call["q"].device)
    },
    "softcap must be finite and positive": lambda call: {"softcap": -1.0},
    "window_size must hold two counts": lambda call: {"window_size": (-2, 0)},
    "num_splits must be positive": lambda call: {"num_splits": -1},
    "alibi_slopes must have shape": lambda call: {"alibi_slopes": call["q"][0, 0, 0, :3].float()},
    "qv must have shape": lambda call: {"qv": call["q"][..., :8]},
    "number of heads that divides": lambda call: {"q": call["q"][:, :, :3]},
    "rule kv-dtype": lambda call: {"q": call["q"].half()},
    "v_cache must be laid out like k_cache": lambda call: {
        "v_cache": LAYOUTS["token major"](call["v_cache"]),
        "cache_leftpad": torch.zeros_like(call["cache_seqlens"]),
    },
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_leaves_the_cache_alone(device, message, monkeypatch):
    if message.startswith("block_table"):
        monkeypatch.setenv("KERNELCUT_CHECK", "1")
    call = with_rotary(make_call(device))
    before = call["k_cache"].clone()
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_with_kvcache(**call | REFUSALS[message](call))
    assert_same_bits(call["k_cache"], before)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_seqlens": 6}, "must be between 0 and 4; got 6"),
        ({"cache_seqlens": np.int64(6)}, "must be between 0 and 4; got 6"),
        ({"cache_seqlens": [6]}, "must be between 0 and (4; got 6|the 8 keys)"),
        ({"cache_seqlens": [-1]}, "must be between 0 and (8; got -1|the 8 keys)"),
        ({"cache_seqlens": [0], "rotary_seqlens": [5]}, "between 0 and (4; got 5|the 8 keys)"),
    ],
)
def test_new_tokens_are_never_dropped(device, options, message, compiled, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    options = {name: ints(x, device) if isinstance(x, list) else x for name, x in options.items()}
    q, k, v = normal(device, 3, 1, 4, 1, DIM)
    k_cache, v_cache = (normal(device, 1, 8, 1, DIM) for _ in "kv")
    torch.compiler.reset()
    call = torch.compile(flash_attn_with_kvcache, backend="aot_eager", disable=not compiled)
    with pytest.raises(ValueError, match=message):
        call(q, k_cache, v_cache, k, v, *normal(device, 2, 8, 4), **options)


def test_a_numpy_length(device):
    q, k, v = normal(device, 3, 1, 8, 1, DIM)
    got = flash_attn_with_kvcache(q, k, v, cache_seqlens=np.int64(5))
    assert_same_bits(got, flash_attn_with_kvcache(q, k, v, cache_seqlens=5))
