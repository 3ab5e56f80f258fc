"""Imports point down the table of packages in docs/architecture.md, form no cycle, and have no effects."""

import ast
import os
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = sorted(ROOT.glob("dlcore/**/*.py"))
_TABLE = (ROOT / "docs/architecture.md").read_text("utf-8").split("## Packages")[1].split("\n## ")[0]
ORDER = [
    name for row in re.findall(r"^\| (`.*?) \|", _TABLE, re.MULTILINE) for name in re.findall(r"`(\w+)`", row)
]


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


def test_nn_imports_no_reader():
    """It needs only what `predict` takes and what `preparation` holds."""
    names = {name for path in SOURCES if package_of(path) == "nn" for name in imported(path)}
    used = {name.split(".")[2] for name in names if name.startswith("dlcore.data.")}
    assert used <= {"batches", "matching", "preparation"}


def test_readers_and_exporters_load_at_first_use():
    script = (
        "import sys, dlcore as dl; print(*sys.modules); print(dl.data.load, dl.export_onnx, *dir(dl.data))"
    )
    loaded, used = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()
    assert {"dlcore.data.tables", "dlcore.export", "dlcore.models"}.isdisjoint(loaded.split())
    assert "read_table" in used.split()


def test_files_form_no_cycle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    files = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in SOURCES
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imported(path)} - {module}
        for module, path in files.items()
    }
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("library", "home"),
    [("cupy", "backends/cuda"), ("numba", "backends/cpu"), ("mpi4py", "ranks"), ("torch", None)],
)
def test_a_library_is_imported_in_one_place(library, home):
    users = [path for path in SOURCES if any(name.split(".")[0] == library for name in imported(path))]
    assert bool(users) == bool(home) and all(path.is_relative_to(ROOT / "dlcore" / home) for path in users)


# Prints what importing dlcore changes. Libraries that it imports may register exit and fork handlers.
EFFECTS = """
import atexit, gc, logging, os, random, signal, sys, threading, warnings
import numpy as np

def state():
    return {
        "environment": dict(os.environ),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "hooks": (sys.excepthook, threading.excepthook, sys.gettrace(), sys.getprofile(), list(gc.callbacks)),
        "streams": (sys.stdout, sys.stderr, list(logging.root.handlers)),
        "import system": (list(sys.path), list(sys.meta_path)),
        "threads": threading.enumerate(),
        "generators": (random.getstate(), np.random.get_state()[1].tobytes()),
        "numpy": (np.geterr(), np.get_printoptions()),
        "files": (os.getcwd(), os.listdir()),
        "libraries": {"mpi4py", "numba", "llvmlite", "cupy", "duckdb", "torch"} & set(sys.modules),
    }

def spy(module, name):
    def report(*arguments, **options):
        if sys._getframe(1).f_globals["__name__"].startswith("dlcore"):
            print(name)
    setattr(module, name, report)

spy(atexit, "register"), spy(os, "register_at_fork")
before = state()
import dlcore, dlcore.cli, dlcore.workflow
print(*(name for name, value in state().items() if value != before[name]))
"""


@pytest.mark.parametrize(
    ("launcher", "effects"), [({}, []), ({"PMI_RANK": "1", "PMI_SIZE": "2"}, ["register"])]
)
def test_importing_changes_nothing(launcher, effects, tmp_path):
    """A rank has one exit handler, since its job would hang if it ended without joining."""
    folders = dict.fromkeys(("HOME", "DLCORE_CACHE_DIR", "TMPDIR"), str(tmp_path))
    variables = os.environ | launcher | folders | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", EFFECTS], cwd=tmp_path, env=variables, text=True)
    assert output.split() == effects
