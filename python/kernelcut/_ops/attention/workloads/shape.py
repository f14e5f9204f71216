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

    @property
    def flops(self) -> int:
        pairs = sum(q * k - q * (q - 1) // 2 for q, k in zip(self.queries, self.keys, strict=True))
        return 2 * pairs * self.heads * sum(self.head_dim)

    @property
    def kv_bytes(self) -> int:
        return sum(self.keys) * self.kv_heads * sum(self.head_dim) * DTYPES[self.kv].bits // 8

    @property
    def points(self) -> list[Point]:
        """What a build must serve for each sequence to get its own kind of kernel."""
        ops = {"decode" if count <= _MOST_DECODE_QUERIES else "prefill" for count in self.queries}
        return [
            make_point(op=op, q=self.q, kv=self.kv, head_dim=self.head_dim, page=self.page)
            for op in OPS
            if op in ops
        ]
