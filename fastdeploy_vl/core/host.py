"""Tells what this process may use of the machine, with container limits taken into account."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def _words(path: Path) -> list[str]:
    """Returns the words of a file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields this process's cgroups, of versions 1 and 2, and their parents, whose limits also bind."""
    for line in _words(_OWN_CGROUPS):  # A line has the form "id:controllers:path".
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers:  # Version 2 has one hierarchy for all controllers.
            root = _CGROUP_ROOT
        elif controller in controllers.split(","):
            root = _CGROUP_ROOT / controller
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield root / folder


def _first_number(words: list[str]) -> int | None:
    """Returns the first word as a number, or None if the file is missing or says that there is no limit."""
    if words and words[0].isdigit():
        return int(words[0])
    return None


def usable_cores() -> int:
    """Returns the number of cores that the process's affinity and its cgroups' CPU quotas allow."""
    cores = _assigned_cores()
    for folder in _cgroup_folders("cpu"):
        limit = _words(folder / "cpu.max")
        if not limit:  # Version 1 has the two numbers in two files.
            limit = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        quota = _first_number(limit)
        period = _first_number(limit[1:])
        if quota and period:
            cores = min(cores, math.ceil(quota / period))
    return cores


def _assigned_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_memory() -> int:
    """Returns the bytes that can be allocated without swapping. Cached files count as free."""
    available: int = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        limit = _first_number(_words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes"))
        if limit is not None:
            available = min(available, limit - _anonymous_bytes(folder))
    return max(available, 0)


def _anonymous_bytes(cgroup: Path) -> int:
    """Returns the memory that a cgroup uses, without its cached files."""
    words = _words(cgroup / "memory.stat")
    usage = dict(zip(words[::2], words[1::2], strict=False))
    in_version_1 = usage.get("total_rss", 0)
    return int(usage.get("anon", in_version_1))


def cpu_flags() -> set[str]:
    """Returns the words of /proc/cpuinfo, which hold the instruction sets. Other systems give none."""
    return set(_words(Path("/proc/cpuinfo")))


def cache_folder() -> Path:
    """Returns the folder in which builds and digests are kept."""
    chosen = os.environ.get("FASTDEPLOY_VL_CACHE")
    if chosen:
        return Path(os.path.expanduser(chosen)).absolute()
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home).absolute() / "fastdeploy_vl"
