"""A built library at run time, to which kernels can be added."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..declare.archs import AnyArch
from ..declare.library import Library
from ..errors import KernelNotBuiltError, UserError, unknown
from ..plan.planning import Plan
from ..select.options import options_of
from .contents import fallback_variable
from .holdings import Holdings, Opener

if TYPE_CHECKING:
    from .adding import Adder

_GENERATOR = str(__package__).rpartition(".")[0]
_made: list[Installed] = []


def _open(path: Path, backend: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


class Installed(Holdings):
    """``extension`` is the module that holds the tables, and it has ``manifest_json()``.

    The added kernels are put into the tables at once, and a miss of ``require`` comes here. With
    ``lazy``, the library does that itself, with ``admit`` and ``load``. ``program`` gives the words
    of the library's own command, if it has one. ``flags`` and ``link_flags`` are for what lies
    elsewhere on the user's machine, such as torch's headers and libraries.
    """

    def __init__(
        self,
        library: Library,
        extension: ModuleType,
        *,
        flags: Sequence[str] = (),
        link_flags: Sequence[str] = (),
        program: Callable[[], Sequence[str]] | None = None,
        lazy: bool = False,
        opener: Opener = _open,
    ) -> None:
        super().__init__(library, extension, program or self._generators_program, opener)
        self._flags, self._link_flags, self._is_lazy = flags, link_flags, lazy
        _made.append(self)
        if not lazy:
            self.tables.on_miss(lambda point, implementation: self.serve([point], implementation))
            self.load_all()

    def refresh(self) -> bool:
        has_changed = super().refresh()
        if not self._is_lazy:
            self.load_all()
        return has_changed

    def add(self, select: str = "", **options: str) -> list[str]:
        """Compiles what the install lacks of these build options, and gives the kernels' names."""
        return self.add_planned(self.plan(select, **options))

    def plan(self, select: str = "", **options: str) -> Plan:
        """The options that are left out are those of the install."""
        known = [option.name for option in options_of(self.library)]
        for name in options.keys() - known:
            raise unknown("option", name, known)
        return self._adder().plan({"select": select, **options}, needs_compilers=False)

    def add_planned(
        self, plan: Plan, announce: Callable[[Sequence[str]], None] = lambda names: None
    ) -> list[str]:
        return self._adder().add(plan, announce, renew=True)

    def remove(self, text: str) -> list[str]:
        """Deletes the added kernels that a selector matches, or that a list of names has."""
        self.refresh()
        contents, words = self.inventory, text.split()
        by_name = all(word in contents.kernels for word in words)
        matches = words if by_name else [kernel.name for kernel in contents.matching(text)]
        names = [name for name in matches if name in contents.added]
        if not names:
            built_in = ": those that match are in the extension, so a rebuild removes them"
            raise UserError(f"no added kernel matches {text!r}{built_in if matches else ''}")
        self.cache.remove(names)
        return names

    def serve(self, points: Sequence[Any], backend: str, arch: AnyArch | None = None) -> None:
        """After a miss. It returns once the tables serve the points, or raises the miss.

        Another process may have added their kernels, or this one may compile them. ``backend``
        may also name one implementation.
        """
        self.refresh()
        if self._serves(points, backend, arch):
            return
        miss = self.inventory.miss(points, backend, arch)
        setting = os.environ.get(fallback_variable(self.library), "")
        if isinstance(miss, KernelNotBuiltError) and setting.strip().lower() == "build":
            self.build_for(miss)
            if self._serves(points, backend, arch):
                return
        raise miss

    def build_for(self, miss: KernelNotBuiltError, wider: Exception | None = None) -> None:
        """Adds what a miss asks for, or raises it with the reason why that cannot be done.

        ``wider`` also asks for what the caller needs next, which is added if that takes no longer.
        """
        from . import fallback

        fallback.build_for(self._adder(), miss, wider)

    def obstacle(self, miss: KernelNotBuiltError) -> KernelNotBuiltError | None:
        """What ``build_for`` would raise, as far as that is known without compiling."""
        from . import fallback

        return fallback.obstacle(self._adder(), miss)

    def _adder(self) -> Adder:
        from .adding import Adder  # which imports Jinja, of no use to a process that adds nothing

        return Adder(self, self._flags, self._link_flags)

    def _serves(self, points: Sequence[Any], place: str, arch: AnyArch | None) -> bool:
        library = self.library
        is_backend = place in library.backends

        def serves(point: Any) -> bool:
            family = library.family_of(point)
            kernels = (
                self.inventory.kernel(point, each.name)
                for each in family.implementations
                if (each.backend if is_backend else each.name) == place
                and not family.refusal(point, each.backend, each.name)
            )
            return any(kernel and kernel.runs_on(arch) for kernel in kernels)

        return all(map(serves, points))

    def _generators_program(self) -> list[str]:
        return [sys.executable, "-m", _GENERATOR, f"--library={self.sources.package}"]


def installed_by(module: str) -> Installed:
    """The one that importing a library's package, or a module of it, makes."""
    try:
        import_module(module)
    except ImportError as error:
        raise UserError(f"{module} cannot be imported: {error}") from None
    own = [each for each in _made if each.sources.package == module.partition(".")[0]]
    if not own:
        raise UserError(
            f"importing {module} makes no {_GENERATOR}.Installed, so it adds no kernels"
        )
    return own[-1]
