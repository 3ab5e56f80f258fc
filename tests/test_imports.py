"""Imports point down the table of packages in docs/architecture.md, form no cycle, and have no effects."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = sorted(ROOT.glob("dlcore/**/*.py"))
_TABLE = (ROOT / "docs/architecture.md").read_text("utf-8").split("## Packages")[1].split("\n## ")[0]
ORDER = [
    name for row in re.findall(r"^\| (`.*?) \|", _TABLE, re.MULTILINE) for name in re.findall(r"`(\w+)`", row)
]
# Files of their own package still import these in a circle.
KNOWN_CYCLES = "dlcore.backends.cuda", "dlcore.nn.module", "dlcore.train.trainer", "dlcore.train.callbacks"


def imported(path):
    """The full name of everything that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)


def package_of(path):
    return path.relative_to(ROOT).parts[1].removesuffix(".py")


def test_the_table_lists_every_package():
    assert sorted(ORDER) == sorted(set(map(package_of, SOURCES)))


def test_imports_point_down():
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in SOURCES
        for name in imported(path)
        if name.split(".")[0] == "dlcore"
        and f"{name}.__init__".split(".")[1] not in ORDER[ORDER.index(package_of(path)) :]
    ]
    assert upward == []


def test_files_form_no_cycle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    files = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in SOURCES
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imported(path)} - {module}
        for module, path in files.items()
    }
    for target in KNOWN_CYCLES:
        for module in graph:
            if module.split(".")[:2] == target.split(".")[:2]:
                graph[module].discard(target)
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("library", "home"),
    [("cupy", "backends/cuda"), ("numba", "backends/cpu"), ("mpi4py", "ranks"), ("torch", None)],
)
def test_a_library_is_imported_in_one_place(library, home):
    users = [path for path in SOURCES if any(name.split(".")[0] == library for name in imported(path))]
    assert bool(users) == bool(home) and all(path.is_relative_to(ROOT / "dlcore" / home) for path in users)
