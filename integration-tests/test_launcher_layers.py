"""The launcher's top-level modules import each other in one direction only."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "launcher" / "src"


def imported_modules(code, depth):
    """The first name of each path from the crate's root. The code's module lies `depth` below that root."""
    code = re.sub(r"(?m)^\s*//.*", "", code)
    # An inline module is indented, and its `super` is one level short of the file's.
    root = rf"\bcrate::|(?m:^)(?:pub )?use (?:super::){{{depth}}}(?!super)"
    for start in re.finditer(root, code):
        nesting, previous = 0, "{"
        for token in re.finditer(r"\w+|[{},]", code[start.end() :]):
            nesting += {"{": 1, "}": -1}.get(token[0], 0)
            if nesting <= 1 and previous in "{," and token[0].isidentifier():
                yield token[0]
            if nesting == 0:
                break
            previous = token[0]


def test_every_form_of_import_is_seen():
    code = """
use crate::{a::{b, c}, d, e::f::{g::{h}, i},};
use super::super::j::k;
use super::sibling;
// crate::comment
fn main() { crate::l::m(n, o) }
"""
    assert list(imported_modules(code, depth=2)) == ["a", "d", "e", "j", "l"]


def test_no_import_cycle_joins_two_top_level_modules():
    imports = defaultdict(set)
    for file in SOURCE.rglob("*.rs"):
        path = [name for name in file.relative_to(SOURCE).with_suffix("").parts if name != "mod"]
        imports[path[0]] |= set(imported_modules(file.read_text(), len(path))) - {path[0]}
    assert {"api", "supervisor"} <= imports["commands"] <= imports.keys()
    # A `CycleError` names the modules of the cycle.
    graphlib.TopologicalSorter(imports).prepare()
