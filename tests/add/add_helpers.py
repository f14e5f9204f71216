"""Runs the installed kernelcut with a cache of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PROBE = HERE.parent / "build/probe.py"

# tests/kernels.toml has neither head dim for these dtypes.
SELECTOR = "op=decode q=fp16 kv=e5m2 head_dim=96"
KERNEL = "decode_cpu_fp16_e5m2_fp16_d96"
CALL = "decode fp16 e5m2 96"
OTHER_SELECTOR = "op=decode q=fp16 kv=e5m2 head_dim=256"
OTHER_KERNEL = "decode_cpu_fp16_e5m2_fp16_d256"


class User:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "my cache"
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith("KERNELCUT_")},
            "KERNELCUT_CACHE": str(self.cache),
            "CXX": str(HERE / "logging_compiler"),
            "MAX_JOBS": "2",
            "TEST_FOLDER": str(folder),
        }

    def start(self, *arguments, under=(), **variables):
        """Starts Python, in a process group of its own."""
        return subprocess.Popen(
            [*under, sys.executable, *arguments],
            cwd=self.folder,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def python(self, *arguments, status=0, **options):
        """Gives stdout and stderr."""
        with self.start(*arguments, **options) as process:
            out, err = process.communicate()
        assert process.returncode == status, out + err
        return out, err

    def kernelcut(self, *arguments, **options):
        return self.python("-m", "kernelcut", *arguments, **options)

    def add(self, selector=SELECTOR, backend="cpu", **options):
        """The names of the kernels that were compiled."""
        out, _ = self.kernelcut("add", selector, f"--backends={backend}", "--json", **options)
        return json.loads(out)["added"]

    def refusal(self, selector=SELECTOR, **options):
        return self.kernelcut("add", selector, "--backends=cpu", status=2, **options)[1]

    def added(self, **options):
        manifest = json.loads(self.kernelcut("list", "--json", **options)[0])
        kernels = (*manifest["kernels"], *manifest["always"])
        return {kernel["name"] for kernel in kernels if kernel.get("added")}

    def probe(self, *calls, **options):
        """Each call's outcome, as build/probe.py gives it, and stderr."""
        out, err = self.python(PROBE, *calls, **options)
        return json.loads(out)["outcomes"], err

    def take_compiles(self):
        """The sources that were compiled since this was last asked."""
        log = self.folder / "compiles"
        names = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(name.replace("_export.cpp", "") for name in names)

    @property
    def library(self):
        (path,) = self.cache.glob(f"*/{KERNEL}.*.so")
        return path
