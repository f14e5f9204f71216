"""The example projects, as their own maintainers would build them: outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
BACKENDS = "cpu,cuda" if shutil.which("nvcc") else "cpu"


def run(*command, cwd, env=None, succeeds=True):
    """Gives stdout, or the stderr of a command that must fail."""
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, (done.stdout + done.stderr)[-6000:]
    return done.stdout if succeeds else done.stderr


class Project:
    """A copy of an example in project/, beside an empty venv whose pip can find the generator."""

    def __init__(self, example, folder):
        self.folder = folder
        shutil.copytree(ROOT / "examples" / example, folder / "project")
        venv.create(folder / "venv", with_pip=True)
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            "PATH": os.pathsep.join([str(folder / "venv/bin"), os.environ["PATH"]]),
            "PIP_FIND_LINKS": str(folder / "wheels"),
        }
        self.run("pip", "wheel", "--no-deps", "--wheel-dir=wheels", ROOT / "codegen")

    def run(self, *command, succeeds=True):
        return run(*command, cwd=self.folder, env=self.environment, succeeds=succeeds)


def configure(source, *settings, succeeds=True):
    """CMake, with the generator fetched from a copy of its folder and installed nowhere."""
    fetched = source.parent / "fetched source"
    if not fetched.exists():
        unwanted = shutil.ignore_patterns("families", "__pycache__")
        shutil.copytree(ROOT / "codegen", fetched / "codegen", ignore=unwanted)
        shutil.copy(ROOT / "CMakeLists.txt", fetched)
    usual = [
        f"-DFETCHCONTENT_SOURCE_DIR_KERNELCUT={fetched}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    return run("cmake", "-GNinja", "-Bbuild", *usual, *settings, cwd=source, succeeds=succeeds)
