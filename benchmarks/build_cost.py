"""Times cold builds beside the plan's estimates: python benchmarks/build_cost.py [CASE ...]

Each is a whole ``pip wheel`` with no compiler cache. The estimates leave out the time to install
the build's requirements, and so do the builds, unless ``--isolated`` is given. ``--record`` also
puts what each unit took into the record that the estimates come from.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_MB = 1 << 20

# The fields of Llama-3.1-8B that choose its kernels.
_LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "torch_dtype": "bfloat16"}
_HOPPER = {"backends": "cpu,cuda", "archs": "9.0"}
_CASES = {
    "llama": {"model": "llama", **_HOPPER},
    "llama-fp8": {"model": "llama", "fp8": "on", **_HOPPER},
    "default": _HOPPER,
    "llama-sycl": {"model": "llama", "backends": "cpu,sycl"},
    "llama-sm80": {"model": "llama", "backends": "cuda", "archs": "8.0"},
    "deepseek": {
        "select": "q=bf16 op=prefill head_dim=192/128; q=bf16 op=decode,sparse head_dim=576/512; "
        "op=indexer head_dim=128",
        **_HOPPER,
    },
    "gemma": {"select": "q=bf16 head_dim=256,512", **_HOPPER},
    "everything": {"select": "op=* q=* kv=* o=* head_dim=* page=*", "fp8": "on", **_HOPPER},
}
_USUAL = ("llama", "default")


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_memory_mb: float  # of the largest process


def run(command: list[str], **variables: str) -> tuple[Usage, str]:
    """What a command and its children took, and what they printed."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("KERNELCUT_")}
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(command, cwd=ROOT, env=inherited | variables, stdout=log)
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        if child.returncode:
            raise SystemExit(f"{log.read()[-4000:]}\nerror: {' '.join(command)} failed")
        usage = Usage(
            time.monotonic() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
        )
        return usage, log.read()


def build(options: dict[str, str], folder: Path, isolated: bool = False) -> tuple[Usage, list[str]]:
    """Builds a wheel in a folder that is kept, and also gives the names of what it compiled."""
    before = _objects(folder)
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
    pip += [] if isolated else ["--no-build-isolation"]
    settings = [f"-Ckernelcut.{name}={value}" for name, value in options.items()]
    places = [f"--wheel-dir={folder}", f"-Cbuild-dir={folder / 'build'}"]
    usage, _ = run([*pip, ".", *places, *settings], CCACHE_DISABLE="1", SCCACHE_RECACHE="1")
    return usage, sorted(path.stem for path, _ in _objects(folder) - before)


def _objects(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in folder.glob("build/**/*.o")}


def measure(name: str, folder: Path, records: bool, isolated: bool) -> None:
    options = dict(_CASES[name])
    if "model" in options:
        options["model"] = str(folder / "config.json")
        Path(options["model"]).write_text(json.dumps(_LLAMA))
    flags = [f"--{option}={value}" for option, value in options.items()]
    plan = json.loads(run([sys.executable, "-m", "codegen", "plan", "--json", *flags])[1])
    usage, _ = build(options, folder, isolated)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as files:
        binary = sum(f.file_size for f in files.infolist() if f.filename.endswith(".so")) / _MB
    estimate = plan["estimate"]
    print(
        f"{name}: {len(plan['kernels']) + len(plan['always'])} kernels in {usage.seconds:.0f} s, "
        f"{usage.cpu_seconds:.0f} CPU-s (estimate {estimate['cpu_seconds']}), "
        f"{usage.peak_memory_mb:.0f} MB a process ({estimate['peak_memory_mb']}), "
        f"binary {binary:.2f} MB ({estimate['binary_mb']}), "
        f"wheel {wheel.stat().st_size / _MB:.2f} MB",
        flush=True,
    )
    if records:
        run([sys.executable, "-m", "codegen", "costs", str(folder / "build")])
    if name == "llama" and not isolated:
        for change, more in (("nothing changed", ""), ("one more head dim", "q=bf16 head_dim=64")):
            usage, compiled = build({**options, "select": more}, folder)
            print(f"  {change}: {usage.seconds:.0f} s, compiled {', '.join(compiled) or 'nothing'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(_CASES)}")
    parser.add_argument("--record", action="store_true", help="refresh the record of costs")
    parser.add_argument("--isolated", action="store_true", help="build as plain pip does")
    args = parser.parse_args()
    for name in set(args.cases) - set(_CASES):
        parser.error(f"unknown case {name!r}: choose from {', '.join(_CASES)}")
    for name in args.cases or _USUAL:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), args.record, args.isolated)


if __name__ == "__main__":
    main()
