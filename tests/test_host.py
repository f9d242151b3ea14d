import os
from types import SimpleNamespace

import psutil
import pytest

from fastdeploy_vl.core import host

V1 = "4:cpu,cpuacct:/pod/job\n3:memory:/pod/job\n"
V2 = "0::/pod/job\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("", {}, 8, 9000),
        (V2, {"pod/job/cpu.max": "max 100000", "pod/job/memory.max": "max"}, 8, 9000),
        (V2, {"pod/job/cpu.max": "150000 100000", "pod/job/memory.max": "5000"}, 2, 5000),
        (V2, {"pod/job/cpu.max": "400 100", "pod/cpu.max": "10 100", "pod/memory.max": "70"}, 1, 70),
        (V2, {"cpu.max": "6400 100", "memory.max": "5000", "memory.stat": "anon 1000\nfile 3000"}, 8, 4000),
        (V2, {"memory.max": "5000", "memory.stat": "anon 6000"}, 8, 0),
        (V1, {"cpu/pod/job/cpu.cfs_quota_us": "300", "cpu/pod/job/cpu.cfs_period_us": "100"}, 3, 9000),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8, 9000),
        (V1, {"memory/pod/job/memory.limit_in_bytes": "9223372036854771712"}, 8, 9000),
        (V1, {"memory/memory.limit_in_bytes": "500", "memory/memory.stat": "rss 1\ntotal_rss 200"}, 8, 300),
    ],
)
def test_container_limits(tmp_path, monkeypatch, groups, files, cores, memory):
    for name, text in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    assert (host.usable_cores(), host.available_memory()) == (cores, memory)


def test_cache_folder(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "FASTDEPLOY_VL_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    assert host.cache_folder() == tmp_path / "FASTDEPLOY_VL_CACHE"
    monkeypatch.setenv("FASTDEPLOY_VL_CACHE", "~no-such-user")
    assert host.cache_folder().name == "~no-such-user"
    monkeypatch.delenv("FASTDEPLOY_VL_CACHE")
    assert host.cache_folder() == tmp_path / "XDG_CACHE_HOME" / "fastdeploy_vl"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert host.cache_folder() == tmp_path / "HOME" / ".cache" / "fastdeploy_vl"
