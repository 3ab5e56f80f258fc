"""Stands in for `cupy.cuda.nccl`, with its names, argument types and constants, and sums over MPI."""

import ctypes
import operator
import os
from collections.abc import Callable

import numpy as np

from dlcore import ranks

_ID_BYTES = 128


class HostNccl:
    """`enqueue` takes the stream that a sum was asked for on, and a function that makes the sum."""

    NCCL_SUM, NCCL_FLOAT32 = 0, 7

    class NcclError(RuntimeError):
        pass

    def __init__(self, enqueue: Callable[[int, Callable[[], None]], None]) -> None:
        self._enqueue = enqueue

    def get_unique_id(self) -> bytes:
        return os.urandom(_ID_BYTES)

    def NcclCommunicator(self, ndev: int, commId: bytes, rank: int) -> "HostNccl":
        assert type(commId) is bytes and len(commId) == _ID_BYTES
        assert ranks.all_gather((ndev, commId, rank)) == [(ndev, commId, other) for other in range(ndev)]
        return self

    def allReduce(self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, stream: int) -> None:
        floats = ctypes.c_float * operator.index(count)
        assert (datatype, op) == (self.NCCL_FLOAT32, self.NCCL_SUM)

        def all_reduce() -> None:
            assert set(ranks.all_gather(count)) == {count}, "NCCL would hang, or mix the arrays up"
            total = np.asarray(floats.from_address(recvbuf))
            total[:] = floats.from_address(sendbuf)
            ranks.all_reduce(total)

        self._enqueue(stream, all_reduce)
