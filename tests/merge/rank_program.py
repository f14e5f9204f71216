"""What each process of test_context_parallel.py runs: RANK RANKS FOLDER."""

import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from kernelcut import AttentionState, flash_attn_varlen_func
from kernelcut.distributed import cp_lse_ag_out_rs


def context_attention(case, rank, group):
    call = case["shards"][rank]
    out, lse = flash_attn_varlen_func(**call, return_softmax_lse=True)
    if (mark := case["empty_mark"]) is not None:  # as other libraries leave a row with no keys
        out[lse.T.isinf()], lse[lse.isinf()] = torch.nan, mark
    on_e = call["lse_base"] == "e"
    out_alone = cp_lse_ag_out_rs(out.clone(), lse.T, group, is_lse_base_on_e=on_e)
    # Rows that have no keys here, and one more that pads the batch, hold stale values.
    stale = torch.cat([lse.T, lse.T[:1]])
    keys = call["cu_seqlens_k"].diff()
    stale[:-1][(keys == 0).repeat_interleave(call["cu_seqlens_q"].diff())] = 9.0
    lengths = {"seq_lens": keys, "query_start_loc": call["cu_seqlens_q"]}
    padded = cp_lse_ag_out_rs(torch.cat([out, out[:1]]), stale, group, None, False, on_e, **lengths)
    assert not padded[-1].any()
    if case["shards"][0]["s_aux"] is None:  # a rank with no keys may still hold the sink
        assert torch.equal(padded[:-1], out_alone)
    out, lse = cp_lse_ag_out_rs(out, lse.T, group, None, True, on_e)
    assert torch.equal(out, out_alone)
    return AttentionState(out, lse, lse_base=call["lse_base"], lse_layout="TH")


def refusal(*arguments):
    try:
        cp_lse_ag_out_rs(*arguments)
    except (TypeError, ValueError) as error:
        return str(error)


def main(rank, ranks, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=5), ranks, rank)
    halves = [dist.new_group(list(range(start, ranks, 2))) for start in (0, 1)]
    out, lse = torch.zeros(3, 8, 16), torch.zeros(3, 8)
    results = {
        "refusals": [
            refusal(out, lse.T),
            refusal(out[:, :7], lse[:, :7]),
            refusal(out, lse.double()),
            refusal(out, lse, halves[1 - rank % 2]),
        ]
    }
    for name, case in torch.load(folder / "cases.pt").items():
        if len(case["shards"]) == ranks:
            own, group = rank, None
        else:
            own, group = rank // 2, SimpleNamespace(device_group=halves[rank % 2])
        state = context_attention(case, own, group)
        if case["new_tokens"]:
            new = flash_attn_varlen_func(**case["new_tokens"][own], return_softmax_lse=True)
            state = state.merge(AttentionState.from_flash_attn(*new))
        results[name] = own, state.out, state.lse
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
