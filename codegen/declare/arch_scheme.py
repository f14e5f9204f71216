"""How a backend names its archs, and shares those of a build among implementations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from ..given import Given
from .archs import AnyArch, Target
from .compiler import Compiler
from .implementation import Implementation


@dataclass(frozen=True)
class Wishes:
    """Where a build's archs may come from, the strongest first."""

    named: Sequence[Given]  # by the `archs` option
    of_host: str  # the CMake project's own list
    oldest: str  # that the library's portable implementations run on
    listed: Sequence[str]  # by its implementations


@dataclass(frozen=True)
class Archs:
    """A backend's archs, where each is a name that its compiler takes in a flag."""

    pattern: str  # a regular expression that every name matches, such as "gfx[0-9a-f]+"
    flag: str  # such as "--offload-arch={}"
    default: tuple[str, ...] = ()  # with none, units are compiled for no arch in particular

    def parse(self, word: str) -> Sequence[AnyArch]:
        """The archs of one entry of a list."""
        if not re.fullmatch(self.pattern, word.lower()):
            raise UserError(f"{word!r} does not match {self.pattern}")
        return [word.lower()]

    def owns(self, word: object) -> bool:
        try:
            self.parse(str(word))
        except UserError:
            return False
        return True

    def choose(self, wishes: Wishes, compiler: Compiler | None) -> tuple[AnyArch, ...]:
        """The archs of a build. Raises NoArchLeft if the backend cannot be built for any."""
        words = wishes.named or list(Given(wishes.of_host).words())
        names = [word.text for word in words if self.owns(word.text)]
        chosen = names or self.default or wishes.listed
        return tuple(sorted({arch for name in chosen for arch in self.parse(name)}))

    def targets(
        self, implementations: Sequence[Implementation], archs: Sequence[Any], oldest: str
    ) -> dict[Implementation, Target]:
        """Shares a build's archs among one family's implementations. Some may get none."""
        listed = {i: {a for word in i.archs for a in self.parse(word)} for i in implementations}
        claimed = set().union(*listed.values())
        targets = {}
        for each, own in listed.items():
            taken = tuple(a for a in archs if (a in own if own else a not in claimed))
            if taken or not (own or archs):
                targets[each] = Target(taken, self.flags(taken))
        return targets

    def flags(self, archs: Sequence[AnyArch]) -> tuple[str, ...]:
        return tuple(self.flag.format(arch) for arch in archs)

    def runs(self, target: Mapping[str, Any], arch: Any) -> bool:
        """Whether a device runs a target of the manifest."""
        return not target["archs"] or str(arch) in target["archs"]

    def first(self, oldest: str) -> AnyArch | None:
        """An arch for an implementation that lists none."""
        return next(iter(self.default), None)

    def too_old(self, arch: Any, oldest: str, listed: Sequence[str]) -> str:
        """Why no build of a library can serve a device, or nothing."""
        return ""


class NoArchLeft(UserError):
    """None of the archs that a build was offered can be compiled for."""
