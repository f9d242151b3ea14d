"""What this process may use of the machine, with container limits taken into account."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control groups, of versions 1 and 2, and their parents, whose limits also bind."""
    for line in _words(_OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            root = _CGROUP_ROOT / (controller if controllers else "")
            yield from (root / folder for folder in (group, *group.parents))


def _number(words: list[str]) -> int | None:
    """None where the file is missing or says that there is no limit."""
    return int(words[0]) if words and words[0].isdigit() else None


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        limit = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        quota, period = _number(limit), _number(limit[1:])
        if quota and period:
            cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory() -> int:
    """Bytes that can be allocated without swapping. Cached files count as free."""
    available: int = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        limit = _number(_words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes"))
        if limit is not None:
            words = _words(folder / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            available = min(available, limit - int(usage.get("anon", usage.get("total_rss", 0))))
    return max(available, 0)


def cpu_flags() -> set[str]:
    """The words of /proc/cpuinfo, which hold the instruction sets; empty on other systems."""
    return set(_words(Path("/proc/cpuinfo")))


def cache_folder() -> Path:
    if chosen := os.environ.get("FASTDEPLOY_VL_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fastdeploy_vl"
