"""What a built extension holds, read from its manifest."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..declare.arch_scheme import Archs
from ..declare.archs import AnyArch
from ..declare.axis import Axis
from ..declare.family import Family, Implementation, Rule
from ..declare.library import Library
from ..declare.option import Options
from ..declare.term import Term
from ..errors import KernelNotBuiltError
from ..select import selector
from ..select.rebuilding import options_for
from .rebuild import pip_command


@dataclass(frozen=True)
class Built:
    name: str
    family: Family[Any]
    implementation: Implementation
    point: Any  # folded
    entry: Mapping[str, Any]  # in the manifest
    target: Mapping[str, Any] | None = None  # its archs
    scheme: Archs | None = None  # of its backend

    def runs_on(self, arch: AnyArch | None) -> bool:
        return not (arch and self.target and self.scheme) or self.scheme.runs(self.target, arch)

    @property
    def variant(self) -> str:
        general = self.family.kernel_name(self.point, self.implementation.name)
        return self.name.removeprefix(general).removeprefix("_")

    def matches(self, term: Term) -> bool:
        """Whether it serves a point of the term. An axis that is left out matches everything."""
        named = {name: v for name, v in term.named.items() if name not in term.wildcards}
        for name in _PLACE_AXES:
            if name in named and self.entry[name] not in named.pop(name):
                return False
        if not all(hasattr(self.point, name) for name in named):
            return False
        rows = (dict(zip(named, row, strict=True)) for row in itertools.product(*named.values()))
        points = (replace(self.point, **row) for row in rows)
        return any(self.family.fold(p, self.implementation.name) == self.point for p in points)


_PLACE_AXES = ("implementation", "backend")


class Inventory:
    def __init__(self, library: Library, manifest: Mapping[str, Any]) -> None:
        self.library, self.manifest = library, manifest
        self.kernels: dict[str, Built] = {}
        self._points: dict[tuple[Family[Any], str], set[Any]] = defaultdict(set)
        for entry in (*manifest["kernels"], *manifest["always"]):
            point, name = library.point_of(entry), entry["name"]
            family = library.family_of(point)
            (own,) = (i for i in family.implementations if i.name == entry["implementation"])
            own_target = None if "target" in family.axis else entry.get("target")
            target = own_target or manifest["targets"].get(own.name)
            # A second pass of the folds could move a point that they have already made.
            is_folded = type(family).describe is Family.describe
            folded = point if is_folded else family.fold(point, own.name)
            scheme = library.backend(own.backend).archs
            self.kernels[name] = Built(name, family, own, folded, entry, target, scheme)
            self._points[family, own.name].add(self.kernels[name].point)

    @property
    def requested(self) -> list[Any]:
        return [self.library.point_of(entry) for entry in self.manifest["requested"]]

    def kernel(self, point: Any, implementation: str) -> Built | None:
        """The general kernel that serves a valid point, if one is built."""
        return next((k for k in self.candidates(point, implementation) if not k.variant), None)

    def candidates(self, point: Any, implementation: str) -> list[Built]:
        """All the built kernels that serve a valid point, best first."""
        family = self.library.family_of(point)
        built = self._points.get((family, implementation), ())
        served = family.serving(family.fold(point, implementation), implementation, built)
        variants = () if served is None else family.variants(served, implementation)
        names = (family.variant_name(served, implementation, each) for each in variants)
        return [self.kernels[name] for name in names if name in self.kernels]

    def implementations(self, backend: str, arch: AnyArch | None = None) -> list[str]:
        """Those with a kernel that runs on a device, best first.

        A family's preference decides, and after it one made for this very arch comes first.
        """
        ranks: dict[str, tuple[int, bool, bool]] = {}
        for kernel in self.kernels.values():
            own, preference = kernel.implementation, kernel.family.preference
            if own.backend == backend and own.name not in ranks and kernel.runs_on(arch):
                by_ptx = bool(arch and kernel.target and str(arch) not in kernel.target["archs"])
                place = (
                    preference.index(own.name) - len(preference) if own.name in preference else 0
                )
                ranks[own.name] = (place, by_ptx, not own.archs)
        declared = (each.name for each in self.library.implementations if each.name in ranks)
        return sorted(declared, key=ranks.__getitem__)

    def matching(self, text: str) -> list[Built]:
        """The kernels that a selector matches. It may also name an implementation or a backend."""
        library = self.library
        places = ([each.name for each in library.implementations], library.backends)
        axes = (*library.axes, *map(Axis.of_names, _PLACE_AXES, places))
        terms = selector.parse(text, axes)
        inclusions = [term for term in terms if not term.excludes]
        return [
            kernel
            for kernel in self.kernels.values()
            if (not inclusions or any(map(kernel.matches, inclusions)))
            and not any(kernel.matches(term) for term in terms if term.excludes)
        ]

    def miss(
        self, points: Sequence[Any], backend: str, arch: AnyArch | None = None
    ) -> KernelNotBuiltError | ValueError:
        """What to raise for points that no kernel serves: ValueError if no build could.

        ``backend`` may also name one implementation.
        """
        library, named = self.library, []
        if backend not in library.backends:
            named = [each for each in library.implementations if each.name == backend]
            backend = named[0].backend if named else backend
        device = f"a GPU of arch {arch}" if arch else f"the {backend} backend"
        for point in points:
            if rule := self._refusal(point, backend, arch, [each.name for each in named]):
                return ValueError(f"no build serves {library.selector([point])}: {rule.because}")
        if arch and (why := library.too_old(backend, arch)):
            return ValueError(f"no build serves {device}: {why}")
        families = list(library.by_family(points))
        for family in families:
            if arch and not self.takers(family, backend, arch):
                return ValueError(f"no build serves {device}: {family.name} has no kernel for it")

        options, select = self.manifest["options"], self.selector(points)
        if backend not in options["backends"]:
            cause = f"this install was built without the {backend} backend"
        elif arch and not self.implementations(backend, arch):
            cause = f"the GPU's arch is {arch}, and this install was built for "
            cause += ", ".join(options["archs"])
        else:
            cause = f"this install has no kernel for {select} on {device}"
        if named and not arch:
            arch = (
                library.arch_for(named[0])
                if named[0].name not in self.manifest["targets"]
                else None
            )
        return self.not_built(cause, select, backend, arch)

    def takers(self, family: Family[Any], backend: str, arch: AnyArch) -> list[Implementation]:
        """The implementations that a build for a device would have."""
        settings = self.manifest["options"]
        return list(
            self.library.targets(family.implementations, Options("", (backend,), (arch,), settings))
        )

    def _refusal(
        self, point: Any, backend: str, arch: AnyArch | None, named: Sequence[str]
    ) -> Rule | None:
        family = self.library.family_of(point)
        if arch and not named:
            device = Options("", (backend,), (arch,), self.manifest["options"])
            named = [each.name for each in self.library.able(family, device)]
        return family.refusal(point, backend, *named)

    def selector(self, points: Sequence[Any]) -> str:
        """What to add to a build for these points."""
        library = self.library
        wanted = library.selector(p for p in points if not library.family_of(p).always)
        return wanted or "; ".join(dict.fromkeys(f"op={point.op}" for point in points))

    def rebuild_command(self, select: str, backend: str, arch: AnyArch | None) -> str:
        wanted = (self.manifest, select, backend, str(arch) if arch else None)
        rebuild = self.library.rebuild
        return rebuild(options_for(*wanted)) if rebuild else pip_command(*wanted)

    def not_built(
        self, cause: str, select: str, backend: str, arch: AnyArch | None = None
    ) -> KernelNotBuiltError:
        command = self.rebuild_command(select, backend, arch)
        message = f"{cause}. To add it and keep what is built, run:\n  {command}"
        return KernelNotBuiltError(message, select or self.manifest["selector"])
