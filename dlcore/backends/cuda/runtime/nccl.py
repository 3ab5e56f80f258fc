"""Implements all-reduce between GPUs with CuPy's NCCL. MPI only sets up the communicator."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dlcore import ranks
from dlcore.errors import DeviceError


def load_library() -> Any:
    with warnings.catch_warnings(action="ignore"):  # CuPy's own advice would come from every rank.
        from cupy.cuda import nccl
    if not nccl.available:
        from dlcore.backends.cuda.runtime.libraries import cuda_major

        package = f"nvidia-nccl-cu{cuda_major()}"
        raise DeviceError(f"training on several GPUs needs NCCL. Run: pip install {package}")
    return nccl


class Nccl:
    """A communicator on the current device, which queues work on one stream. All ranks make it at once."""

    def __init__(self, library: Any, stream: int, bus_id: str) -> None:
        self._library, self._stream = library, stream
        gpus = ranks.all_gather((platform.node(), bus_id))
        for rank, gpu in enumerate(gpus):
            if gpus.index(gpu) != rank:
                raise DeviceError(
                    f"ranks {gpus.index(gpu)} and {rank} have the same GPU on {gpu[0]}: start one rank for "
                    'each GPU, and name the device "cuda", with no number'
                )
        with self._explained():
            name = ranks.on_first(library.get_unique_id)
            self._communicator = library.NcclCommunicator(len(gpus), name, ranks.rank())

    def all_reduce(self, address: int, count: int) -> None:
        """Queues an in-place sum of `count` floats over the ranks."""
        kind, operation = self._library.NCCL_FLOAT32, self._library.NCCL_SUM
        with self._explained():
            self._communicator.allReduce(address, address, count, kind, operation, self._stream)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._library.NcclError as error:
            raise DeviceError(f"NCCL failed ({error}). With NCCL_DEBUG=WARN it says why") from error
