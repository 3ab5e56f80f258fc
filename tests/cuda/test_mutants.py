"""A wrong index or sign in any kernel must fail a test."""

import subprocess
import sys
from pathlib import Path

import pytest

from dlcore.backends.cuda.kernel import KERNEL_FOLDER
from tests.cuda.opening import require_harness

# The harness replaces ptx.cuh with its own.
FILES = sorted({path.name for path in KERNEL_FOLDER.glob("*.cu*")} - {"ptx.cuh"})


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("file", FILES)
def test_no_mutant_survives(file):
    require_harness()
    command = [sys.executable, "-m", "tests.cuda.mutate", file]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
