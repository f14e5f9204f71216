"""One way to compile a family's kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ..given import Given
from .archs import Arch
from .axis import Settings


@dataclass(frozen=True, init=False)
class Implementation:
    """``archs`` are those that it is written for, spelled as its backend does: "9.0a", "8.0+PTX".

    With none, it takes the archs that the other implementations of its family leave. An ``Arch``
    in the place of the list stands for that arch with all of its own instructions.
    """

    name: str
    backend: str
    archs: tuple[str, ...]
    flags: tuple[str, ...]  # for the compiler
    units_of: str  # another implementation, whose units hold this one's kernels too
    wanted: Callable[[Settings], bool] = field(compare=False)  # by the library's own options

    def __init__(
        self,
        name: str,
        backend: str,
        archs: Arch | str | Iterable[str | Arch] = (),
        *,
        flags: str | Sequence[str] = (),
        units_of: str = "",
        wanted: Callable[[Settings], bool] = lambda _: True,
    ) -> None:
        if isinstance(archs, Arch):
            archs = f"{archs}a"
        words = Given(archs if isinstance(archs, str) else " ".join(map(str, archs))).words()
        vars(self).update(
            name=name,
            backend=backend,
            archs=tuple(dict.fromkeys(word.text for word in words)),
            flags=tuple(flags.split() if isinstance(flags, str) else flags),
            units_of=units_of,
            wanted=wanted,
        )
