"""One term of a selector, as rules and defaults see it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

_NO_AXIS = object()


@dataclass(frozen=True)
class Term:
    """``axis=values`` clauses. Wildcards are kept apart from the values that were spelled out."""

    origin: str  # what messages call it
    named: Mapping[str, tuple[Hashable, ...]]
    wildcards: frozenset[str] = frozenset()
    excludes: bool = False
    optional: bool = False  # yielding no kernel is then a notice, and no error
    # What was typed, since families may read one word differently.
    words: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def gives(self, axis: str) -> bool:
        return axis in self.named or axis in self.wildcards

    def matches(self, point: object) -> bool:
        return all(
            axis in self.wildcards or getattr(point, axis, _NO_AXIS) in values
            for axis, values in self.named.items()
        )
