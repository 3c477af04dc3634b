"""The limits that this process's cgroups and all enclosing ones set, in version 1 and version 2."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# For version 2 and version 1, these are the limits' files, the usage's file, and the statistics of the page
# cache. Beyond `memory.high` nothing is killed, but the kernel stalls every process that asks for a page.
MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


@dataclass(frozen=True)
class Cgroups:
    membership: Path = Path("/proc/self/cgroup")
    mounts: Path = Path("/proc/self/mountinfo")
    usual_mount: Path = Path("/sys/fs/cgroup")

    def free_bytes(self) -> Iterator[int]:
        """Gives what each memory limit still allows. The page cache counts as free."""
        for folder in self._folders("memory"):
            statistics = dict(re.findall(r"^(\w+) (\d+)$", _read(folder / "memory.stat"), re.MULTILINE))
            for limit_files, usage_file, cache_fields in MEMORY_FILES:
                limits = [_read(folder / name) for name in limit_files]
                if not any(limits):
                    continue
                # Version 1 also gives the limit of enclosing groups that a container cannot see.
                limits.append(statistics.get("hierarchical_memory_limit", ""))
                cache = sum(int(statistics.get(name, 0)) for name in cache_fields)
                used = max(0, int(_read(folder / usage_file) or 0) - cache)
                yield from (max(0, int(limit) - used) for limit in limits if limit.isdecimal())

    def cpu_quotas(self) -> Iterator[float]:
        """Gives how many cores' time each quota grants."""
        for folder in self._folders("cpu"):
            version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
            # No quota reads `max` or `-1`.
            if quota.isdecimal() and period.isdecimal():
                yield int(quota) / int(period)

    def _folders(self, controller: str) -> Iterator[Path]:
        """Gives this process's group, and those around it as far as they are visible."""
        for line in _read(self.membership).splitlines():
            _, controllers, group = line.split(":", 2)
            # Version 2 has one hierarchy, whose line names no controller.
            if not controllers or controller in controllers.split(","):
                mount, inner = self._locate(controller if controllers else "", PurePosixPath(group))
                yield from (mount / part for part in (inner, *inner.parents))

    def _locate(self, controller: str, group: PurePosixPath) -> tuple[Path, PurePosixPath]:
        """Gives a mount that shows the group, and the group's place in it.

        A container without a cgroup namespace is told its group's name on the host, and has only that group
        mounted. Where several mounts show the group, the one that shows the most around it wins.
        """
        found = []
        for line in _read(self.mounts).splitlines():
            fields = [
                re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in line.split(" ")
            ]
            (root, mount) = fields[3:5]
            kind = fields[-3]
            options = fields[-1].split(",")
            is_wanted = (kind == "cgroup" and controller in options) if controller else kind == "cgroup2"
            if is_wanted and group.is_relative_to(root) and Path(mount, group.relative_to(root)).is_dir():
                found.append((Path(mount), group.relative_to(root)))
        # Sandboxes may list no such mount, and still offer the files.
        usual = self.usual_mount / controller, group.relative_to("/")
        return max(found, key=lambda place: len(place[1].parts), default=usual)


def _read(path: Path) -> str:
    """Which files a group has depends on the kernel, the controllers and our permissions."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
