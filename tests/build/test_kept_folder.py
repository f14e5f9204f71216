"""A kept build folder compiles what changed, and ends up as a clean one would."""

import os
import re
import shutil
import signal
import time

import pytest
from installs import SMALLEST, needs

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


def test_a_build_compiles_what_changed_and_a_narrowed_one_equals_a_clean_one(install, clean_binary):
    install.build(**ONE_HEAD_DIM)
    log = install.build(**ONE_HEAD_DIM)
    assert install.compiled == set()
    assert "Linking" not in log

    log = install.build(**TWO_HEAD_DIMS)
    units = {f"{op}_cpu_bf16_bf16_bf16_d128.cpp" for op in ("prefill", "decode")}
    assert install.compiled == {*units, TABLES}
    assert log.index("Kernels to compile") < log.index("[1/") < log.index("Linking")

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


def test_the_users_fast_math_changes_nothing(new_install, clean_binary):
    install = new_install()
    flags = {
        "CXX": "g++ -ffinite-math-only",
        "CXXFLAGS": "-ffast-math -fsingle-precision-constant -mfpmath=387",
        "LDFLAGS": "-Ofast -funsafe-math-optimizations",
    }
    install.build(**SMALLEST, env=flags)
    assert install.extension.read_bytes() == clean_binary


def test_a_header_with_new_content_and_an_old_time_is_compiled(install):
    install.build(**SMALLEST)
    header = install.source / "csrc/cpu/merge/kernel.h"
    original = header.read_text()
    try:
        header.write_text(f"{original}#error edited long ago\n")
        os.utime(header, (1e9, 1e9))
        assert "error: #error edited long ago" in install.build(**SMALLEST, succeeds=False)
    finally:
        header.write_text(original)


def test_two_builds_at_once_in_one_folder_each_get_their_own_kernels(install):
    heads = {"64": install.folder / "first", "128": install.folder / "second"}
    builds = [
        install.start(
            *install.pip(
                "--target",
                site,
                install.source,
                backends="cpu",
                select=f"op=decode q=bf16 head_dim={dim}",
            )
        )
        for dim, site in heads.items()
    ]
    logs = [build.communicate()[0] for build in builds]
    assert any("Waiting for another build" in log for log in logs)
    for dim, site in heads.items():
        (extension,) = site.glob("kernelcut/_C.*.so")
        built = set(re.findall(rb"decode_cpu_\w+?_d(\d+)", extension.read_bytes()))
        assert built == {dim.encode()}


@needs(shutil.which("ccache"), "ccache")
def test_the_compiler_cache_serves_a_source_at_another_path(install, new_install):
    install.build(**SMALLEST)
    elsewhere = new_install()
    outcomes = elsewhere.folder / "outcomes"
    elsewhere.build(**SMALLEST, env={"CCACHE_STATSLOG": str(outcomes)})
    lines = outcomes.read_text().splitlines()
    assert sum(line.startswith("#") for line in lines) == len(elsewhere.compiled) > 0
    assert "cache_miss" not in lines


def test_a_compiler_that_is_killed_names_memory_and_the_job_count(install):
    log = install.build(**TWO_HEAD_DIMS, env={"TEST_KILL_AT": f"{TABLES}.o"}, succeeds=False)
    assert "memory ran out. Set MAX_JOBS" in log
