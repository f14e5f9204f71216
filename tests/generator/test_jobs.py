import os

import pytest

from kernelcut.codegen import UserError
from kernelcut.codegen.compile.jobs import job_count

GB = 1 << 30
V2 = {"proc/self/cgroup": "0::/pod/build\n"}
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n"}


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """The job count for compilers of 1000 MB, on 96 cores with these files and free gigabytes."""
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))

    def count(free, files=(), cgroup=()):
        meminfo = f"MemTotal: {1 << 30} kB\nMemAvailable: {int(free * 2**20)} kB\n"
        limits = {f"sys/fs/cgroup/{name}": text for name, text in dict(cgroup).items()}
        for name, text in {"proc/meminfo": meminfo, **dict(files), **limits}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}")
        return job_count(1000, tmp_path)

    return count


@pytest.mark.parametrize(("free", "count"), [(1000, 96), (16, 10), (0.5, 1)])
def test_jobs_fit_the_cores_and_the_memory(jobs, free, count):
    assert jobs(free) == count


@pytest.mark.parametrize(
    ("files", "cgroup", "count"),
    [
        (V2, {"pod/build/memory.max": "max", "pod/build/cpu.max": "max 100000"}, 96),
        (V2, {"pod/build/memory.max": 6 * GB, "pod/build/memory.current": 3 * GB}, 2),
        (V2, {"pod/build/memory.max": "max", "pod/memory.max": 6 * GB}, 4),
        (
            V2,
            {
                "pod/memory.max": 6 * GB,
                "pod/memory.current": 6 * GB,
                "pod/memory.stat": f"active_file 7\ninactive_file {3 * GB}\n",
            },
            2,
        ),
        (V2, {"pod/cpu.max": "250000 100000"}, 3),
        # A container sees its own group at the top, whatever its path says.
        (V1, {"memory/memory.limit_in_bytes": 3 * GB}, 2),
        (V1, {"memory/docker/abc/memory.limit_in_bytes": 2**63 - 4096}, 96),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 96),
    ],
)
def test_a_container_limits_the_jobs(jobs, files, cgroup, count):
    assert jobs(1000, files, cgroup) == count


def test_max_jobs_has_the_last_word(jobs, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", " 7 ")
    assert jobs(1) == jobs(1000) == 7
    for wrong in ("0", "-2", "many"):
        monkeypatch.setenv("MAX_JOBS", wrong)
        with pytest.raises(UserError, match="MAX_JOBS must be a positive integer"):
            jobs(1)
