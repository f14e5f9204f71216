"""The sizes of a causal batch, and the work that they make."""

from dataclasses import dataclass

from kernelcut.codegen.families.attention import DTYPES, OPS, Point, make_point

_MOST_DECODE_QUERIES = 8


@dataclass(frozen=True, kw_only=True)
class Shape:
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    page: int | None = None
    heads: int = 32
    kv_heads: int = 8
    head_dim: tuple[int, int] = (128, 128)
    q: str = "bf16"
    kv: str = "bf16"
    device: str = "cuda"
    window: int | None = None  # the keys that a query sees, its own included
    softcap: float = 0.0
    sinks: bool = False
    num_splits: int = 0  # kernelcut's; a peer chooses its own

    @property
    def is_plain(self) -> bool:
        """Whether the causal mask is all that a peer must apply."""
        return not (self.window or self.softcap or self.sinks)

    @property
    def flops(self) -> int:
        lengths = zip(self.queries, self.keys, strict=True)
        pairs = sum(self._pairs(keys) - self._pairs(keys - queries) for queries, keys in lengths)
        return 2 * pairs * self.heads * sum(self.head_dim)

    def _pairs(self, tokens: int) -> int:
        """Of a query and a key that it sees, among a sequence's first tokens."""
        growing = min(tokens, self.window or tokens)
        return growing * (growing + 1) // 2 + (tokens - growing) * growing

    @property
    def kv_bytes(self) -> int:
        lengths = zip(self.queries, self.keys, strict=True)
        seen = sum(min(keys, queries - 1 + (self.window or keys)) for queries, keys in lengths)
        return seen * self.kv_heads * sum(self.head_dim) * DTYPES[self.kv].bits // 8

    @property
    def points(self) -> list[Point]:
        """What a build must serve for each sequence to get its own kind of kernel."""
        ops = {"decode" if count <= _MOST_DECODE_QUERIES else "prefill" for count in self.queries}
        return [
            make_point(op=op, q=self.q, kv=self.kv, head_dim=self.head_dim, page=self.page)
            for op in OPS
            if op in ops
        ]
