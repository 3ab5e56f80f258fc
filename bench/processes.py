"""Starting the benchmark's processes, and measuring them."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
# Some machines set these, and they hold NumPy's BLAS to half its speed.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class Failure(Exception):
    """A process that crashed, or a result that was wrong."""


class Finished(NamedTuple):
    seconds: float
    stdout: str
    stderr: str


def child_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _HANDICAPS} | dict(extra or {})


def run_python(*arguments: str, environment: Mapping[str, str] | None = None) -> Finished:
    """Times a whole Python process."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=child_environment(environment),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Failure(f"python {' '.join(arguments)} failed:\n{done.stderr}")
    return Finished(time.perf_counter() - began, done.stdout, done.stderr)


def probe(name: str, device: str, **arguments: Any) -> Any:
    """Calls a function of `bench.probes` in a process of its own."""
    command = "-m", "bench.probes", name, json.dumps(arguments)
    return json.loads(run_python(*command, environment={"DLCORE_DEVICE": device}).stdout)
