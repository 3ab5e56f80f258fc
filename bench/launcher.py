"""Starts ranks on this machine alone, with the `mpiexec` of the mpich wheel."""

import sys
from pathlib import Path

MPIEXEC = Path(sys.executable).with_name("mpiexec")
# Ranks on one machine talk through shared memory. These keep every other transport on loopback.
LOOPBACK = {
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def python_on_ranks(count: int, *arguments: object) -> list[str]:
    options = "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", count
    return [str(word) for word in (MPIEXEC, *options, sys.executable, *arguments)]
