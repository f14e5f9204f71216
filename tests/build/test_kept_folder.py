"""A kept build folder compiles what changed, and ends up as a clean one would."""

import os
import signal
import time

import pytest
from installs import SMALLEST

TABLES = "kernelcut_tables.cpp"
ONE_HEAD_DIM = {"select": "q=bf16 head_dim=64", "backends": "cpu"}
TWO_HEAD_DIMS = {"select": "q=bf16 head_dim=64,128", "backends": "cpu"}


@pytest.fixture(scope="module")
def install(new_install):
    return new_install()


@pytest.fixture(scope="module")
def clean_binary(new_install):
    clean = new_install()
    clean.build(**SMALLEST)
    return clean.extension.read_bytes()


def test_nothing_changed_compiles_nothing(install):
    install.build(**ONE_HEAD_DIM)
    log = install.build(**ONE_HEAD_DIM)
    assert install.compiled == set()
    assert "Linking" not in log


def test_one_more_head_dim_compiles_its_units_and_the_table(install):
    install.build(**ONE_HEAD_DIM)
    log = install.build(**TWO_HEAD_DIMS)
    units = {f"{op}_cpu_bf16_bf16_bf16_d128.cpp" for op in ("prefill", "decode")}
    assert install.compiled == {*units, TABLES}
    assert log.index("Kernels to compile") < log.index("[1/") < log.index("Linking")


def test_a_narrowed_build_equals_a_clean_one(install, clean_binary):
    install.build(**TWO_HEAD_DIMS)
    install.build(**SMALLEST)
    assert install.compiled == {TABLES}
    assert install.extension.read_bytes() == clean_binary


def test_a_build_that_was_killed_and_run_again_equals_a_clean_one(install, clean_binary):
    install.build(**SMALLEST)
    unit = "decode_cpu_bf16_bf16_bf16_d64.cpp"
    (install.build_folder / "generated" / unit).touch()

    hanging = install.folder / "hanging"
    pause = {"TEST_HANG_AT": f"{unit}.o"}
    with install.start(
        *install.pip(install.source, **SMALLEST), env=pause, start_new_session=True
    ) as pip:
        while not hanging.exists():
            assert pip.poll() is None, pip.stdout.read()
            time.sleep(0.1)
        os.killpg(pip.pid, signal.SIGKILL)
        os.kill(int(hanging.read_text()), signal.SIGKILL)  # ninja gives it a group of its own
    (half_written,) = install.build_folder.rglob(f"{unit}.o")
    assert half_written.read_text() == "half an object\n"

    install.build(**SMALLEST)
    assert install.compiled == {unit}
    assert install.extension.read_bytes() == clean_binary
