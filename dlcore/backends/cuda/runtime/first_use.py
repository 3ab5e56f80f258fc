"""Verifies each fast kernel against the general path, before its first use on a machine."""

import hashlib
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, singledispatch
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from dlcore.backends.base import AllocationError, Backend
from dlcore.backends.cache import cache_root
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.im2col import Im2col
from dlcore.backends.cuda.lowering.implicit_gemm import ImplicitGemmConv, kernel_of, moments_beside
from dlcore.backends.cuda.runtime.driver import driver_version
from dlcore.backends.memory import ceil_div
from dlcore.ir import build
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.graph import Primitive, Program, Spec, Value
from dlcore.ir.windows import ConvDim, ConvShape

# Several tiles, and several splits of the weights' gradient.
_PIXELS = 1024
# Of the general path's im2col matrix, which the layer itself may have no room for.
_MAX_ELEMENTS = 1 << 21
# The general path rounds each tap's sum over the filters to bfloat16, which holds integers up to 256. A sum
# of this many random signs has a standard deviation of 21.
_MAX_SIGNS = 1024


class Trial(NamedTuple):
    """Describes how to verify a fast kernel or a library's plan."""

    name: str  # for the warning
    key: str  # All that decides the verdict, but for the machine: a kernel's source, say.
    passes: Callable[[Backend], bool]


@singledispatch
def trial_of(how: Primitive) -> Trial | None:
    """Returns the trial that a primitive must pass. Each fast path registers its own."""
    return None


def _general(how: Algorithm) -> Algorithm:
    return Im2col(how.op, how.precision, how.dtype)


def _small(conv: ConvShape) -> ConvShape:
    """Shrinks a convolution to a few small images. Sizes are arguments, so the kernel is the same."""
    pixels = min(_PIXELS, ceil_div(_MAX_ELEMENTS, prod(conv.weight[1:])))
    rows = _shortened(conv.rows, 1 + isqrt(pixels // 2))
    columns = _shortened(conv.columns, ceil_div(pixels, 2 * rows.out))
    return conv._replace(batch=1 + ceil_div(pixels, rows.out * columns.out), rows=rows, columns=columns)


def _shortened(axis: ConvDim, outputs: int) -> ConvDim:
    dropped = max(0, min(axis.out - outputs, (axis.size - 1) // axis.stride))
    return axis._replace(size=axis.size - dropped * axis.stride, out=axis.out - dropped)


def agrees_with_general_path(how: Algorithm, backend: Backend) -> bool:
    """Compares a convolution with im2col on -1, 0 and 1, whose sums are exact in any order."""
    conv = how.op.conv
    inputs = [Value(Spec(shape, FLOAT32)) for shape in how.op.operand_shapes]
    operands = [build.cast(x, BFLOAT16) for x in inputs] if how.precision == "bfloat16" else inputs
    outputs = [algorithm.applied(*operands) for algorithm in (how, _general(how))]

    rng, share = np.random.default_rng(0), min(1, _MAX_SIGNS / conv.out_channels)
    signs = [rng.integers(-1, 2, x.size) * (rng.random(x.size) < share) for x in inputs]
    buffers = [backend.upload(array.astype(FLOAT32)) for array in signs]
    widened = [build.cast(y, FLOAT32) for y in outputs]
    values = [*widened, *moments_beside(outputs[0])]
    results = backend.bind(Program(inputs, [], values))(buffers, [])
    found, expected, *moments = map(backend.download, results, (y.spec for y in values))
    if moments:
        samples = expected.reshape(-1, conv.out_channels).astype(np.float64)
        if not np.allclose(moments, [samples.mean(0), samples.var(0)], rtol=1e-5, atol=1e-5):
            return False
    return np.array_equal(found, expected)


@trial_of.register
def _implicit_gemm_trial(how: ImplicitGemmConv) -> Trial:
    kernel, small = kernel_of(how), replace(how, op=replace(how.op, conv=_small(how.op.conv)))
    return Trial(
        f"a tensor-core kernel ({kernel.name})", kernel.entry, partial(agrees_with_general_path, small)
    )


class Verdicts:
    """Records which kernels this GPU and CUDA version get right, in the user's cache folder."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._known: dict[str, bool] = {}
        self._has_warned = False

    def vetted[T: Primitive](self, how: T) -> T | None:
        """Returns the primitive itself, or None if it gives wrong results on this machine."""
        trial = trial_of(how)
        if trial is None:
            return how
        if trial.key not in self._known:
            try:
                self._known[trial.key] = self._verdict(trial)
            except AllocationError:  # The general path would not fit either. A later program checks again.
                return how
        if self._known[trial.key]:
            return how
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{trial.name} gives wrong results on {self._backend.name}, so a slower kernel takes its "
                "place. Please report this, with the output of `dlcore doctor`",
                stacklevel=2,
            )
        return None

    @cached_property
    def _machine(self) -> str:
        return repr((self._backend.describe(), driver_version()))

    def _verdict(self, trial: Trial) -> bool:
        """Looks up or tests a kernel. The verdict is a file's name, so none is ever half written."""
        digest = hashlib.sha256((self._machine + trial.key).encode()).hexdigest()[:32]
        paths = {
            v: cache_root() / "cuda-verdicts" / f"{digest}.{'right' if v else 'wrong'}" for v in (False, True)
        }
        for verdict, path in paths.items():
            if os.path.exists(path):
                return verdict
        verdict = trial.passes(self._backend)
        with suppress(OSError):  # With a read-only cache, each process checks for itself.
            paths[verdict].parent.mkdir(parents=True, exist_ok=True)
            paths[verdict].touch()
        return verdict
