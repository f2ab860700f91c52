"""The number of CPU cores that the batch system or container allows this process to use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def count_allowed_cores(process_directory: Path = Path("/proc/self")) -> int:
    """Return the smallest of the affinity mask's size, `PYTHON_CPU_COUNT` and the cgroup CPU quotas.

    `os.process_cpu_count` ignores quotas, and lets `PYTHON_CPU_COUNT` exceed the affinity mask.
    """
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):  # absent on macOS
        limits.append(len(os.sched_getaffinity(0)))
    if (override := os.environ.get("PYTHON_CPU_COUNT", "")).isdecimal():
        limits.append(int(override))
    for directory in _iter_cgroup_directories(process_directory):
        limits.extend(_read_cpu_quota(directory))
    return max(1, min(limits))


def _iter_cgroup_directories(process_directory: Path) -> Iterator[Path]:
    """Yield the process's cgroups and their ancestors, whose quotas also apply.

    A batch slot is usually a nested cgroup, so the root of the hierarchy does not show its quota.
    """
    try:
        memberships, mounts = (
            os.fsdecode((process_directory / name).read_bytes()) for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux, or /proc is not mounted
        return
    cgroups = {}  # by the type of the file system that exposes them
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts.splitlines():
        mount_root, mount_point = line.split()[3:5]
        if cgroup := cgroups.get(line.partition(" - ")[2].split()[0]):
            for ancestor in (cgroup, *cgroup.parents):
                if ancestor.is_relative_to(mount_root):
                    yield Path(mount_point) / ancestor.relative_to(mount_root)


def _read_cpu_quota(directory: Path) -> Iterator[int]:
    """Yield the quota of one cgroup in cores, rounded up, if it has one."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, then v1
        try:
            quota, period = " ".join((directory / name).read_text() for name in names).split()
        except (OSError, ValueError):
            continue
        if quota.isdecimal():  # "max" and -1 mean unlimited
            yield math.ceil(int(quota) / int(period))
