"""Rules of the design that import-linter and mypy cannot see, and the guard against a stale install."""

import ast
import os
from pathlib import Path

from installed_copy import STAMP, stale_files
from shardline.backends.registry import BACKENDS

PACKAGE = Path(__file__).parents[1] / "python_shard/shardline"


def test_no_code_outside_the_back_ends_has_the_name_of_one():
    outside = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "backends")]
    naming = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in outside
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in BACKENDS
    ]
    assert len(outside) > 100
    assert not naming


def test_a_changed_added_or_deleted_file_makes_the_installed_copy_stale(tmp_path):
    source, package = tmp_path / "python_shard/shardline", tmp_path / ".venv/site-packages/shardline"
    rust = tmp_path / "launcher/main.rs"
    for path in (
        source / "a.py",
        package / "a.py",
        source / "b.py",
        package / "b.py",
        rust,
        tmp_path / STAMP,
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1")
        os.utime(path, (1000, 1000))
    assert stale_files(tmp_path, package) == []
    (source / "a.py").write_text("2")
    (source / "b.py").rename(source / "c.py")
    os.utime(rust, (1001, 1001))
    assert [path.name for path in stale_files(tmp_path, package)] == ["a.py", "b.py", "c.py", "main.rs"]
