"""The host's CPU limits and memory, from folders that mirror a machine's root."""

import json
import os
import subprocess

import pytest

from jido.hardware import resources
from jido.hardware.host import FolderHost
from jido.hardware.scan import scan_host
from tests.support.machines import codes, install_tool, mirror
from tests.support.rigs import JIDO

GIB = 1 << 30


def host(folder, files):
    return FolderHost(mirror(folder, files))


@pytest.mark.parametrize(
    ("files", "quota", "usable"),
    [
        ({}, None, 12),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, None, 12),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 0.5, 1),
        (
            {
                "proc/self/cgroup": "0::/pods/a",
                "sys/fs/cgroup/pods/cpu.max": "450000 100000",
                "sys/fs/cgroup/pods/a/cpu.max": "800000 100000",
            },
            4.5,
            4,
        ),
        (
            {
                "proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/seen-from-the-host",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 200000,
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
            2,
            2,
        ),
        (
            {
                "proc/self/cgroup": "1:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            },
            None,
            12,
        ),
    ],
)
def test_usable_cores_follow_the_tightest_quota(folder, files, quota, usable):
    found = scan_host(host(folder, files))
    cpu = found.machine.cpu
    assert codes(found) == ["cpu_quota"] * bool(quota)
    assert (cpu.logical_cores, cpu.quota_cores, cpu.usable_cores) == (12, quota, usable)


def test_a_containers_memory_limit_leaves_out_the_file_cache(folder):
    files = {
        "proc/meminfo": f"MemTotal: {754 << 20} kB",
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/memory.max": 90 * GIB,
        "sys/fs/cgroup/a/memory.stat": f"anon {10 * GIB}\nfile {70 * GIB}",
        "sys/fs/cgroup/a/b/memory.max": "max",
    }
    machine = scan_host(host(folder, files)).machine
    assert (machine.memory_bytes, machine.memory_limit_bytes) == (754 * GIB, 90 * GIB)
    assert resources.memory_left_bytes(FolderHost(folder)) == 80 * GIB


def test_topology_from_sysfs(folder):
    files = {"sys/devices/cpu_core/cpus": "0-7", "sys/devices/cpu_atom/cpus": "8-11"}
    for node, cpus in enumerate(["0-11", ""]):
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
    for n in range(12):
        core = f"{n // 2 * 2}-{n // 2 * 2 + 1}" if n < 8 else n
        own = {
            "topology/thread_siblings_list": core,
            "topology/core_siblings_list": "0-11",
            "cache/index2/shared_cpu_list": core if n < 8 else "8-11",
            "cache/index2/size": "1280K" if n < 8 else "2048K",
            "cache/index2/level": 2,
        }
        files.update({f"sys/devices/system/cpu/cpu{n}/{name}": text for name, text in own.items()})
    cpu = scan_host(host(folder, files)).machine.cpu
    assert (cpu.sockets, cpu.physical_cores, cpu.numa_nodes) == (1, 8, 1)
    assert [(t.physical_cores, t.logical_cores) for t in cpu.core_types] == [(4, 8), (4, 4)]
    assert [(c.name, c.size_bytes >> 10, c.count) for c in cpu.caches] == [
        ("L2", 1280, 4),
        ("L2", 2048, 1),
    ]


def test_affinity_limits_usable_cores_but_not_the_fingerprint(cli):
    whole = json.loads(cli("info", "--json").stdout)["machine"]
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *JIDO, "info", "--json"]
    confined = json.loads(subprocess.check_output(command))["machine"]
    assert confined["cpu"]["usable_cores"] == 1
    assert confined["fingerprint"] == whole["fingerprint"]


def test_info_lists_the_software_and_keeps_secrets_out(cli, folder):
    install_tool(folder, "icx", "echo 'Intel(R) oneAPI Compiler 2025.1.0 (2025.1.0.2)'")
    install_tool(folder, "hipcc", "echo 'no ROCm here' >&2; exit 1")
    env = {"PATH": str(folder), "MY_TOKEN": "hunter2", "OMP_PLACES": "cores"}
    text = cli("info", "--json", env=env).stdout
    environment = json.loads(text)["environment"]
    assert "hunter2" not in text
    assert environment["variables"]["OMP_PLACES"] == "cores"
    assert len(environment["backends"]) == 11
    assert environment["backends"]["pytorch"]["available"]
    compilers = environment["compilers"]
    assert compilers["icx"]["version"] == "2025.1.0"
    assert compilers["hipcc"]["reason"] == "failed: no ROCm here"
    assert compilers["gcc"]["reason"] == "not installed"
    assert max(map(len, cli("info", env=env).stdout.splitlines())) <= 80
