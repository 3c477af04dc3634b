"""The default memory budget and the number of threads inside containers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shardline.memory import host
from shardline.memory.cgroups import Cgroups

# As a host and Docker list them, with `@` for the mount point.
V2 = "35 24 0:30 {} @ rw,nosuid,nodev,noexec,relatime shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "912 905 0:33 {} @/{} ro,nosuid,nodev,noexec,relatime master:15 - cgroup cgroup rw,{}\n"
USED_V2 = {"memory.current": "5000", "memory.stat": "anon 4000\ninactive_file 700\nactive_file 300"}
STAT_V1 = "total_inactive_file 700\ntotal_active_file 300\nhierarchical_memory_limit {}"
UNLIMITED_V1 = 9223372036854771712


def used_v1(limit, hierarchical_limit):
    stat = STAT_V1.format(hierarchical_limit)
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 5000, "memory.stat": stat}


def cgroups(tmp_path, membership, mounts, groups):
    root = tmp_path / "c groups"
    for group, files in groups.items():
        (root / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (root / group / name).write_text(f"{content}\n")
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(mounts.replace("@", str(root).replace(" ", r"\040")))
    return Cgroups(tmp_path / "cgroup", tmp_path / "mountinfo", root)


MEMORY = {
    "an enclosing group": (
        "0::/pod/box",
        V2.format("/"),
        {"pod/box": {"memory.max": "max", "memory.high": "max"}, "pod": USED_V2 | {"memory.max": 9000}},
    ),
    "memory.high in a namespace": (
        "0::/",
        V2.format("/"),
        {"": USED_V2 | {"memory.max": 20000, "memory.high": 9000}},
    ),
    "a group inside a container without a namespace": (
        "0::/docker/box/app",
        V2.format("/docker/box"),
        {"": USED_V2 | {"memory.max": 20000}, "app": USED_V2 | {"memory.max": 9000}},
    ),
    "a container's own group of its host's name": (
        "0::/system.slice/box.scope",
        V2.format("/system.slice/box.scope"),
        {"": USED_V2 | {"memory.max": 9000}, "system.slice": USED_V2 | {"memory.max": 6000}},
    ),
    "version 1 with no mount listed": (
        "3:cpu,cpuacct:/docker/box\n2:memory:/docker/box\n0::/",
        "",
        {"memory": used_v1(9000, 9000)},
    ),
    "version 1 under a pod's limit": (
        "2:hugetlb,memory:/pod/box",
        V1.format("/pod/box", "both", "hugetlb,memory"),
        {"both": used_v1(UNLIMITED_V1, 9000)},
    ),
}


@pytest.mark.parametrize("case", MEMORY)
def test_a_cgroups_limit_counts_and_its_page_cache_is_free(tmp_path, case):
    assert host.free_bytes(cgroups(tmp_path, *MEMORY[case])) == 5000


def quota_v1(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "mounts", "groups", "cores"),
    [
        ("0::/", V2.format("/"), {"": {"cpu.max": "max 100000"}}, 8),
        ("0::/", V2.format("/"), {"": {"cpu.max": "6400000 100000"}}, 8),
        ("0::/", V2.format("/"), {"": {"cpu.max": "50000 100000"}}, 1),
        ("0::/a/b", V2.format("/"), {"a": {"cpu.max": "175000 50000"}, "a/b": {"cpu.max": "max 100000"}}, 3),
        ("0::/docker/box", V2.format("/docker/box"), {"": {"cpu.max": "200000 100000"}}, 2),
        (
            "4:cpu,cpuacct:/box",
            V1.format("/box", "cpu,cpuacct", "cpu,cpuacct"),
            {"cpu,cpuacct": quota_v1(400000)},
            4,
        ),
        ("4:cpu:/\n3:cpuset:/", V1.format("/", "cpu", "cpu"), {"cpu": quota_v1(-1)}, 8),
    ],
)
def test_threads_stay_within_the_cpuset_and_the_quota(
    tmp_path, monkeypatch, membership, mounts, groups, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert host.cores(cgroups(tmp_path, membership, mounts, groups)) == cores


def test_cudas_code_is_unmapped_and_torch_still_works():
    host.unmap_torchs_code()
    mappings = re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text())
    code = [each for each in mappings if re.match(r"\S+ r-xp .*/nvidia/", each)]
    if not code:
        pytest.skip("this torch has no CUDA")
    assert all(re.search(r"^Rss: +0 kB", each, re.MULTILINE) for each in code)
    assert torch.ones(3, 3).mm(torch.ones(3, 3)).sum() == 27


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")
def test_cudas_code_is_unmapped_while_torch_is_still_being_imported():
    program = """
from shardline.memory import host
with host.unmapping_torchs_code():
    import torch
    before = host._mapped_file_bytes()
host.unmap_torchs_code()
print(before - host._mapped_file_bytes())
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) <= host.UNMAP_EVERY_BYTES
