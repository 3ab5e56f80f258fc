"""Verifies each fast kernel against the general path, before its first use on a machine."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, singledispatch
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from dlcore.backends.base import AllocationError, Backend, Buffer
from dlcore.backends.cache import cache_root
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.im2col import Im2col
from dlcore.backends.cuda.lowering.implicit_gemm import ImplicitGemmConv, kernel_of, moments_beside
from dlcore.backends.cuda.lowering.winograd import WinogradConv
from dlcore.backends.cuda.runtime.driver import driver_version
from dlcore.backends.memory import ceil_div
from dlcore.errors import DeviceError
from dlcore.ir import build
from dlcore.ir.dtypes import BFLOAT16, FLOAT32, numpy_dtype
from dlcore.ir.graph import Op, Primitive, Program, Spec, Value
from dlcore.ir.primitives import Moments
from dlcore.ir.windows import ConvDim, ConvShape

# Several tiles, and several splits of the weights' gradient.
_PIXELS = 1024
# Of the general path's im2col matrix, which the layer itself may have no room for.
_MAX_ELEMENTS = 1 << 21
# The general path rounds each tap's sum over the filters to bfloat16, which holds integers up to 256. A sum
# of this many random signs has a standard deviation of 21.
_MAX_SIGNS = 1024
# Large operands repeat after this many elements. It is a prime, so that no stride is a multiple of it.
_PERIOD = 1_000_003
# All else must agree exactly.
_WINOGRAD_TOLERANCE, _MOMENTS_TOLERANCE = 1e-4, 1e-5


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


def operands_of(how: Algorithm) -> list[Value]:
    """Returns new inputs for a pass of convolution, of the dtype that its kernels read."""
    dtype = BFLOAT16 if how.precision == "bfloat16" else FLOAT32
    return [Value(Spec(shape, dtype)) for shape in how.op.operand_shapes]


def random_signs(how: Algorithm) -> list[np.ndarray]:
    """Returns operands of -1, 0 and 1, whose sums are exact in any order."""
    rng, share, arrays = np.random.default_rng(0), min(1, _MAX_SIGNS / how.op.conv.out_channels), []
    for x in operands_of(how):
        count = min(x.size, _PERIOD)
        signs = rng.integers(-1, 2, count) * (rng.random(count) < share)
        arrays.append(np.resize(signs.astype(FLOAT32).astype(numpy_dtype(x.dtype)), x.size))
    return arrays


def _excess(found: Value, expected: Value, tolerance: float) -> Value:
    """Returns how far the largest error is past `tolerance` of the largest element, or NaN."""
    found, expected = (build.cast(build.view(x, (x.size,)), FLOAT32) for x in (found, expected))
    error = build.total(build.elementwise(lambda a, b: abs(a - b), found, expected), "max")
    if not tolerance:
        return error
    scale = build.total(build.elementwise(abs, expected), "max")
    return build.elementwise(lambda error, scale: error - tolerance * (scale + 1), error, scale)


def agrees_with_general_path(how: Algorithm, backend: Backend, operands: Sequence[Buffer] = ()) -> bool:
    """Compares a convolution with im2col on the device. The `operands` default to `random_signs`."""
    inputs = operands_of(how)
    found, expected = (algorithm.applied(*inputs) for algorithm in (how, _general(how)))
    excesses = [_excess(found, expected, _WINOGRAD_TOLERANCE if isinstance(how, WinogradConv) else 0)]
    if moments := moments_beside(found):
        general = Op(Moments(), [build.cast(expected, FLOAT32)]).outputs
        excesses += [_excess(a, b, _MOMENTS_TOLERANCE) for a, b in zip(moments, general, strict=True)]
    buffers = operands or [backend.upload(array) for array in random_signs(how)]
    results = backend.bind(Program(inputs, [], excesses))(buffers, [])
    return all(
        backend.download(result, x.spec).item() <= 0 for result, x in zip(results, excesses, strict=True)
    )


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
        problem = "gives wrong results"
        if trial.key not in self._known:
            try:
                self._known[trial.key] = self._verdict(trial)
            except AllocationError:  # The general path would not fit either. A later program checks again.
                return how
            except DeviceError as error:  # The cause may pass, so the next process tries again.
                self._known[trial.key], problem = False, f"fails ({error})"
        if self._known[trial.key]:
            return how
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{trial.name} {problem} on {self._backend.name}, so a slower kernel takes its "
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
