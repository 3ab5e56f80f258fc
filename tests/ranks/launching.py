"""Starts real ranks on loopback, with the `mpiexec` of the mpich wheel."""

import os
import pickle
import subprocess
from pathlib import Path

from bench.launcher import LOOPBACK, MPIEXEC, python_on_ranks
from tests.tools import missing

ROOT = Path(__file__).parents[2]


def command(count, *arguments):
    if not MPIEXEC.exists():
        missing("mpiexec, from the mpich wheel")
    return python_on_ranks(count, *arguments)


def environment(device="numpy", **variables):
    return os.environ | LOOPBACK | {"DLCORE_DEVICE": device, "PYTHONPATH": str(ROOT)} | variables


def launch(count, *arguments, cwd=ROOT, **variables):
    """A job that hangs fails here, and its launcher then ends the ranks."""
    with subprocess.Popen(
        command(count, *arguments),
        cwd=cwd,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            output, errors = job.communicate(timeout=240)
        except BaseException:
            job.terminate()
            raise
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


def play(count, folder, *names, **variables):
    """Runs scenes from `tests.ranks.scenes`."""
    return launch(count, "-m", "tests.ranks.scenes", folder, *names, **variables)


def results(count, folder, *names, **variables):
    """For each rank, what each scene returned."""
    job = play(count, folder, *names, **variables)
    assert job.returncode == 0, job.stdout + job.stderr
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(count)]
