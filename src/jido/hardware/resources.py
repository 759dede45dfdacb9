"""The memory and the CPU time that this process may take."""

import re
from pathlib import PurePosixPath

import psutil

from jido.hardware.host import Host, LiveHost, read_int

_ROOT = "/sys/fs/cgroup"
_NO_MEMORY_LIMIT = 1 << 60


def folders(host: Host, controller: str) -> list[str]:
    """This process's cgroup and all its parents, in v1 and v2: a limit on any of them binds.

    A container often sees its own group as the root while /proc still names the host's path,
    so folders that do not exist are expected.
    """
    found = []
    for line in (host.read("/proc/self/cgroup") or "0::/").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath("/" if ".." in path.split("/") else path)
        mounts = (
            [f"{_ROOT}/{name}" for name in (controllers, controller)] if controllers else [_ROOT]
        )
        for mount in mounts:
            found += [f"{mount}{level}".rstrip("/") for level in (group, *group.parents)]
    return list(dict.fromkeys(found))


def cpu_quota_cores(host: Host) -> float | None:
    quotas = []
    for folder in folders(host, "cpu"):
        words = (host.read(f"{folder}/cpu.max") or "").split() or [
            host.read(f"{folder}/cpu.cfs_{part}_us") or "" for part in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def _memory_limits(host: Host) -> dict[str, int]:
    limits = {}
    for folder in folders(host, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limit = read_int(host, f"{folder}/{name}")
            if limit and limit < _NO_MEMORY_LIMIT:
                limits[folder] = limit
    return limits


def memory_limit_bytes(host: Host) -> int | None:
    return min(_memory_limits(host).values(), default=None)


def memory_left_bytes(host: Host) -> int | None:
    """Room under the tightest limit. File cache does not count: the kernel reclaims it."""
    left = []
    for folder, limit in _memory_limits(host).items():
        stat = counters(host, f"{folder}/memory.stat")
        left.append(limit - stat.get("anon", stat.get("total_rss", 0)))
    return min(left, default=None)


def counters(host: Host, path: str) -> dict[str, int]:
    pairs = (line.split() for line in (host.read(path) or "").splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdecimal()}


def total_bytes(host: Host) -> int | None:
    if found := re.search(r"^MemTotal:\s*(\d+) kB", host.read("/proc/meminfo") or "", re.MULTILINE):
        return int(found[1]) * 1024
    total: int | None = host.fact("memory_bytes", lambda: psutil.virtual_memory().total)
    return total


def installed_bytes(host: Host) -> int | None:
    """From Linux's memory blocks. MemTotal is only what the kernel left over."""
    folder = "/sys/devices/system/memory"
    size = host.read(f"{folder}/block_size_bytes") or ""
    if not re.fullmatch(r"[0-9a-f]+", size):
        return None
    blocks = sum(bool(re.fullmatch(r"memory\d+", name)) for name in host.entries(folder))
    return blocks * int(size, 16) or None


def free_bytes() -> int:
    available = psutil.virtual_memory().available
    left = memory_left_bytes(LiveHost())
    return available if left is None else max(min(available, left), 0)
