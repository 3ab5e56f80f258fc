import os
import subprocess
import sys
from pathlib import Path

import pytest

import dlcore as dl

USERS_TEST = """
import dlcore as dl

def test_default(dlcore_device):
    assert dl.tensor([1.0]).device == dlcore_device
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["dlcore.pytest_plugin"]')
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    extra = {"PYTHONPATH": str(Path(dl.__file__).parent.parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=os.environ | extra, capture_output=True, text=True
    )


def test_a_users_test_runs_on_every_device_present(python):
    result = python("-m", "pytest", "-v", "--dlcore-require", "cpu")
    assert result.returncode == 0
    for device in dl.available_devices():
        assert result.stdout.count(f"test_default[{device}] PASSED") == 1


def test_a_required_device_that_is_missing_fails_the_run(python):
    result = python("-m", "pytest", "--dlcore-require", "cuda:99")
    assert result.returncode != 0 and "--dlcore-require:" in result.stderr


def test_importing_dlcore_loads_neither_parity_nor_pytest(python):
    program = (
        "import sys, dlcore; print('dlcore.parity' in sys.modules);"
        "dlcore.testing.assert_parity; print('pytest' in sys.modules)"
    )
    assert python("-c", program).stdout.split() == ["False", "False"]
