"""The CPU limits of a batch slot, on a simulated node with 64 cores."""

import os
from unittest import mock

import pytest

from jaxdip import workers
from jaxdip.cli import compilation_cache, startup
from jaxdip.cores import count_allowed_cores


@pytest.fixture(autouse=True)
def node_with_64_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.delenv("PYTHON_CPU_COUNT", raising=False)


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("32", 16), ("default", 16), ("", 16)])
def test_python_cpu_count_and_affinity(monkeypatch, tmp_path, value, expected):
    monkeypatch.setenv("PYTHON_CPU_COUNT", value)
    assert count_allowed_cores(tmp_path) == expected


def build_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": f"{quota}\n", f"{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "mount_root", "files", "expected"),
    [
        ("0::/", "/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", "/", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/", "/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", "/", {"cpu.max": ""}, 16),
        ("0::/jobs/slot", "/", {"jobs/slot/cpu.max": "100000 50000\n"}, 2),
        ("0::/jobs/slot", "/", {"jobs/slot/cpu.max": "max 100000\n", "jobs/cpu.max": "400000 100000\n"}, 4),
        ("0::/jobs/slot", "/", {"jobs/other/cpu.max": "100000 100000\n"}, 16),
        ("4:cpu,cpuacct:/jobs/slot\n3:cpuset:/other", "/", build_v1_files("jobs/slot", 200_000), 2),
        ("4:cpu,cpuacct:/jobs/slot", "/", build_v1_files("jobs/slot", -1), 16),
        ("4:cpu,cpuacct:/docker/1a2b", "/docker/1a2b", build_v1_files(".", 500_000), 5),
    ],
)
def test_cgroup_quotas(tmp_path, membership, mount_root, files, expected):
    mount_point, file_system = tmp_path / "mount", "cgroup2" if membership.startswith("0::") else "cgroup"
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(
        "23 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"33 23 0:30 {mount_root} {mount_point} rw shared:9 - {file_system} cgroup rw\n"
    )
    for name, text in files.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(text)
    assert count_allowed_cores(tmp_path) == expected


@pytest.mark.parametrize("threads", [None, 8])
def test_limit_applies_to_workers_and_xla(monkeypatch, threads):
    monkeypatch.setattr(compilation_cache, "enable_compilation_cache", lambda: None)
    with mock.patch.dict(os.environ, PYTHON_CPU_COUNT="1", NPROC="64"):
        startup.configure_jax(threads)
        assert os.environ["NPROC"] == "1" and workers.get_core_count(threads) == 1
