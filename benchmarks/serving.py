"""Times vLLM on kernelcut against vLLM on the backend that it picks itself, on one GPU.

Both keep vLLM's defaults, and get seeded weights. All engines start side by side, and so must fit
the GPU together. Build kernelcut with -Ckernelcut.config=serving first.
"""

import argparse
import json
import statistics
import sys
import traceback
from concurrent.futures import Future, wait
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from racing import scores, traffic
from racing.models import MODELS
from racing.process import Engine, home_of_engines

Json = dict[str, Any]

# The most that the engines' log-probabilities may differ by on average, for each cache dtype.
TOLERANCES = {"bf16": 0.05, "fp8": 0.25}
CASES = [f"{model}:{cache}" for model in MODELS for cache in TOLERANCES]
AGENTS_CASE = "llama:bf16"
AGENTS_SIZES = {"max_model_len": 81920, "kv_cache_memory_bytes": 38 << 30}


def mean_difference(one: list[list[float]], other: list[list[float]]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(chain(*one), chain(*other), strict=True))


class Race:
    """Two engines of one model: kernelcut's, then the stock one."""

    def __init__(self, home: Path, case: str, loads: list[str]) -> None:
        name, self.cache = case.split(":")
        self.model = MODELS[name]
        self.loads = [load for load in loads if load != "agents" or case == AGENTS_CASE]
        is_fp8 = self.cache == "fp8"
        options: Json = {
            "kv_cache_dtype": "fp8" if is_fp8 else "auto",
            "kv_cache_memory_bytes": int(self.model.cache_gib * 2**30) >> is_fp8,
        }
        if "agents" in self.loads:
            options |= AGENTS_SIZES
        self.engines = [
            Engine(home, self.model, attention_backend=backend, **options)
            for backend in ("CUSTOM", None)
        ]
        self.scores = [engine.submit(scores.sample) for engine in self.engines]
        self.preparations: list[Future[Any]] = [engine.started for engine in self.engines]
        self.preparations += self.scores
        # This compiles what a load needs. Backwards, it leaves the first load's history cached.
        for load in reversed(self.loads):
            self.preparations += [
                engine.submit(traffic.seconds, traffic.LOADS[load], 0, True)
                for engine in self.engines
            ]

    def _in_turn(self, job: Any, load: str, seed: int) -> list[Any]:
        return [engine.submit(job, traffic.LOADS[load], seed).result() for engine in self.engines]

    def _row(self, load: str, repeats: int) -> Json:
        runs = [self._in_turn(traffic.seconds, load, 1 + repeat) for repeat in range(repeats)]
        ours, stock = map(min, zip(*runs, strict=True))
        line = f"| {self.model.title} | {self.cache} | {load} | {ours:.3f} | {stock:.3f} "
        print(line + f"| {stock / ours:.2f} |", flush=True)
        return {"load": load, "seconds": ours, "ratio": stock / ours, "runs": runs}

    def run(self, repeats: int, profile_below: float) -> Json:
        for preparation in self.preparations:
            preparation.result()
        ours, stock = (each.result() for each in self.scores)
        differences = {key: mean_difference(ours[key], stock[key]) for key in ("prompts", "shared")}
        control = mean_difference(stock["shared"], stock["control"])
        print(
            f"{self.model.title}, {self.cache}: log-probabilities differ by "
            f"{differences['prompts']:.3f} in prompts and {differences['shared']:.3f} after shared "
            f"prefixes, where other prefixes move them by {control:.3f}",
            file=sys.stderr,
        )
        rows = [self._row(load, repeats) for load in self.loads]
        for row in rows:  # last, since a profiler leaves launches slower
            if row["ratio"] < profile_below:
                row["kernels"] = self._in_turn(traffic.kernel_milliseconds, row["load"], -1)
        return {
            "model": self.model.title,
            "cache": self.cache,
            "agrees": all(each <= TOLERANCES[self.cache] for each in differences.values()),
            "differences": differences | {"control": control},
            "rows": rows,
        }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES, help="a model and its cache's dtype")
    parser.add_argument(
        "--loads",
        nargs="+",
        choices=list(traffic.LOADS),
        default=list(traffic.LOADS),
        help=f"agents run in {AGENTS_CASE} alone, and make its two engines take 120 GB",
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the best of")
    parser.add_argument(
        "--profile-below",
        type=float,
        default=0,
        metavar="RATIO",
        help="add each kernel's time to the JSON of the rows under this ratio",
    )
    parser.add_argument("--json", type=Path, help="where to write the results, for plot.py")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    report: Json = {"machine": machine | {"vllm": version("vllm")}, "engines": []}
    print(
        "| Model | Cache | Load | Seconds | Stock | Ratio |\n|---|---|---|--:|--:|--:|", flush=True
    )
    with home_of_engines() as home:
        races = [Race(home, case, arguments.loads) for case in arguments.cases]
        wait(chain.from_iterable(race.preparations for race in races))
        for race in races:
            try:
                report["engines"].append(race.run(arguments.repeats, arguments.profile_below))
            except Exception:  # an engine may raise anything, and the others still count
                traceback.print_exc()
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=2))
    return int(sum(each["agrees"] for each in report["engines"]) < len(races))


if __name__ == "__main__":
    sys.exit(main())
