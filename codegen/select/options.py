"""Build options, resolved against the environment and the machine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..declare.arch_scheme import NoArchLeft, Wishes
from ..declare.archs import AnyArch
from ..declare.backend import Backend
from ..declare.compiler import Compiler
from ..declare.library import Library
from ..declare.option import Config, Option, Options
from ..errors import UserError, notice, unknown
from ..given import Given
from . import config
from .packing import unpack

_SELECT = Option(
    "select", "a selector: terms of axis=values clauses, joined by ';'", unpack, adds=True
)
_CONFIG = Option("config", "a kernels.toml that holds these options, a preset's name, or none")
_BACKENDS = Option("backends", "the backends to build (default: those whose compiler is found)")
_ARCHS = Option(
    "archs",
    "the GPUs to compile for, such as 8.0;9.0 or pvc (default: from the environment or machine)",
)
MODEL = Option(
    "model", "a config.json, its folder or a Hugging Face id, or several with commas", adds=True
)
WINNERS = Option(
    "winners", "the file that `tune` writes, or none (default: beside the templates)", kept=str
)


@dataclass(frozen=True)
class Host:
    """What the build system has settled already, by backend."""

    compilers: Mapping[str, str] = field(default_factory=dict)
    archs: Mapping[str, str] = field(default_factory=dict)  # the default for the option
    needs_compilers: bool = True  # a plan does not


def options_of(library: Library) -> tuple[Option, ...]:
    return (_SELECT, _CONFIG, _BACKENDS, _ARCHS, *_own_options(library))


def _own_options(library: Library) -> tuple[Option, ...]:
    is_tuned = any(family.tuning for family in library.families)
    return (*library.options, *[MODEL] * bool(library.from_model), *[WINNERS] * is_tuned)


def load_file(path: Path, library: Library) -> Config:
    return config.load(path, [option.name for option in options_of(library) if option != _CONFIG])


def resolve(
    flags: Mapping[str, str],
    library: Library,
    host: Host | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Options:
    """A missing or empty option is read from its environment variable, and then from the file."""
    file = None
    name = _CONFIG.text(flags, library.name, environment)
    if name.lower() not in ("", "none"):
        file = load_file(config.find(name, library.presets), library)
        if not any(file.items(option.name) for option in options_of(library)):
            notice(f"{file.path} sets no option")

    def values(option: Option) -> Sequence[Given]:
        text = option.text(flags, library.name, environment)
        if text or option.adds or not file:
            return [Given(text)]
        return file.items(option.name) or [Given("")]

    def value(option: Option) -> str:
        given, *others = values(option)
        with given.blamed():
            if others:
                raise UserError(f"{option.name} takes one value")
            if option is WINNERS and given.text.lower() not in ("", "none"):
                return str(given.path.absolute())
            return option.normalise(given.text.strip())

    def words(option: Option) -> list[Given]:
        return [word for given in values(option) for word in given.words()]

    settings = {option.name: value(option) for option in _own_options(library)}
    compilers, usable = _toolchains(library, words(_BACKENDS), words(_ARCHS), host or Host())
    for option in library.options:
        setting = settings[option.name]
        if option.backend not in ("", *compilers) and setting != option.normalise(""):
            raise UserError(
                f"{option.name}={setting} needs the {option.backend} backend: add it to backends"
            )
    found = {backend: compiler for backend, compiler in compilers.items() if compiler}
    return Options(value(_SELECT), tuple(compilers), usable, settings, found, file)


def _toolchains(
    library: Library, backends: list[Given], arch_list: list[Given], host: Host
) -> tuple[dict[str, Compiler | None], tuple[AnyArch, ...]]:
    """The backends to build, each with its own compiler if it has one, and their archs."""
    named = {given.text.lower(): given for given in backends}
    for name, given in named.items():
        if name not in library.backends:
            raise UserError(f"{given.where}{unknown('backend', name, library.backends)}")
    wanted = [library.backend(name) for name in library.backends if not named or name in named]
    if any(backend.archs for backend in wanted):
        _check_archs(library, arch_list)

    compilers = {}
    archs: list[AnyArch] = []
    for backend in wanted:
        name = backend.name
        own = [word for word in arch_list if backend.archs and backend.archs.owns(word.text)]
        compiler, usable, problem = _toolchain(library, backend, own, name in named, host)
        if not problem:
            compilers[name] = compiler
            archs += usable
        elif named:
            raise UserError(f"{named[name].where}backends names {name}, but {problem}")
        elif backend.usual:
            notice(f"the {name} backend is left out: {problem}")
    if not compilers:
        raise UserError("no backend is left to build")
    return compilers, tuple(archs)


def _toolchain(
    library: Library, backend: Backend, arch_list: list[Given], is_named: bool, host: Host
) -> tuple[Compiler | None, Sequence[AnyArch], str]:
    """A backend's compiler and archs, or else why a build may go without the backend."""
    name = backend.name
    others = ",".join(each for each in library.backends if not library.backend(each).find)
    way_out = f". To build without {name}, set backends={others}" if others else ""
    try:
        compiler = backend.find(host.compilers.get(name, "")) if backend.find else None
    except UserError as error:
        raise UserError(f"{error}{way_out}") from None
    if backend.find and not compiler:
        is_expected = is_named or arch_list or (backend.has_device and backend.has_device())
        if not is_expected or (is_named and host.needs_compilers):
            return None, (), backend.missing + way_out * is_named
        if host.needs_compilers:
            reason = "archs names its devices" if arch_list else "this machine has a GPU for it"
            raise UserError(f"{name} cannot be built, though {reason}: {backend.missing}{way_out}")
        notice(f"a build with the {name} backend needs its compiler, but {backend.missing}")
    if not backend.archs:
        return compiler, (), ""
    wishes = Wishes(
        arch_list, host.archs.get(name, ""), library.oldest(name), library.listed_archs(name)
    )
    try:
        return compiler, backend.archs.choose(wishes, compiler), ""
    except NoArchLeft as error:
        if not (arch_list or is_named or backend.has_device):
            return None, (), str(error)
        raise UserError(f"{arch_list[0].where if arch_list else ''}{error}{way_out}") from None


def _check_archs(library: Library, words: list[Given]) -> None:
    for word in words:
        with word.blamed():
            parse_archs(library, word.text)


def parse_archs(library: Library, word: str) -> Sequence[AnyArch]:
    """The archs of one entry of the ``archs`` option, for whichever backend has them."""
    problems = []
    for scheme in filter(None, (library.backend(name).archs for name in library.backends)):
        try:
            return scheme.parse(word)
        except UserError as error:
            problems.append(str(error))
    raise UserError(f"archs: {'; '.join(problems)}")
