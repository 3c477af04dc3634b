"""The default memory budget inside containers."""

import pytest

from shardline.probe.host import free_bytes


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box\n",
            {
                "pod/box/memory.max": "max\n",
                "pod/memory.max": "9000\n",
                "pod/memory.current": "5000\n",
                "pod/memory.stat": "anon 4000\ninactive_file 700\nactive_file 300\n",
            },
        ),
        (
            "3:cpu,cpuacct:/docker/box\n2:memory:/docker/box\n",
            {
                "memory/memory.limit_in_bytes": "9000\n",
                "memory/memory.usage_in_bytes": "5000\n",
                "memory/memory.stat": "total_inactive_file 700\ntotal_active_file 300\n",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_a_cgroups_limit_counts_and_its_page_cache_is_free(tmp_path, membership, files):
    for name, content in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert free_bytes(tmp_path / "cgroup", tmp_path) == 5000
