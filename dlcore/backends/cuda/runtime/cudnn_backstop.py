"""Offers cuDNN's convolutions to the backend, for as long as cuDNN works."""

import warnings
from functools import partial
from typing import Any

from dlcore.backends.cuda.lowering.cudnn import CudnnConv, conv_pass_of
from dlcore.backends.cuda.runtime.cudnn_api import CudnnError
from dlcore.backends.cuda.runtime.first_use import Trial, agrees_with_general_path, trial_of
from dlcore.backends.cuda.runtime.queue import Queue
from dlcore.backends.cuda.target import CudnnConvPass, CudnnEngine


@trial_of.register
def _cudnn_trial(how: CudnnConv) -> Trial:
    """A plan is built for one shape, so its trial has the layer's full size."""
    return Trial(f"a plan of {how.engine.name}", repr(how), partial(agrees_with_general_path, how))


class CudnnBackstop:
    """Plans passes in cuDNN. After a failure it says so, and offers no more."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._engines: dict[CudnnConvPass, CudnnEngine | None] = {}
        self._has_failed = False

    def __call__(self, op: Any, precision: str, dtype: str) -> CudnnConv | None:
        """Returns the algorithm for a pass of convolution whose result has `dtype`, if cuDNN has one."""
        conv_pass = conv_pass_of(op, precision, dtype)
        if conv_pass is None or self._has_failed:
            return None
        if conv_pass not in self._engines:
            self._engines[conv_pass] = self._plan(conv_pass)
        engine = self._engines[conv_pass]
        return CudnnConv(op, precision, dtype, engine) if engine else None

    def _plan(self, conv_pass: CudnnConvPass) -> CudnnEngine | None:
        try:
            return self._queue.run(self._queue.device.cudnn_engine, conv_pass)
        except CudnnError as error:
            self._has_failed = True
            warnings.warn(
                f"{self._queue.name} goes on without cuDNN, on dlcore's own kernels, because {error}",
                stacklevel=2,
            )
            return None
