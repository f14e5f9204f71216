"""What a built extension holds, read from its manifest."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from . import archs, selector
from .axis import Axis
from .errors import KernelNotBuiltError
from .family import Family, Implementation
from .library import Library
from .rebuild import pip_command


@dataclass(frozen=True)
class Built:
    name: str
    family: Family[Any]
    implementation: Implementation
    point: Any  # folded
    row: int  # in its family's table
    entry: Mapping[str, Any]  # in the manifest
    target: Mapping[str, Any] | None = None  # its GPU archs

    def runs_on(self, arch: archs.Arch | None) -> bool:
        return arch is None or self.target is None or _runs(self.target, arch)

    @property
    def variant(self) -> str:
        general = self.family.kernel_name(self.point, self.implementation.name)
        return self.name.removeprefix(general).removeprefix("_")

    def matches(self, term: selector.Term) -> bool:
        """Whether it serves a point of the term. An axis that is left out matches everything."""
        named = {name: v for name, v in term.named.items() if name not in term.wildcards}
        for name in _PLACE_AXES:
            if name in named and self.entry[name] not in named.pop(name):
                return False
        if not all(hasattr(self.point, name) for name in named):
            return False
        rows = (dict(zip(named, row, strict=True)) for row in itertools.product(*named.values()))
        return any(self.family.fold(replace(self.point, **row)) == self.point for row in rows)


_PLACE_AXES = ("implementation", "backend")


class Inventory:
    def __init__(self, library: Library, manifest: Mapping[str, Any]) -> None:
        self.library, self.manifest = library, manifest
        self.kernels: dict[str, Built] = {}
        implementations = {each.name: each for each in library.implementations}
        rows: Counter[str] = Counter()
        for entry in (*manifest["kernels"], *manifest["always"]):
            point, name = library.point_of(entry), entry["name"]
            family, own = library.family_of(point), implementations[entry["implementation"]]
            target = entry.get("target") or manifest["targets"].get(own.name)
            self.kernels[name] = Built(
                name, family, own, family.fold(point), rows[family.name], entry, target
            )
            rows[family.name] += 1

    @property
    def requested(self) -> list[Any]:
        return [self.library.point_of(entry) for entry in self.manifest["requested"]]

    def kernel(self, point: Any, implementation: str) -> Built | None:
        """The general kernel that a valid point folds into, if it is built."""
        family = self.library.family_of(point)
        return self.kernels.get(family.kernel_name(family.fold(point), implementation))

    def candidates(self, point: Any, implementation: str) -> list[Built]:
        """All the built kernels that a valid point folds into, best first."""
        family = self.library.family_of(point)
        folded = family.fold(point)
        variants = family.variants(folded, implementation)
        names = (family.variant_name(folded, implementation, each) for each in variants)
        return [self.kernels[name] for name in names if name in self.kernels]

    def implementations(self, backend: str, arch: archs.Arch | None = None) -> list[str]:
        """Those that are built and run on a device. One made for this very arch comes first."""
        present = {kernel.implementation for kernel in self.kernels.values()}
        return [
            each.name
            for each in sorted(self.library.implementations, key=lambda each: each.arch is None)
            if each in present
            and each.backend == backend
            and (arch is None or _runs(self.manifest["targets"][each.name], arch))
        ]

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
        self, points: Sequence[Any], backend: str, arch: archs.Arch | None = None
    ) -> KernelNotBuiltError | ValueError:
        """What to raise for points that no kernel serves: ValueError if no build could."""
        library = self.library
        for point in points:
            if rule := library.family_of(point).refusal(point, backend):
                what = library.selector([point])
                return ValueError(f"no build serves {what}: {rule.reason} (rule {rule.name})")
        device = f"a GPU of arch {arch}" if arch else f"the {backend} backend"
        if arch and arch < archs.OLDEST:
            return ValueError(f"no build serves {device}: the kernels need {archs.OLDEST} or later")

        options, select = self.manifest["options"], self.selector(points)
        if backend not in options["backends"]:
            cause = f"this install was built without the {backend} backend"
        elif arch and not self.implementations(backend, arch):
            cause = f"the GPU's arch is {arch}, and this install was built for "
            cause += ", ".join(options["archs"])
        else:
            cause = f"this install has no kernel for {select} on {device}"
        return self.not_built(cause, select, backend, arch)

    def selector(self, points: Sequence[Any]) -> str:
        """What to add to a build for these points."""
        library = self.library
        wanted = library.selector(p for p in points if not library.family_of(p).always)
        return wanted or "; ".join(dict.fromkeys(f"op={point.op}" for point in points))

    def not_built(
        self, cause: str, select: str, backend: str, arch: archs.Arch | None = None
    ) -> KernelNotBuiltError:
        added = str(arch) if arch else None
        command = pip_command(self.manifest, select, backend, added, self.library.name)
        message = f"{cause}. To add it and keep what is built, run:\n  {command}"
        return KernelNotBuiltError(message, select or self.manifest["selector"])


def _runs(target: Mapping[str, Any], gpu: archs.Arch) -> bool:
    """Machine code runs on its own arch, and PTX on any that is at least as new."""
    if str(gpu) in target["archs"]:
        return True
    return target["ptx"] is not None and archs.parse(target["ptx"])[0] <= gpu
