"""What tuning gains on examples/qgemm: kernels, build time, and speed on shapes it has not seen."""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
POINTS = [(bits, group) for bits in (4, 8) for group in (-1, 32, 128)]
DEFAULT_TILE = "_8x16x32"


def run(*command: object, cwd: Path, stdin: str = "") -> tuple[str, float]:
    """Its output, and the CPU seconds of all that it started."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"CCACHE_DISABLE": "1", "QGEMM_BACKENDS": "cpu"}
    words = list(map(str, command))
    output = subprocess.check_output(words, cwd=cwd, env=environment, input=stdin, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return output, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def generator(project: Path, *words: str) -> tuple[str, float]:
    declaration = f"--declaration={project / 'kernels.py'}"
    return run(sys.executable, "-m", "codegen", declaration, *words, cwd=ROOT)


def build(project: Path, folder: str, select: str, winners: str, target: str = "qgemm") -> float:
    settings = {
        "FETCHCONTENT_SOURCE_DIR_KERNELCUT": ROOT,
        "Python_EXECUTABLE": sys.executable,
        "QGEMM_SELECT": select,
        "QGEMM_WINNERS": winners,
    }
    defined = (f"-D{name}={value}" for name, value in settings.items())
    _, configuring = run("cmake", "-GNinja", "-B", folder, *defined, cwd=project)
    return configuring + run("cmake", "--build", folder, "--target", target, cwd=project)[1]


def unseen_shapes(count: int, seed: int) -> list[tuple[int, ...]]:
    """Sizes that are even in their logarithms. The tuning has no k but 256, and these never do."""
    rng = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    return [
        (*POINTS[at % len(POINTS)], size(1, 192), 16 * size(1, 96), rng.choice([128, 384, 768]))
        for at in range(count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=60)
    parser.add_argument("--seed", type=int, default=3)
    args = parser.parse_args()
    builds = {"All tiles": ("tile=*", "none"), "The default tile": ("", "none"), "Tuned": ("", "")}
    shapes = unseen_shapes(args.shapes, args.seed)
    with tempfile.TemporaryDirectory() as folder:
        project = shutil.copytree(ROOT / "examples/qgemm", Path(folder, "qgemm"))
        report, tuning = generator(project, "tune")
        print(f"{report}Tuning took {tuning:.0f} CPU-seconds\n")
        rows = {}
        for at, (title, (select, winners)) in enumerate(builds.items()):
            plan, _ = generator(project, "plan", "--json", "--select", select, "--winners", winners)
            seconds = build(project, f"build{at}", select, winners)
            rows[title] = f"| {title} | {len(json.loads(plan)['kernels'])} | {seconds:.1f} |"
        # Every tile beside the winners, so that one process times them all in turns.
        build(project, "build0", "tile=*", "", "qgemm_time")
        lines = "".join(" ".join(map(str, shape)) + "\n" for shape in shapes)
        output, _ = run(project / "build0/qgemm_time", cwd=project, stdin=lines)

    ratios: dict[str, list[float]] = {title: [] for title in builds}
    for times in map(json.loads, output.splitlines()):
        tuned, best = times.pop("multiply"), min(times.values())
        (usual,) = (seconds for name, seconds in times.items() if name.endswith(DEFAULT_TILE))
        for own, seconds in zip(ratios.values(), (best, usual, tuned), strict=True):
            own.append(seconds / best)
    print("| Build | Kernels | CPU-seconds | Time over the best tile's | At worst | Within 5% |")
    print("|---|---|---|---|---|---|")
    for title, own in ratios.items():
        close = f"{sum(ratio <= 1.05 for ratio in own)} of {len(own)}"
        print(f"{rows[title]} {statistics.geometric_mean(own):.3f} | {max(own):.2f} | {close} |")
    worst = sorted(zip(ratios["Tuned"], shapes, strict=True), reverse=True)[:5]
    print("\nTuned is worst at (bits, group, m, n, k):", *(f"{s}: {r:.2f}" for r, s in worst))


if __name__ == "__main__":
    main()
