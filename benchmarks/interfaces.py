"""Times each op through each interface on the CPU, against the same work in torch.

A ratio is torch's CPU time over kernelcut's, on one thread. Both take turns, and each keeps its
fastest round. Build with tests/kernels.toml.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import kernelcut
from kernelcut import compat
from kernelcut.integrations import _layer, _masks

_DIM = 128
_ROUND_SECONDS = 0.002


@dataclass(frozen=True)
class Row:
    interface: str
    ours: Callable[[], object]
    torchs: Callable[[], object]


def _ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def attention(batch: int, heads: tuple[int, int], queries: int, keys: int) -> Iterator[Row]:
    """Laid out as in a model: token-major queries, and a head-major cache."""
    q = torch.randn(batch, queries, heads[0], _DIM).transpose(1, 2)
    k, v = (torch.randn(batch, heads[1], keys, _DIM) for _ in "kv")
    qt, kt, vt = (each.transpose(1, 2) for each in (q, k, v))
    causal = queries > 1
    options: dict[str, Any] = {"is_causal": causal, "enable_gqa": True}
    torchs = partial(torch_sdpa, q, k, v, **options)
    offsets, lengths = _ints(range(0, (batch + 1) * queries, queries)), _ints([keys] * batch)
    native = qt.flatten(0, 1), kt, vt, queries, offsets, keys, None, lengths
    yield Row("native", partial(kernelcut.flash_attn_varlen_func, *native, causal=causal), torchs)
    yield Row("flash_attn_func", partial(compat.flash_attn_func, qt, kt, vt, causal=causal), torchs)
    packed = (
        qt.flatten(0, 1),
        kt.flatten(0, 1),
        vt.flatten(0, 1),
        offsets,
        offsets // queries * keys,
    )
    varlen = partial(compat.flash_attn_varlen_func, *packed, queries, keys, causal=causal)
    yield Row("flash_attn_varlen_func", varlen, torchs)
    yield Row("SDPA", partial(compat.scaled_dot_product_attention, q, k, v, **options), torchs)

    sides = compat.scaled_dot_product_attention, torch_sdpa
    dense = q.contiguous()
    yield Row("SDPA, contiguous", *(partial(each, dense, k, v, **options) for each in sides))

    sizes: dict[str, Any] = {"q_length": queries, "kv_length": keys, "q_offset": keys - queries}
    padding = (torch.arange(keys) >= 3).expand(batch, keys)
    mask = _masks.make_mask(batch_size=batch, attention_mask=padding, **sizes)
    yield Row("SDPA, masked", *(partial(each, q, k, v, mask, enable_gqa=True) for each in sides))
    layer: Any = torch.nn.Module()
    layer.num_key_value_groups, layer.is_causal = heads[0] // heads[1], True
    layers: Any = _layer.attend, sdpa_attention_forward
    for name, given in (("transformers", None), ("transformers, masked", mask)):
        yield Row(name, *(partial(each, layer, q, k, v, given) for each in layers))

    new_k, new_v = (torch.randn(batch, queries, heads[1], _DIM) for _ in "kv")

    def append_and_attend() -> Tensor:
        kt[:, -queries:], vt[:, -queries:] = new_k, new_v
        return torchs()

    cached = partial(compat.flash_attn_with_kvcache, qt, kt, vt, new_k, new_v, causal=causal)
    ours = partial(cached, cache_seqlens=lengths - queries)
    yield Row("flash_attn_with_kvcache", ours, append_and_attend)


def sparse(tokens: int, chosen: int) -> Iterator[Row]:
    q, rows = torch.randn(tokens, 16, 576).bfloat16(), torch.randn(4096, 1, 576).bfloat16()
    indices = torch.rand(tokens, len(rows)).argsort()[:, :chosen].int()

    def torchs() -> Tensor:
        gathered = rows[indices, 0][:, None]
        return torch_sdpa(q[:, None], gathered, gathered)[..., :512]

    ours = partial(kernelcut.sparse_attention, q, rows, rows[..., :512], indices)
    yield Row("native", ours, torchs)


def cache_write(tokens: int) -> Iterator[Row]:
    k, v = (torch.randn(tokens, 8, _DIM).bfloat16() for _ in "kv")
    caches = k.new_zeros(256, 16, 8, _DIM), v.new_zeros(256, 16, 8, _DIM)
    slots = torch.randperm(256 * 16)[:tokens]

    def torchs() -> None:
        for cache, new in zip(caches, (k, v), strict=True):
            cache.flatten(0, 1).index_copy_(0, slots, new)

    yield Row("native", partial(kernelcut.reshape_and_cache, k, v, *caches, slots), torchs)


def merge(tokens: int) -> Iterator[Row]:
    out, first, second = (torch.randn(tokens, 8, _DIM).bfloat16() for _ in range(3))
    lses = torch.randn(8, tokens), torch.randn(8, tokens)

    def torchs() -> Tensor:
        share = torch.sigmoid(lses[1] - lses[0]).T[..., None]
        return out.copy_(first.float().lerp(second.float(), share))

    ours = partial(kernelcut.merge_attn_states, out, first, lses[0], second, lses[1])
    yield Row("native", ours, torchs)


def indexer(tokens: int, keys: int) -> Iterator[Row]:
    q, k = (torch.randn(*size, _DIM).to(torch.float8_e4m3fn) for size in ((tokens, 32), (keys,)))
    scales, weights = torch.rand(keys), torch.randn(tokens, 32)

    def torchs() -> Tensor:
        logits = (weights[:, None] @ (q.float() @ k.float().T).relu_())[:, 0] * scales
        return logits.topk(64, sorted=False).indices

    ranges: dict[str, Any] = {
        "cu_seq_len_k_start": _ints([0] * tokens),
        "cu_seq_len_k_end": _ints([keys] * tokens),
    }
    ours = partial(kernelcut.indexer_topk, q, (k, scales), weights, topk=64, **ranges)
    yield Row("native", ours, torchs)


_CASES: dict[str, Callable[[], Iterator[Row]]] = {
    "decode 1 x 128": partial(attention, 1, (8, 8), 1, 128),
    "decode 1 x 1024": partial(attention, 1, (8, 8), 1, 1024),
    "decode 8 x 2048, grouped": partial(attention, 8, (16, 4), 1, 2048),
    "prefill 2 x 24": partial(attention, 2, (4, 4), 24, 24),
    "prefill 2 x 512, grouped": partial(attention, 2, (8, 2), 512, 512),
    "sparse 1 x 64": partial(sparse, 1, 64),
    "sparse 8 x 1024": partial(sparse, 8, 1024),
    "cache write 1": partial(cache_write, 1),
    "cache write 2048": partial(cache_write, 2048),
    "merge 1": partial(merge, 1),
    "merge 2048": partial(merge, 2048),
    "indexer 1 x 256": partial(indexer, 1, 256),
    "indexer 16 x 4096": partial(indexer, 16, 4096),
}


def _seconds(function: Callable[[], object], calls: int) -> float:
    start = time.process_time()
    for _ in range(calls):
        function()
    return (time.process_time() - start) / calls


def fastest(functions: list[Callable[[], object]], rounds: int) -> list[float]:
    for function in functions:
        function()
    calls = [max(1, int(_ROUND_SECONDS / _seconds(function, 2))) for function in functions]
    times = [list(map(_seconds, functions, calls)) for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def _compiled(function: Callable[[], object]) -> Callable[[], object]:
    return torch.compile(lambda: function(), fullgraph=True, dynamic=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="the starts of their names; default: all")
    parser.add_argument("--compiled", action="store_true", help="compile both sides")
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}\n")
    print("| Case | Interface | torch, us | kernelcut, us | Ratio |\n|---|---|--:|--:|--:|")
    for name, rows in _CASES.items():
        for row in rows() if name.startswith(tuple(args.cases) or "") else ():
            functions = [row.torchs, row.ours]
            if args.compiled:
                torch.compiler.reset()
                functions = [_compiled(function) for function in functions]
            torchs, ours = (1e6 * each for each in fastest(functions, args.rounds))
            print(f"| {name} | {row.interface} | {torchs:.1f} | {ours:.1f} | {torchs / ours:.2f} |")


if __name__ == "__main__":
    main()
