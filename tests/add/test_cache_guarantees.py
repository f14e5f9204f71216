"""The cache of added kernels holds nothing stale, broken or foreign."""

import json
import os
import shutil
import signal
import time

import pytest
from add_helpers import CALL, KERNEL, OTHER_KERNEL, OTHER_SELECTOR, User
from installs import OBEYING_PERMISSIONS, PRIVATE_MOUNTS, needs, works

pytestmark = pytest.mark.slow


def test_eight_at_once_compile_once(user):
    command = ["-m", "kernelcut", "add", OTHER_SELECTOR, "--backends=cpu"]
    ranks = [user.start(*command) for _ in range(8)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 8
    assert sum(OTHER_KERNEL in output for output in outputs) == 1
    assert user.take_compiles() == [OTHER_KERNEL]


@pytest.mark.parametrize("change", [{"CXXFLAGS": "-DOTHER"}, {"TEST_VERSION": "c++ 99"}], ids=str)
def test_another_compiler_or_flag_compiles_again(user, change):
    assert user.add() == []
    assert user.add(**change) == [KERNEL]
    assert user.add(**change) == []
    assert user.library  # the only one


def test_a_killed_build_leaves_nothing_and_holds_no_lock(user):
    before = set(user.cache.rglob("*"))
    command = ["-m", "kernelcut", "add", OTHER_SELECTOR, "--backends=cpu"]
    with user.start(*command, TEST_FAULT="hang") as process:
        while not (user.folder / "hanging").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGKILL)  # its compiler lives on
        try:
            assert user.added() == {KERNEL}
            assert user.add(OTHER_SELECTOR) == [OTHER_KERNEL]
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert {path.name.partition(".")[0] for path in set(user.cache.rglob("*")) - before} == {
        OTHER_KERNEL
    }


FORKS_IN_A_BUILD = f"""
import os, threading, time
from kernelcut._runtime.manifest import INSTALLED
threading.Thread(target=lambda: INSTALLED.add({OTHER_SELECTOR!r}, backends="cpu")).start()
while not os.path.exists("hanging"):
    time.sleep(0.05)
if os.fork():
    os.kill(os.getpid(), 9)
time.sleep(600)
"""


def test_a_child_that_was_forked_during_a_killed_build_holds_no_lock(user):
    with user.start("-c", FORKS_IN_A_BUILD, TEST_FAULT="hang") as process:
        try:
            assert process.wait() == -signal.SIGKILL
            assert user.add(OTHER_SELECTOR, under=["timeout", "120"]) == [OTHER_KERNEL]
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_killed_compiler_names_memory_and_the_job_count(user):
    message = user.refusal(OTHER_SELECTOR, TEST_FAULT="kill")
    assert "memory" in message and "MAX_JOBS" in message


@needs(works(*PRIVATE_MOUNTS, "true"), "user namespaces")
@pytest.mark.parametrize("room_kb", [0, 64])
def test_a_full_disk_is_named_and_spoils_nothing(user, room_kb):
    script = f"""
        mkdir disk && mount -t tmpfs -o size=8m,mode=700 none disk
        cp -a "$KERNELCUT_CACHE" disk/cache
        export KERNELCUT_CACHE=$PWD/disk/cache
        head -c {room_kb}k /dev/zero > disk/room
        cat /dev/zero > disk/filler 2> /dev/null
        rm disk/room
        "$@" && exit 1
        rm disk/filler && "$@" && ls disk/cache/*
    """
    under = [*PRIVATE_MOUNTS, "sh", "-c", script, "sh"]
    out, err = user.kernelcut("add", OTHER_SELECTOR, "--backends=cpu", under=under)
    assert "No space left on device" in err and "Traceback" not in err
    assert f"{KERNEL}.json" in out and f"{OTHER_KERNEL}.json" in out and "building" not in out


def test_a_read_only_cache_serves_and_says_why_it_takes_no_more(user):
    folders = [user.cache, user.library.parent]
    for folder in folders:
        folder.chmod(0o500)
    try:
        assert user.added(under=OBEYING_PERMISSIONS) == {KERNEL}
        assert user.add(under=OBEYING_PERMISSIONS) == []
        assert user.add(under=OBEYING_PERMISSIONS, CXXFLAGS="-DOTHER") == []
        assert "set KERNELCUT_CACHE" in user.refusal(OTHER_SELECTOR, under=OBEYING_PERMISSIONS)
    finally:
        for folder in folders:
            folder.chmod(0o700)


def problems_of_doctor(user, **options):
    checks = json.loads(user.kernelcut("doctor", "--json", status=1, **options)[0])["checks"]
    return " ".join(check["message"] for check in checks if check["status"] == "problem")


def test_a_cache_that_cannot_be_read_is_a_warning_and_a_problem(user):
    user.cache.chmod(0)
    try:
        listing, warning = user.kernelcut("list", under=OBEYING_PERMISSIONS)
        assert KERNEL not in listing and f"{user.cache} cannot be read" in warning
        assert "chmod -R a+rX" in problems_of_doctor(user, under=OBEYING_PERMISSIONS)
    finally:
        user.cache.chmod(0o700)


@needs(works(*PRIVATE_MOUNTS, "true"), "user namespaces")
def test_a_cache_on_a_noexec_mount_is_a_problem(user):
    script = """
        mkdir -p disk && mount -t tmpfs -o noexec,mode=700 none disk
        cp -a "$KERNELCUT_CACHE" disk/cache && KERNELCUT_CACHE=disk/cache exec "$@"
    """
    under = [*PRIVATE_MOUNTS, "sh", "-c", script, "sh"]
    assert "noexec" in problems_of_doctor(user, under=under)
    assert "noexec" in user.refusal(OTHER_SELECTOR, under=under)


def test_a_cache_that_is_shipped_serves_with_no_compiler(user, tmp_path_factory):
    elsewhere = User(tmp_path_factory.mktemp("elsewhere"))
    archive = shutil.make_archive(elsewhere.folder / "kernels", "tar", user.cache)
    shutil.rmtree(user.cache)
    shutil.unpack_archive(archive, elsewhere.cache)
    assert elsewhere.added(CXX="absent") == {KERNEL}
    assert elsewhere.add(CXX="absent") == []

    (path,) = elsewhere.cache.glob("*/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"cpu_features": ["avx9000"]}))
    listing, warning = elsewhere.kernelcut("list")
    assert KERNEL not in listing and "for another CPU" in warning


@pytest.mark.parametrize("mode", [0o1777, 0o777], ids=oct)
def test_the_advice_for_a_shared_folder_works_and_deletes_nothing(user, mode):
    shared = user.folder / "data"
    shared.mkdir()
    shared.chmod(mode)
    advice = user.refusal(KERNELCUT_CACHE=str(shared))
    assert "delete" not in advice and ("chmod +t" in advice) == (mode == 0o777)
    shared.chmod(0o1777)
    inside = advice.partition("KERNELCUT_CACHE=")[2].strip()
    assert inside.startswith(f"{shared}/")
    shutil.copytree(user.cache, inside)
    assert user.added(KERNELCUT_CACHE=inside) == {KERNEL}


@needs(works("unshare", "--map-user=54321", "true"), "user namespaces")
def test_a_user_with_no_home_is_told_to_name_a_cache(tmp_path):
    user = User(tmp_path)
    homeless = ["unshare", "--map-user=54321", "env", "-uHOME", "-uXDG_CACHE_HOME"]
    assert "set KERNELCUT_CACHE" in user.refusal(under=homeless, KERNELCUT_CACHE="")
    assert user.kernelcut("list", under=homeless, KERNELCUT_CACHE="")[1] == ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", ["so", "json"])
def test_a_truncated_file_is_passed_over_and_made_again(user, suffix):
    (path,) = user.cache.glob(f"*/*.{suffix}")
    os.truncate(path, path.stat().st_size // 2)
    assert user.added() == set()
    assert user.add() == [KERNEL]


def test_a_library_with_other_content_is_never_loaded(user):
    user.library.write_bytes(bytes(user.library.stat().st_size))
    (miss,), err = user.probe(CALL)
    assert "kernelcut add" in miss
    assert f"{KERNEL} is damaged" in err
    assert user.add() == [KERNEL]


@pytest.mark.parametrize("mode", [0o020, 0o002], ids=["group", "others"])
@pytest.mark.parametrize("level", ["library", "record", "install", "cache"])
def test_what_others_can_write_is_not_used(user, level, mode):
    folder = user.library.parent
    paths = {"library": user.library, "record": folder / f"{KERNEL}.json", "install": folder}
    path = paths.get(level, user.cache)
    path.chmod(path.stat().st_mode | mode)
    listing, warning = user.kernelcut("list")
    assert KERNEL not in listing
    assert f"{path} can be written by other users" in warning


def test_a_folder_above_the_cache_must_guard_it(user):
    user.folder.chmod(0o777)
    assert user.added() == set()
    assert f"{user.folder} can be written by other users" in user.refusal()
    user.folder.chmod(0o1777)
    assert user.added() == {KERNEL}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_library_is_not_used(user):
    os.chown(user.library, 12345, -1)
    assert user.added() == set()


def test_the_cache_is_private_under_any_umask(tmp_path):
    user = User(tmp_path)
    del user.environment["KERNELCUT_CACHE"]
    lax = ["sh", "-c", 'umask 0 && exec "$@"', "sh"]
    user.add(under=lax, HOME=str(tmp_path), XDG_CACHE_HOME="")
    cache = tmp_path / ".cache/kernelcut"
    assert cache.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o022 for path in cache.rglob("*")} == {0}
