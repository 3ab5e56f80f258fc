import configparser
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def setup_options() -> configparser.ConfigParser:
    options = configparser.ConfigParser()
    options.read(ROOT / "setup.cfg")
    return options


def test_every_source_and_data_file_is_packaged():
    options = setup_options()
    packaged = set()
    for package in options["options"]["packages"].split():
        folder = ROOT / ("kernels" if package == "dlcore.kernels" else package.replace(".", "/"))
        patterns = options["options.package_data"].get(package, "").replace(",", " ").split()
        packaged |= {path for pattern in ("*.py", *patterns) for path in folder.glob(pattern)}
    files = (path for top in ("dlcore", "kernels") for path in (ROOT / top).rglob("*") if path.is_file())
    assert {path for path in files if "__pycache__" not in path.parts and path.name[0] != "."} == packaged


def test_starting_the_command_imports_nothing_heavy():
    program = "import sys, dlcore.cli; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, check=True
    ).stdout
    assert not {b"numba", b"cupy", b"safetensors", b"tqdm", b"torch"} & set(modules.split())
