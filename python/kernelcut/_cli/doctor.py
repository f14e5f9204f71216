"""``kernelcut doctor``: whether this install can run here, be rebuilt here, and serve a model."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from kernelcut.codegen import Arch, Inventory, KernelNotBuiltError, UserError
from kernelcut.codegen.compile import toolchain
from kernelcut.codegen.compile.backends import BACKENDS, cuda_toolkit
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.families._sources import model_files, models
from kernelcut.codegen.families.capabilities import slow_prefill_note
from kernelcut.codegen.families.dtypes import DTYPES
from kernelcut.codegen.given import Given
from kernelcut.codegen.plan.report import table
from kernelcut.codegen.select.selection import points_of
from kernelcut.integrations.vllm import _report as vllm_report

_OLDEST_TORCH = "2.10"

_Place = tuple[str, Arch | None]  # a backend, and the arch of a GPU


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "note", "problem"]  # only a problem makes the command fail
    message: str
    select: str = ""  # what to add to the build, if that is the fix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="", help="models to serve, as in the build option")
    parser.add_argument("--vllm", metavar="ARGS", help="the arguments of a `vllm serve` to check")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    checks = list(_checks(list(Given(args.model).split(","))))
    if args.vllm is not None:
        checks += [Check("vllm", *finding) for finding in vllm_report.findings(args.vllm)]
    healthy = all(check.status != "problem" for check in checks)
    if args.json:
        print(json.dumps({"schema": 1, "ok": healthy, "checks": list(map(asdict, checks))}))
    else:
        print(*table([(c.status, c.name, c.message) for c in checks], indent=""), sep="\n")
    return 0 if healthy else 1


def _checks(named_models: Sequence[Given]) -> Iterator[Check]:
    yield from _compilers()
    torch_check, gpus = _torch()
    yield torch_check
    try:
        from kernelcut._runtime.manifest import inventory
    except ImportError as error:
        yield Check("install", "problem", f"the extension does not load: {error}")
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the cache's problems, which get lines of their own
        built = inventory()
    options = built.manifest["options"]
    archs = ""
    for backend, kind in (("cuda", "CUDA arch"), ("sycl", "Intel GPU")):
        scheme = LIBRARY.backend(backend).archs
        if own := [arch for arch in options["archs"] if scheme and scheme.owns(arch)]:
            archs += f", {kind} {', '.join(own)}"
    backends = ", ".join(options["backends"])
    yield Check("install", "ok", f"{len(built.kernels)} kernels for {backends}{archs}")
    yield from _added_kernels()
    yield from _driver(built)
    yield from _gpus(built, gpus)
    if "sycl" in options["backends"]:
        yield sycl()
    yield from _switches()

    gpu_archs = list(dict.fromkeys(arch for _, arch in gpus))
    places = [
        (backend, arch)
        for backend in options["backends"]
        for arch in (gpu_archs if backend == "cuda" and gpus else [None])
    ]
    for model in models.read(named_models, _refusal):
        yield from _model(built, model, places)


def _compilers() -> Iterator[Check]:
    """Running needs none of them, so a missing one is only a note."""
    if host := toolchain.host_compiler():
        yield Check("c++", "ok", host)
    else:
        named = os.environ.get("CXX") or "c++"
        yield Check("c++", "note", f"{named} was not found, so nothing can be built here")
    for name, backend in BACKENDS.items():
        if backend.find is None:
            continue
        try:
            compiler, missing = backend.find(""), backend.missing
        except UserError as error:
            compiler, missing = None, str(error)
        if compiler:
            about = f"{compiler.vendor} {compiler.version} at {compiler.path}"
            yield Check(f"{name} compiler", "ok", about)
        else:
            yield Check(f"{name} compiler", "note", f"{missing}, so {name} cannot be built here")
    if cache := shutil.which("ccache") or shutil.which("sccache"):
        yield Check("compiler cache", "ok", cache)
    else:
        yield Check("compiler cache", "note", "ccache or sccache would make rebuilds faster")


def _torch() -> tuple[Check, list[tuple[str, Arch]]]:
    """The check, and the name and arch of each GPU that torch can use."""
    try:
        import torch
    except (ImportError, OSError) as error:
        return Check("torch", "problem", f"it does not load: {error}"), []
    version = torch.__version__
    if version < _OLDEST_TORCH:  # torch compares its version by numbers
        return Check("torch", "problem", f"{version}, but {_OLDEST_TORCH} or later is needed"), []
    gpus = [
        (torch.cuda.get_device_name(index), Arch(*torch.cuda.get_device_capability(index)))
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    if not gpus and cuda_toolkit.present_gpus():
        cause = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "no CUDA"
        return Check("torch", "note", f"{version} cannot use this machine's GPUs: {cause}"), []
    return Check("torch", "ok", str(version)), gpus


def _added_kernels() -> Iterator[Check]:
    from kernelcut._runtime.manifest import INSTALLED

    problems = INSTALLED.problems()
    if INSTALLED.inventory.added and not problems:
        count = len(INSTALLED.inventory.added)
        yield Check("added kernels", "ok", f"{count} in {INSTALLED.cache.folder}")
    for problem in problems:
        yield Check("added kernels", "problem", problem)


def _driver(built: Inventory) -> Iterator[Check]:
    """torch may run on a driver that is too old for the toolkit that built these kernels."""
    added = (kernel.entry.get("compiler") for kernel in built.kernels.values() if kernel.target)
    compilers = {built.manifest.get("compilers", {}).get("cuda"), *added}
    problems = {cuda_toolkit.driver_problem(compiler) for compiler in compilers if compiler}
    for problem in sorted(filter(None, problems)):
        yield Check("driver", "problem", problem)


def _gpus(built: Inventory, gpus: Sequence[tuple[str, Arch]]) -> Iterator[Check]:
    backends = built.manifest["options"]["backends"]
    if not gpus and "cuda" in backends:
        yield Check("gpu", "note", "torch finds none, so the CUDA kernels cannot run here")
    for name, arch in dict.fromkeys(gpus):
        if implementations := built.implementations("cuda", arch):
            yield Check("gpu", "ok", f"{name}, arch {arch}, runs {implementations[0]}")
            if note := slow_prefill_note(arch, implementations):
                yield Check("prefill speed", "note", note)
        else:
            # An install without CUDA may be meant for the CPU.
            status: Literal["note", "problem"] = "problem" if "cuda" in backends else "note"
            yield Check("gpu", status, f"{name}: {built.miss([], 'cuda', arch)}")


def sycl() -> Check:
    from kernelcut._runtime import sycl

    if problem := sycl.problem():
        return Check("sycl", "problem", problem)
    return Check("sycl", "ok", ", ".join(sycl.devices()))


def _switches() -> Iterator[Check]:
    """A mistake in one makes every call raise, however good the install."""
    from kernelcut._runtime.routing import Router

    router = Router()
    try:
        disabled = router.disabled
    except ValueError as error:
        yield Check("switches", "problem", str(error))
        return
    if disabled:
        yield Check("switches", "note", f"KERNELCUT_DISABLE turns off {len(disabled)} kernels")
    if router.switches.build:
        yield Check("switches", "note", "a call that has no kernel compiles it")
    elif router.switches.fallback:
        yield Check("switches", "note", "the slow reference serves calls that have no kernel")


def _refusal(keywords: dict[str, Any]) -> str:
    from kernelcut.integrations._layer import refusal

    return refusal(keywords)


def _model(built: Inventory, model: models.Model, places: Sequence[_Place]) -> Iterator[Check]:
    needs = model.needs
    if needs.fault:
        yield Check("model", "problem", f"{model.name} cannot run on kernelcut: {needs.fault}")
        return
    if needs.unbuilt:
        message = f"only the config of {model.name} was read: {needs.unbuilt}"
        yield Check("transformers", "note", message)
    for notice in needs.notices:
        yield Check("config", "note", f"{model.name}: {notice}")

    default = needs.loaded_as or model_files.dtype_of_weights(model.given)
    needed = {dtype: _points(model, dtype) for dtype in dict.fromkeys((default, *needs.dtypes))}
    checks = [_served(built, model.name, needed, *place) for place in places]
    is_served = any(check.status == "ok" for check in checks)
    for check in checks:
        if check.status == "ok" and needs.unbuilt:
            unsure = "if its fields mean what they usually do"
            yield Check("model", "note", f"{unsure}, {check.message}")
        elif check.status == "problem" and is_served and not check.select:
            yield replace(check, status="note")  # no build could mend it, and it runs elsewhere
        else:
            yield check


def _points(model: models.Model, dtype: str) -> list[Any]:
    """Less those of a part that is not essential, if no build could serve them."""
    needs = replace(model.needs, shapes=[*model.needs.shapes, *model.needs.layers])
    kept = (
        point
        for term in models.terms_of(replace(model, needs=needs), (dtype,))
        for point in points_of(LIBRARY, term, {})
        # The CPU can serve every point that any backend can.
        if not (term.optional and LIBRARY.family_of(point).refusal(point, "cpu"))
    )
    return list(dict.fromkeys(kept))


def _served(
    built: Inventory, model: str, needed: dict[str, list[Any]], backend: str, arch: Arch | None
) -> Check:
    """``needed`` has the points of each dtype, first those of the one that the model loads in."""
    implementations = built.implementations(backend, arch)
    refused, lacking = {}, {}
    for dtype, points in needed.items():
        refused[dtype] = [p for p in points if LIBRARY.family_of(p).refusal(p, backend)]
        lacking[dtype] = [
            point
            for point in points
            if point not in refused[dtype]
            and not any(
                k and k.runs_on(arch) for k in (built.kernel(point, i) for i in implementations)
            )
        ]
    default = next(iter(needed))
    served = [dtype for dtype in needed if not refused[dtype] and not lacking[dtype]]
    subject = f"{model} on {backend}" + (f" arch {arch}" if arch else "")
    if default in served:
        others = ", ".join(dtype for dtype in needed if dtype not in served)
        message = f"{subject} is served in {', '.join(served)}" + (others and f", not in {others}")
        return Check("model", "ok", message)

    missing = lacking[default]
    if refused[default] and not served:  # another dtype may be all that this backend can take
        missing = [point for dtype in needed if not refused[dtype] for point in lacking[dtype]]
    error = built.miss(missing or refused[default], backend, arch)
    fix = error.select if isinstance(error, KernelNotBuiltError) else ""
    if not refused[default] and _is_compiled_on_a_miss(error):
        return Check(
            "model", "ok", f"{subject} is served, once its first calls have compiled {fix}"
        )
    if served:
        subject += f" needs dtype=torch.{DTYPES[served[-1]].torch}: in its default, {default}, it"
    return Check("model", "problem", f"{subject} is not served: {error}", fix)


def _is_compiled_on_a_miss(error: Exception) -> bool:
    from kernelcut._runtime.manifest import INSTALLED
    from kernelcut._runtime.switches import Switches

    with suppress(ValueError):  # a mistaken switch has a line of its own
        if Switches.from_environment().build and isinstance(error, KernelNotBuiltError):
            return INSTALLED.obstacle(error) is None
    return False
