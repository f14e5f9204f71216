"""Real builds of a copy of the checkout. They run without isolation, so they need no network."""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import venv
from itertools import accumulate
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SMALLEST = {"select": "op=decode q=bf16 head_dim=64", "backends": "cpu"}
PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
# Root ignores permissions until it gives up these capabilities.
_WITHOUT_THEM = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
OBEYING_PERMISSIONS = _WITHOUT_THEM if os.getuid() == 0 else []


def needs(present, what):
    """Skips a test that lacks something, except under KERNELCUT_TEST_STRICT=1."""
    lenient = os.environ.get("KERNELCUT_TEST_STRICT") != "1"
    return pytest.mark.skipif(lenient and not present, reason=f"needs {what}")


def works(*command):
    return shutil.which(command[0]) and subprocess.run(command, capture_output=True).returncode == 0


def copy_checkout(destination):
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, destination / name)


class Install:
    """A folder to install to, with a build folder that is kept from one build to the next."""

    def __init__(self, folder):
        self.folder = folder
        self.site = folder / "site packages"
        self.source = folder / "source tree"
        self.build_folder = self.source / "build"
        self.python = sys.executable
        copy_checkout(self.source)
        (folder / "tmp").mkdir()
        path = [ROOT / "tests/build/bin", Path(sys.executable).parent, os.environ["PATH"]]
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("KERNELCUT_", "MAX_JOBS"))},
            "PATH": os.pathsep.join(map(str, path)),
            "PYTHONPATH": str(self.site),
            "TMPDIR": str(folder / "tmp"),
            "SKBUILD_BUILD_DIR": "build",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as isolation=0
            "KERNELCUT_CACHE": str(folder / "added"),
            "UV_CACHE_DIR": str(folder / "uv"),
            "TEST_FOLDER": str(folder),
            "TEST_CCACHE": shutil.which("ccache") or "",
        }

    def start(self, *command, cwd=None, env=None, **options):
        """``env`` adds to the environment."""
        return subprocess.Popen(
            command,
            cwd=cwd or self.folder,
            env=self.environment | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def run(self, *command, succeeds=True, **options):
        with self.start(*command, **options) as process:
            log, _ = process.communicate()
        assert (process.returncode == 0) == succeeds, log[-8000:]
        return log

    def pip(self, *arguments, **options):
        """The command that installs with these build options."""
        pip = [self.python, "-m", "pip", "install", "-v", "--no-deps", "--no-cache-dir"]
        flags = [f"-Ckernelcut.{name}={value}" for name, value in options.items()]
        return [*pip, *self._destination(), *arguments, *flags]

    def uv(self, source, **options):
        """Installs with uv, which borrows the build's requirements as pip does here."""
        uv = ["uv", "pip", "install", "--python", self.python, "--no-deps", "--no-build-isolation"]
        flags = [f"-Ckernelcut.{name}={value}" for name, value in options.items()]
        return self.run(*uv, *self._destination(), source, *flags)

    def build(self, *arguments, source=None, succeeds=True, env=None, under=(), **options):
        """Gives pip's log. ``under`` is a command to run pip with."""
        (self.folder / "compiles").write_text("")
        command = self.pip(*arguments, source or self.source, **options)
        return self.run(*under, *command, succeeds=succeeds, env=env)

    @property
    def compiled(self):
        """The sources that the last build compiled, or took from the cache."""
        return {name.removesuffix(".o") for _, name in self._compiles()}

    @property
    def most_compilers_at_once(self):
        return max(accumulate(1 if event == "start" else -1 for event, _ in self._compiles()))

    def probe(self, *calls, **options):
        """The manifest, and the outcome of each call: see build/probe.py."""
        log = self.run(self.python, ROOT / "tests/build/probe.py", *calls, **options)
        report = json.loads(log.splitlines()[-1])
        assert Path(report["extension"]) == self.extension
        return report["manifest"], report["outcomes"]

    def verify(self, python=None, under=(), env=None):
        """Requires that ``kernelcut verify`` passes every CPU kernel of this very install."""
        command = [python or self.python, self.script, "verify", "--backend=cpu", "--json"]
        log = self.run(*under, *command, env=env)
        outcomes = json.loads(log.splitlines()[-1])["kernels"]
        manifest, _ = self.probe()
        kernels = (*manifest["kernels"], *manifest["always"])
        wanted = {kernel["name"] for kernel in kernels if kernel["backend"] == "cpu"}
        assert {each["name"] for each in outcomes if each["status"] == "passed"} == wanted

    @property
    def script(self):
        return self.site / "bin/kernelcut"

    @property
    def extension(self):
        (path,) = self.site.glob("kernelcut/_C.*.so")
        return path

    def _destination(self):
        return ["--upgrade", "--target", self.site]

    def _compiles(self):
        return [line.split() for line in (self.folder / "compiles").read_text().splitlines()]


class VirtualEnvironment(Install):
    """An active virtual environment, which borrows torch and pip from that of the tests."""

    def __init__(self, folder):
        super().__init__(folder)
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv/bin/python"
        (self.site,) = folder.glob("venv/lib/python*/site-packages")
        (self.site / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        pip = self.python.with_name("pip")
        pip.write_text(f'#!/bin/sh\nexec {shlex.quote(str(self.python))} -m pip "$@"\n')
        pip.chmod(0o755)
        del self.environment["PYTHONPATH"]
        self.environment["PATH"] = f"{self.python.parent}{os.pathsep}{self.environment['PATH']}"

    @property
    def script(self):
        return self.python.with_name("kernelcut")

    def _destination(self):
        return []
