"""A seeded draw of serving batches, to find the cliffs that no fixed workload stands on."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from kernelcut._ops.attention.workloads.workload import AttentionWorkload
from kernelcut._ops.sparse.workloads.latent import LatentWorkload

_MOST_SEQUENCES, _MOST_QUERIES, _MOST_KEYS = 512, 8192, 131072
# A batch beyond these is drawn again: it would take long, and show no more than half of it.
_MOST_CACHE_BYTES, _MOST_FLOPS, _MOST_TOKENS = 2 << 30, 2 * 10**12, 16384
_WIDEST_IN_FA3 = 256


@dataclass(frozen=True)
class _Model:
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int | None = None  # if it differs
    window: int | None = None  # of its local layers, which are half of the draws
    softcap: float = 0.0
    sinks: bool = False
    always_local: bool = False  # it stands for those layers alone
    latent: bool = False  # its head dims are those of MLA's expanded form


_MODELS = (
    _Model("Llama-2-7B", 32, 32, 128),
    _Model("Llama-3.2-1B", 32, 8, 64),
    _Model("Llama-3.2-3B", 24, 8, 128),
    _Model("Llama-3.1-8B", 32, 8, 128),
    _Model("Llama-3.1-70B", 64, 8, 128),
    _Model("Mistral-7B", 32, 8, 128, window=4096),
    _Model("Qwen2.5-0.5B", 14, 2, 64),
    _Model("Qwen2.5-7B", 28, 4, 128),
    _Model("Qwen3-14B", 40, 8, 128),
    _Model("Qwen3-235B", 64, 4, 128),
    _Model("GLM-4.5", 96, 8, 128),
    _Model("Gemma-2-9B", 16, 8, 256, window=4096, softcap=50.0),
    _Model("Gemma-2-27B", 32, 16, 128, window=4096, softcap=50.0),
    _Model("Gemma-3-12B", 16, 8, 256, window=1024),
    _Model("gpt-oss-120b", 64, 8, 64, window=128, sinks=True),
    _Model("Phi-3.5-mini", 32, 32, 96),
    _Model("Qwen3.5-27B", 24, 4, 256),
    _Model("Qwen3.5-397B", 32, 2, 256),
    _Model("Gemma-4-26B full", 16, 2, 512),
    _Model("Gemma-4-31B full", 32, 4, 512),
    _Model("Gemma-4-31B local", 32, 16, 256, window=1024, always_local=True),
    _Model("MiMo-V2-Flash full", 64, 4, 192, 128),
    _Model("MiMo-V2-Flash local", 64, 8, 192, 128, window=128, sinks=True, always_local=True),
    _Model("DeepSeek-V3", 128, 128, 192, 128, latent=True),
)

_Lengths = list[tuple[int, int]]  # of each sequence: its queries, and the keys before them


def _spread(rng: random.Random, low: int, high: int) -> int:
    """Each octave is as likely as any other."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _cached(rng: random.Random, sequences: int) -> list[int]:
    longest, raggedness = _spread(rng, 256, _MOST_KEYS), rng.choice((1, 2, 16))
    return [_spread(rng, longest // raggedness, longest) for _ in range(sequences)]


def _decodes(rng: random.Random) -> _Lengths:
    return [(1, keys) for keys in _cached(rng, _spread(rng, 1, _MOST_SEQUENCES))]


def _drafts(rng: random.Random) -> _Lengths:
    drafts = _spread(rng, 2, 16)
    return [(drafts, keys) for keys in _cached(rng, _spread(rng, 1, 128))]


def _prompts(rng: random.Random) -> _Lengths:
    longest = _spread(rng, 64, _MOST_QUERIES)
    return [(_spread(rng, longest // 4, longest), 0) for _ in range(_spread(rng, 1, 32))]


def _follow_ups(rng: random.Random) -> _Lengths:
    return [(_spread(rng, 9, 2048), keys) for keys in _cached(rng, _spread(rng, 1, 8))]


def _mixed(rng: random.Random) -> _Lengths:
    chunks = [(_spread(rng, 16, _MOST_QUERIES), keys) for keys in _cached(rng, rng.choice((1, 2)))]
    return _decodes(rng)[: _MOST_SEQUENCES - len(chunks)] + chunks


_KINDS = {
    "decode": _decodes,
    "drafts": _drafts,
    "prompts": _prompts,
    "follow-ups": _follow_ups,
    "mixed": _mixed,
}


def _span(values: tuple[int, ...]) -> str:
    return "..".join(map(str, sorted({min(values), max(values)})))


def _as_vllm_serves(batch: AttentionWorkload, model: _Model, kind: str) -> AttentionWorkload:
    """With the layout and the queries that the stock backend has for such a layer."""
    if model.latent and batch.bound == "memory":
        kept = ("name", "title", "bound", "queries", "keys", "heads", "kv")
        return LatentWorkload(**{name: getattr(batch, name) for name in kept}, peers=("flashmla",))
    if model.latent:
        return replace(batch, kv="bf16", page=None)
    if model.head_dim > _WIDEST_IN_FA3:
        return replace(batch, page=64, peers=("fa4",))
    if model.sinks and model.head_dim_v:  # which FlashAttention-3 refuses
        batch = replace(batch, peers=("fa4",))
    # vLLM gives its kernel FP8 queries with an FP8 cache, and XQA takes 16-bit ones.
    return batch if kind == "decode" else replace(batch, q=batch.kv)


def _batch(rng: random.Random, name: str, kind: str) -> AttentionWorkload:
    # vLLM calls MLA once for a step's decodes, and again for its prompts.
    model = rng.choice([each for each in _MODELS if not (each.latent and kind == "mixed")])
    shards = rng.choice([n for n in (1, 1, 2, 4, 8) if model.heads % n == 0])
    lengths = _KINDS[kind](rng)
    drawn = AttentionWorkload(
        name=name,
        title="",
        bound="memory" if kind in ("decode", "drafts") else "compute",
        peers=("vllm", "xqa"),
        queries=tuple(new for new, _ in lengths),
        keys=tuple(min(new + cached, _MOST_KEYS) for new, cached in lengths),
        page=rng.choice((1, 16, 16, 64)),
        heads=model.heads // shards,
        kv_heads=max(1, model.kv_heads // shards),
        head_dim=(model.head_dim, model.head_dim_v or model.head_dim),
        kv=rng.choice(("bf16", "bf16", "e4m3")),
        window=model.window if model.always_local else rng.choice((None, model.window)),
        softcap=model.softcap,
        sinks=model.sinks,
    )
    batch = _as_vllm_serves(drawn, model, kind)
    title = f"{kind}: {len(batch.keys)} x {_span(batch.queries)} over {_span(batch.keys)}, "
    title += f"{model.name} / {shards}, {batch.kv}"
    title += f" pages of {batch.page}" if batch.page else " contiguous"
    return replace(batch, title=title + f", window {batch.window}" * bool(batch.window))


def _fits(batch: AttentionWorkload) -> bool:
    cache_bytes = sum(batch.keys) * batch.kv_heads * sum(batch.head_dim) * 2
    return (
        cache_bytes <= _MOST_CACHE_BYTES
        and batch.flops <= _MOST_FLOPS
        and sum(batch.queries) <= _MOST_TOKENS
    )


def draw(seed: int, batches: int) -> Iterator[AttentionWorkload]:
    """The kinds take turns. A shorter draw is the start of a longer one."""
    rng, kinds = random.Random(seed), list(_KINDS)
    for index in range(batches):
        tries = (_batch(rng, f"R{index + 1}", kinds[index % len(kinds)]) for _ in count())
        yield next(filter(_fits, tries))
