"""A pytest plugin. Tests run against the installed wheel, so it refuses one older than the checkout."""

import filecmp
from importlib import util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# `make` writes this once it has installed the wheel.
STAMP = ".venv/.shardline"
RUST_SOURCES = ("launcher", "kernels", "proto", "Cargo.toml", "Cargo.lock")


def stale_files(root, package):
    """Python files are compared by content. The Rust inside the binaries can be judged only by its age."""
    source = root / "python_shard/shardline"
    names = {path.relative_to(folder) for folder in (source, package) for path in folder.rglob("*.py")}
    _, differing, missing = filecmp.cmpfiles(source, package, sorted(names), shallow=False)
    stale = [source / name for name in (*differing, *missing)]
    if package.is_relative_to(root / ".venv") and (root / STAMP).exists():
        built = (root / STAMP).stat().st_mtime_ns
        paths = (path for name in RUST_SOURCES for path in (root / name, *(root / name).rglob("*")))
        stale += [path for path in paths if path.is_file() and path.stat().st_mtime_ns > built]
    return [path.relative_to(root) for path in stale]


def pytest_sessionstart(session):
    spec = util.find_spec("shardline")
    if spec is None:
        raise pytest.UsageError("shardline is not installed: run the tests with `make quick ARGS=...`")
    if stale := stale_files(ROOT, Path(spec.origin).parent):
        more = f" and {len(stale) - 1} more" if len(stale) > 1 else ""
        raise pytest.UsageError(
            f"the installed shardline is stale, since `{stale[0]}`{more} changed after it was built: "
            "run the tests with `make quick ARGS=...`, which installs it again"
        )
