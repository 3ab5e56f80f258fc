"""Runs Python such that file permissions hold, even for root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tools import missing


def run_unprivileged(*arguments, cwd=Path(__file__).parents[2], env=None):
    if os.name != "posix":
        pytest.skip("Windows has no read-only folders")
    prefix = []
    if os.geteuid() == 0:
        if shutil.which("setpriv") is None:
            missing("setpriv is needed to take root's right to write anywhere")
        prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    command = [*prefix, sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)
