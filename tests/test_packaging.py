"""Installing: what the wheels hold, what the package requires, and the Makefile's choice of Python."""

import configparser
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.tools import missing

ROOT = Path(__file__).parent.parent


@pytest.fixture
def clone(tmp_path):
    """A copy of the package and its build files, in a folder named as `git clone` names it."""
    clone = tmp_path / "dlcore"
    shutil.copytree(ROOT / "dlcore", clone / "dlcore", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    return clone


def built(clone, hook):
    """The wheel that a hook of the build backend makes, as it would for pip."""
    program = f"from setuptools import build_meta; build_meta.{hook}('dist')"
    subprocess.run([sys.executable, "-c", program], cwd=clone, check=True)
    return zipfile.ZipFile(*clone.glob("dist/*.whl"))


def test_every_source_and_data_file_is_packaged(clone):
    files = {path.relative_to(clone).as_posix() for path in clone.glob("dlcore/**/*") if path.is_file()}
    with built(clone, "build_wheel") as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files


def test_a_script_beside_the_clone_imports_an_editable_install(clone, tmp_path):
    with built(clone, "build_editable") as wheel:
        wheel.extractall(tmp_path / "site")
    # With -S and last on the path, this environment gives its libraries but not its own install of dlcore.
    (tmp_path / "script.py").write_text(
        f"import site, sys; site.addsitedir('site'); sys.path.append({sysconfig.get_path('purelib')!r})\n"
        "import dlcore; print(dlcore.Trainer and dlcore.__file__)"
    )
    found = subprocess.check_output([sys.executable, "-E", "-S", "script.py"], cwd=tmp_path)
    assert Path(found.decode().strip()).samefile(clone / "dlcore/__init__.py")


def requirements(section, option, python="3.14"):
    options = configparser.ConfigParser()
    options.read(ROOT / "setup.cfg")
    listed = map(Requirement, options[section][option].strip().splitlines())
    return {r.name: r for r in listed if not r.marker or r.marker.evaluate({"python_version": python})}


@pytest.mark.parametrize("name", ["numba", "llvmlite"])
def test_the_compilers_are_declared_and_bounded(name):
    assert {clause.operator for clause in requirements("options", "install_requires")[name].specifier} == {
        *(">=", "<")
    }


def test_the_kernel_cache_is_keyed_on_both_compilers(tmp_path, monkeypatch):
    from dlcore.backends.cpu.runtime import library

    folder = library.cache_folder.__wrapped__
    folders = [folder()]
    monkeypatch.setattr("llvmlite.__version__", "9.9.9")
    folders.append(folder())

    import numba

    installed = Path(find_spec("numba").origin).with_name("_version.py").read_text()
    monkeypatch.setattr(numba.__spec__, "origin", str(tmp_path / "__init__.py"))
    for version in (numba.__version__, "9.9.9"):
        (tmp_path / "_version.py").write_text(installed.replace(numba.__version__, version))
        folders.append(folder())
    assert folders[0] != folders[1] == folders[2] != folders[3]


def test_cuda12_requires_nothing_that_torch_needs_in_version_13():
    wanted = requirements("options.extras_require", "cuda12")
    assert not wanted.keys() & {"cuda-toolkit", "cuda-bindings"}
    assert not wanted["cupy-cuda12x"].extras and "14.3.0" not in wanted["cupy-cuda12x"].specifier


def test_cuda12_allows_a_cupy_that_is_built_for_python_3_15():
    assert "14.3.0" in requirements("options.extras_require", "cuda12", "3.15")["cupy-cuda12x"].specifier


def test_cuda13_allows_another_cublas_than_the_toolkits():
    wanted = requirements("options.extras_require", "cuda13")
    assert "nvidia-cublas" in wanted and "cublas" not in wanted["cuda-toolkit"].extras


@pytest.fixture
def make(tmp_path):
    """Runs the Makefile in an empty folder, and returns its status and its errors."""
    if os.name != "posix":
        pytest.skip("the Makefile needs a POSIX shell")
    if shutil.which("make") is None:
        missing("make is not installed")
    # Without the settings of a make that runs these tests.
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    (tmp_path / "setup.cfg").touch()

    def run(*arguments):
        command = "make", "-f", ROOT / "Makefile", *arguments
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, done.stderr

    return run


def python_claiming(version, path):
    """An interpreter that runs `-c` with another `sys.version_info`, and only notes anything else."""
    path.parent.mkdir(parents=True, exist_ok=True)
    claim = f"import sys; sys.version_info = {version}"
    path.write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exec "{sys.executable}" -c "{claim}; $2"\necho "$@" >> calls\n'
    )
    path.chmod(0o755)
    return f"PYTHON={path}"


@pytest.mark.parametrize("target", ["train", "test", "gpu-check"])
def test_an_old_python_is_refused_and_a_newer_one_then_works(target, make, tmp_path):
    status, errors = make(target, python_claiming((3, 11, 9), tmp_path / "old"))
    assert status and "needs Python 3.12" in errors and "is 3.11" in errors
    assert {path.name for path in tmp_path.iterdir()} == {"old", "setup.cfg"}
    assert make(".venv/bin/pip", python_claiming((3, 14, 0), tmp_path / "new")) == (0, "")
    assert (tmp_path / "calls").read_text() == "-m venv .venv\n"


@pytest.mark.parametrize(
    ("version", "message"), [((3, 11), "delete .venv and"), ((3, 12), "has Python 3.12")]
)
def test_an_environment_of_another_python_is_named(version, message, make, tmp_path):
    python_claiming(version, tmp_path / ".venv/bin/python")
    status, errors = make(".venv/bin/pip", python_claiming((3, 14), tmp_path / "new"))
    assert status and message in errors


@pytest.mark.parametrize("state", ["working", "broken", "absent"])
def test_the_default_python_is_that_of_the_version_file_if_it_runs(state, make, tmp_path):
    (tmp_path / ".python-version").write_text("3.1\n")
    python_claiming((3, 2), tmp_path / "bin/python3")
    if state != "absent":
        python_claiming((3, 1), tmp_path / "bin/python3.1")
    if state == "broken":
        (tmp_path / "bin/python3.1").write_text("#!/bin/sh\nexit 127\n")
    # Both are too old, so that the refusal names the one that was chosen.
    _, errors = make("check-python")
    assert ("python3.1 is 3.1" if state == "working" else "python3 is 3.2") in errors


def test_starting_the_command_imports_nothing_heavy():
    program = "import sys, dlcore.cli; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, check=True
    ).stdout
    assert not {b"numba", b"cupy", b"safetensors", b"tqdm", b"torch"} & set(modules.split())
