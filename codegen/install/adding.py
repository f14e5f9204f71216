"""Works out which kernels of a selection an install lacks, and compiles those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..compile.backends import cuda_toolkit
from ..compile.kit import digest
from ..compile.recipes import Recipe
from ..compile.toolchain import cpu_features
from ..declare.family import Kernel
from ..emit import writer
from ..errors import UserError
from ..plan import report
from ..plan.planning import Plan, make_plan
from ..select import config
from ..select.options import Host, load_file, options_of, resolve
from .cache import Record
from .compilation import Addition, Commands, compile_additions
from .holdings import Holdings


@dataclass(frozen=True)
class Adder:
    holdings: Holdings
    flags: Sequence[str]  # the library's, beyond those of its build
    link_flags: Sequence[str]

    def plan(self, given: Mapping[str, str], needs_compilers: bool = True) -> Plan:
        """The build options of the environment play no part: they were meant for pip."""
        library, built = self.holdings.library, self.holdings.inventory.manifest
        given = {name: text for name, text in given.items() if text.strip()}
        backends = given.get("backends") or ",".join(built["options"]["backends"])
        gpus = cuda_toolkit.present_gpus() if "cuda" in library.backends else ""
        defaults = {"backends": backends, "archs": ";".join([*built["options"]["archs"], gpus])}
        for option in library.options:
            if not option.adds and option.backend in backends.lower():
                defaults[option.name] = option.kept(built["options"].get(option.name, ""))
        if file := given.get("config"):
            settings = load_file(config.find(file, library.presets), library)
            defaults = {name: text for name, text in defaults.items() if not settings.items(name)}
        elif not any(option.adds and option.name in given for option in options_of(library)):
            defaults["select"] = built["selector"]
        host = Host(needs_compilers=needs_compilers)
        return make_plan(library, resolve(defaults | given, library, host, environment={}))

    def add(self, plan: Plan, announce: Callable[[Sequence[str]], None], renew: bool) -> list[str]:
        """Gives the names of the kernels that this very process compiled.

        With ``renew``, kernels that another compiler or other flags added are compiled again.
        """
        holdings, cache = self.holdings, self.holdings.cache
        holdings.refresh()
        is_complete = not any(self._lacks(kernel, renew) for kernel in plan.all_kernels)
        if is_complete and not renew:
            return []
        has_begun = False
        try:
            if is_complete and not self._additions(plan, renew):
                return []
            self.commands(plan, self._candidates(plan, renew))  # before any folder is made
            with cache.locked(), cache.scratch() as scratch:
                holdings.refresh()  # whoever had the lock before may have compiled the same kernels
                if additions := self._additions(plan, renew):
                    headers = writer.render_headers(plan)
                    holdings.sources.require_matching_headers(headers)
                    writer.write(headers, scratch)
                    has_begun = True
                    announce([each.kernel.name for each in additions])
                    compile_additions(plan, additions, cache, scratch, self._publisher(plan))
                return [each.kernel.name for each in additions]
        except (UserError, OSError) as error:
            if is_complete and not has_begun:  # such as a shipped cache, which serves as it is
                return []
            if isinstance(error, UserError):
                raise
            raise UserError(
                f"cannot write to {cache.root} ({error.strerror or error}): set {cache.variable} "
                "to a folder of your own that has room"
            ) from None
        finally:
            holdings.refresh()

    def commands(self, plan: Plan, kernels: Sequence[Kernel[Any]]) -> dict[str, Commands]:
        """Those of each backend. Raises UserError if something rules out a build."""
        sources, found = self.holdings.sources, {}
        sources.require_matching_extension()
        self.holdings.cache.require_usable()
        for backend in dict.fromkeys(kernel.backend for kernel in kernels):
            compiler = plan.options.compilers.get(backend.name)
            if compiler and backend.problem and (problem := backend.problem(compiler)):
                raise UserError(f"{compiler.path} is no use here, as {problem}")
            recipe = Recipe.of(backend, compiler, sources.kit.variables)
            flags = [*sources.flags(backend), *self.flags]
            found[backend.name] = Commands(recipe, sources, flags, self.link_flags)
        return found

    def _lacks(self, kernel: Kernel[Any], for_later: bool) -> bool:
        """For any GPU of the plan. Later processes lack one that has been loaded and removed."""
        inventory = self.holdings.inventory
        built, record = inventory.kernels.get(kernel.name), inventory.added.get(kernel.name)
        if built is None or not self.holdings.admit(kernel.name):
            return True
        is_gone = for_later and record is not None and not self.holdings.cache.is_intact(record)
        return is_gone or not all(map(built.runs_on, kernel.target.archs))

    def _candidates(self, plan: Plan, renew: bool) -> list[Kernel[Any]]:
        added = self.holdings.inventory.added if renew else {}
        return [k for k in plan.all_kernels if self._lacks(k, renew) or k.name in added]

    def _additions(self, plan: Plan, renew: bool) -> list[Addition]:
        kernels = self._candidates(plan, renew)
        commands = self.commands(plan, kernels) if kernels else {}
        additions = (Addition.of(plan, k, commands[k.backend.name]) for k in kernels)
        return [
            each for each in additions if self._lacks(each.kernel, renew) or self._is_stale(each)
        ]

    def _is_stale(self, addition: Addition) -> bool:
        record = self.holdings.inventory.added[addition.kernel.name]
        # To compile it for other archs could take it from a GPU that it serves now.
        return record.key != addition.key and record.target == _target_of(addition.kernel)

    def _publisher(self, plan: Plan) -> Callable[[Addition, Path], None]:
        library, cache = plan.library, self.holdings.cache
        contents: dict[str, Any] = report.contents(plan)
        entries = {entry["name"]: entry for entry in (*contents["kernels"], *contents["always"])}

        def publish(addition: Addition, path: Path) -> None:
            cache.require_same_sources()
            kernel, data = addition.kernel, path.read_bytes()
            earlier = self.holdings.inventory.added.get(kernel.name)
            points = [
                *kernel.requested,
                *map(library.point_of, earlier.requested if earlier else ()),
            ]
            is_native = any("=native" in word for word in addition.command)
            record = Record(
                entries[kernel.name],
                [library.fields(point) for point in library.ordered(points)],
                _target_of(kernel),
                addition.commands.recipe.compiler_name,
                addition.key,
                len(data),
                digest(data),
                sorted(cpu_features()) if is_native else [],
            )
            cache.publish(record, path)

        return publish


def _target_of(kernel: Kernel[Any]) -> dict[str, object] | None:
    return kernel.target.as_data() if kernel.target.archs else None
