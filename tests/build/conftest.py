"""Real builds into scratch folders. They run without isolation, so they need no network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


class Install:
    """A place to install to, with a build folder that is kept from one build to the next."""

    def __init__(self, folder):
        self.site = folder / "site packages"
        self.build_folder = folder / "build"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("KERNELCUT_")}
        self.environment = {
            **inherited,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self.site), os.getenv("PYTHONPATH")])),
            "SKBUILD_BUILD_DIR": str(self.build_folder),
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as isolation=0
        }

    def run(self, *command, succeeds=True):
        done = subprocess.run(
            command,
            cwd=self.site.parent,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (done.returncode == 0) == succeeds, done.stdout[-8000:]
        return done.stdout

    def build(self, *arguments, source=HERE.parents[1], succeeds=True, **options):
        """Installs with pip, and gives its log."""
        pip = [sys.executable, "-m", "pip", "install", "-v", "--no-deps", "--no-cache-dir"]
        flags = [f"-Ckernelcut.{name}={value}" for name, value in options.items()]
        place = ["--upgrade", "--target", self.site]
        return self.run(*pip, *place, source, *flags, *arguments, succeeds=succeeds)

    def probe(self, *calls):
        """The manifest, and the outcome of each call: see probe.py."""
        report = json.loads(self.run(sys.executable, HERE / "probe.py", *calls).splitlines()[-1])
        assert Path(report["extension"]) == self.extension
        return report["manifest"], report["outcomes"]

    @property
    def extension(self):
        (path,) = self.site.glob("kernelcut/_C.*.so")
        return path


@pytest.fixture(scope="session")
def new_install(tmp_path_factory):
    return lambda: Install(tmp_path_factory.mktemp("install"))
