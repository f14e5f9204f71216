"""Small builders and assertions that the attention tests share."""

from itertools import accumulate

import torch
from tensors import ints

from kernelcut._ops.attention import reference
from kernelcut._ops.attention.verify.calls import Scenario, attend, expected_of, make_call

BF16 = ("bf16", "bf16", "bf16")
COMBINATIONS = [
    *((q, kv, q) for q in ("fp16", "bf16") for kv in (q, "e4m3", "e5m2")),
    *((q, q, o) for q in ("e4m3", "e5m2") for o in ("fp16", "bf16")),
]
MIXED = ((150, 300), (1, 517), (4, 40), (9, 9))


def random_call(device, lengths=MIXED, dtypes=BF16, head_dim=128, seed=0, **options):
    """Takes the fields of a Scenario. The last rows of q and out belong to no sequence."""
    dims = (head_dim, head_dim) if isinstance(head_dim, int) else head_dim
    return make_call(Scenario(tuple(lengths), **options), dtypes, dims, device, seed)


def packed_call(q, k, v, q_lens=None, k_lens=None, **options):
    q_lens, k_lens = q_lens or [len(q)], k_lens or [len(k)]
    return {
        "q": q,
        "k": k,
        "v": v,
        "max_seqlen_q": max(q_lens),
        "max_seqlen_k": max(k_lens),
        "cu_seqlens_q": ints([0, *accumulate(q_lens)], q.device),
        "cu_seqlens_k": ints([0, *accumulate(k_lens)], q.device),
        "return_softmax_lse": True,
        **options,
    }


def rows(values, device, dtype=torch.bfloat16, heads=1, head_dim=128):
    """[len(values), heads, head_dim], with row j filled with values[j]."""
    column = torch.tensor(list(values), dtype=dtype, device=device)
    return column[:, None, None].repeat(1, heads, head_dim)


def run(call):
    """Copies of the rows of out and of the LSE that belong to a sequence, both by row."""
    out, lse = attend(call)
    used = int(call["cu_seqlens_q"][-1])
    return out[:used].clone(), lse.T[:used].clone()


def assert_right(call, result=None, **sample):
    out, lse = result or attend(call)
    wrong = reference.compare(expected_of(call | sample), out, lse)
    assert not wrong, "\n".join(map(str, wrong))


def assert_rows_are(got, values):
    """Row j is values[j] throughout, to one rounding of its dtype or a few of fp32."""
    wanted = torch.tensor(values, dtype=torch.float64).reshape(-1, *[1] * (got.dim() - 1))
    rtol, atol = (1e-6, 1e-6) if got.dtype == torch.float32 else (torch.finfo(got.dtype).eps / 2, 0)
    torch.testing.assert_close(got.cpu().double(), wanted.expand(got.shape), rtol=rtol, atol=atol)
