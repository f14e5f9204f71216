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

    With none, it takes the archs that the other implementations of its family leave. ``arch`` is
    short for one arch with all of that arch's own instructions.
    """

    name: str
    backend: str
    arch: Arch | None
    archs: tuple[str, ...]
    flags: tuple[str, ...]  # for the compiler
    wanted: Callable[[Settings], bool] = field(compare=False)  # by the library's own options

    def __init__(
        self,
        name: str,
        backend: str,
        arch: Arch | None = None,
        *,
        archs: str | Iterable[str | Arch] = (),
        flags: str | Sequence[str] = (),
        wanted: Callable[[Settings], bool] = lambda _: True,
    ) -> None:
        if arch is not None and not isinstance(arch, Arch):
            arch, archs = None, arch
        listed = archs if isinstance(archs, str) else " ".join(map(str, archs))
        words = Given(f"{arch or ''} {listed}").words()
        vars(self).update(
            name=name,
            backend=backend,
            arch=arch,
            archs=tuple(dict.fromkeys(word.text for word in words)),
            flags=tuple(flags.split() if isinstance(flags, str) else flags),
            wanted=wanted,
        )
