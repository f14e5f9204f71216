"""Real gloo processes on the loopback interface, against attention over the unsharded keys."""

import math
import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import pytest
import torch

import kernelcut
from kernelcut._ops.attention import reference

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "context_parallel.py"
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
HEADS, KV_HEADS, HEAD_DIM = 8, 4, 128
# Some ranks hold no key of the second sequence, and none holds any of the third.
QUERIES, CONTEXTS = (3, 1, 2, 12), (50, 1, 0, 21)

pytestmark = pytest.mark.skipif(
    os.environ.get("KERNELCUT_TEST_STRICT") != "1"
    and not kernelcut.supports(q="bf16", head_dim=HEAD_DIM, device="cpu"),
    reason="not built: q=bf16 head_dim=128",
)


@dataclass(frozen=True)
class Case:
    base: str = "e"
    idle_rank: bool = False
    empty_mark: float | None = None
    sinks: bool = False
    new_tokens: bool = False
    half_the_ranks: bool = False


CASES = {
    "base e": Case(),
    "base 2": Case("2"),
    "a rank with no keys": Case(idle_rank=True),
    "a rank with no keys and an LSE of +inf": Case("2", idle_rank=True, empty_mark=math.inf),
    "a rank with no keys and an LSE of NaN": Case(idle_rank=True, empty_mark=math.nan),
    "a sink": Case(sinks=True),
    "a sink on a rank with no keys": Case("2", idle_rank=True, sinks=True),
    "new tokens": Case(new_tokens=True),
    "new tokens in another base, and a sink": Case("2", sinks=True, new_tokens=True),
    "two groups": Case(half_the_ranks=True),
}


def attention_call(q, sequences, **options):
    """`sequences` holds each one's K and V, as [2, keys, KV heads, dim]."""
    k, v = torch.cat(sequences, dim=1)
    lengths = [sequence.shape[1] for sequence in sequences]
    starts = torch.tensor([[0, *accumulate(QUERIES)], [0, *accumulate(lengths)]], dtype=torch.int32)
    call = {"q": q, "k": k, "v": v, "cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]}
    return call | {"max_seqlen_q": max(QUERIES), "max_seqlen_k": max(lengths), **options}


def prepare(case, ranks):
    """What the ranks are given, and the unsharded result."""
    q = torch.randn(sum(QUERIES), HEADS, HEAD_DIM).bfloat16()
    contexts, new = (
        [torch.randn(2, n, KV_HEADS, HEAD_DIM).bfloat16() for n in lengths]
        for lengths in (CONTEXTS, QUERIES)
    )
    sinks = torch.randn(HEADS) + 3 if case.sinks else None
    holders = range(1 if case.idle_rank else 0, ranks)
    shards, new_tokens = [], []
    for rank in range(ranks):
        keys = slice(holders.index(rank), None, len(holders)) if rank in holders else slice(0)
        options = {"lse_base": case.base, "s_aux": sinks if rank == 0 else None}
        shards.append(attention_call(q, [kv[:, keys] for kv in contexts], **options))
        if case.new_tokens:
            own = [kv.chunk(ranks, dim=2)[rank] for kv in new]
            new_tokens.append(attention_call(q.chunk(ranks, dim=1)[rank], own, causal=True))

    if case.new_tokens:
        contexts = [torch.cat(pair, dim=1) for pair in zip(contexts, new, strict=True)]
    whole = attention_call(q, contexts, causal=case.new_tokens, s_aux=sinks, lse_base=case.base)
    given = {"shards": shards, "new_tokens": new_tokens, "empty_mark": case.empty_mark}
    return given, whole


@pytest.fixture(scope="module", params=[2, 4], ids="{} ranks".format)
def outcome(request, tmp_path_factory):
    """Starting the processes takes longest, so one set of them runs every case."""
    ranks, folder = request.param, tmp_path_factory.mktemp("ranks")
    torch.manual_seed(0)
    cases = {
        name: prepare(case, ranks // 2 if case.half_the_ranks else ranks)
        for name, case in CASES.items()
    }
    torch.save({name: given for name, (given, _) in cases.items()}, folder / "cases.pt")
    command = [sys.executable, HERE / "rank_program.py"]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks), folder], env=LOOPBACK)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return cases, [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_rank_gets_its_heads_of_the_unsharded_result(outcome, name):
    cases, results = outcome
    given, call = cases[name]
    ranks, whole = len(given["shards"]), reference.attention(**call)
    # Each term is rounded when attention ends, when it is scaled and when it is summed, and no
    # partial sum is larger than attention over the magnitudes of V.
    magnitude = reference.attention(**call | {"v": call["v"].abs()}).out
    tolerance = whole.out_tolerance + (ranks + 2) * magnitude * torch.finfo(torch.bfloat16).eps / 2
    for result in results:
        own, out, lse = result[name]
        heads = slice(own * HEADS // ranks, (own + 1) * HEADS // ranks)
        assert out.shape == whole.out[:, heads].shape
        assert ((out - whole.out[:, heads]).abs() <= tolerance[:, heads]).all()
        wanted = whole.lse[:, heads]
        assert ((lse == wanted) | ((lse - wanted).abs() <= whole.lse_tolerance[:, heads])).all()


@pytest.mark.slow
def test_mistakes_are_named_before_any_rank_waits(outcome):
    for result in outcome[1]:
        named = [message.split()[0] for message in result["refusals"]]
        assert named == ["cp_attn_lse", "cp_attn_out", "cp_attn_lse", "cp_group"]


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    out = subprocess.check_output([*torchrun, *rendezvous, EXAMPLE], env=LOOPBACK, timeout=600)
    lines = sorted(line.split(":")[0] for line in out.decode().splitlines() if "error" in line)
    assert lines == ["rank 0 on gloo", "rank 1 on gloo"]


def test_a_call_with_a_process_group_compiles_as_one_graph(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.compiler.reset()
        merge = kernelcut.distributed.cp_lse_ag_out_rs
        compiled = torch.compile(merge, fullgraph=True, backend="aot_eager")
        out = torch.randn(3, HEADS, HEAD_DIM)
        assert torch.equal(compiled(out.clone(), torch.randn(3, HEADS), dist.group.WORLD), out)
    finally:
        dist.destroy_process_group()
