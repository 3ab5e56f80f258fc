"""Starts real ranks on loopback, with the `mpiexec` of the mpich wheel."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from tests.tools import missing

ROOT = Path(__file__).parents[2]
MPIEXEC = Path(sys.executable).with_name("mpiexec")
# Ranks on one machine talk through shared memory. These keep MPICH's other transports on loopback.
LOOPBACK = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def command(count, *arguments):
    if not MPIEXEC.exists():
        missing("mpiexec, from the mpich wheel")
    options = "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", str(count)
    return [MPIEXEC, *options, sys.executable, *map(str, arguments)]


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
