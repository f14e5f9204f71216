"""Calls an install on the CPU. Each argument is "op q kv head_dim".

An outcome is the name of the kernel that ran and was right, or the message of the miss.
"""

import json
import sys

import kernelcut
from kernelcut import _C
from kernelcut.codegen.families.attention import DTYPES


def outcome(op, q, kv, head_dim):
    import torch

    def filled(dtype, values):
        rows = torch.tensor(values)[:, None, None].repeat(1, 1, int(head_dim))
        return rows.to(getattr(torch, DTYPES[dtype].torch))

    queries, keys, one = 1 if op == "decode" else 16, 4, torch.ones(())
    try:
        out = kernelcut.flash_attn_varlen_func(
            filled(q, [0.0] * queries),
            filled(kv, [1.0] * keys),
            filled(kv, [0.0, 1.0, 2.0, 3.0]),
            max_seqlen_q=queries,
            cu_seqlens_q=torch.tensor([0, queries], dtype=torch.int32),
            max_seqlen_k=keys,
            cu_seqlens_k=torch.tensor([0, keys], dtype=torch.int32),
            q_descale=one,
            k_descale=one,
            v_descale=one,
        )
    except kernelcut.KernelNotBuiltError as error:
        return str(error)
    assert (out == 1.5).all(), out
    return " ".join(_C.last_kernels())


if __name__ == "__main__":
    outcomes = [outcome(*call.split()) for call in sys.argv[1:]]
    report = {"extension": _C.__file__, "manifest": kernelcut.manifest(), "outcomes": outcomes}
    print(json.dumps(report))
