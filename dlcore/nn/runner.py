"""Runs a function of a model on a batch from the host, through the JIT. `predict` and `Trainer` share it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import numpy as np

from dlcore import ranks
from dlcore.backends.base import AllocationError, Backend
from dlcore.backends.rows import Rows
from dlcore.compiler.footprint import too_large
from dlcore.compiler.jit import Guards, Jit, Results
from dlcore.compiler.storage import DTYPE_NAMES, Storage
from dlcore.context import context
from dlcore.errors import OutOfMemoryError, UsageError
from dlcore.ir.dtypes import INT64, UINT8
from dlcore.ir.graph import Spec, check_size
from dlcore.nn.tree import Module
from dlcore.ops.conversion import as_array
from dlcore.ops.core import apply
from dlcore.ops.rules import expect, shapes
from dlcore.ops.tensor import Tensor

type Placement = tuple[Backend, str]  # a model's device, and its floating type

PRECISIONS = ("float32", "tf32", "bfloat16")
_WHOLE_NUMBER = int, np.integer
_shape_and_dtype = attrgetter("shape", "dtype")


def evaluating() -> AbstractContextManager[None]:
    """Enters evaluation mode with no gradients, for this thread alone, whatever mode the modules are in.

    A call of `train` or `eval` meanwhile takes effect, and lasts until the block ends.
    """
    return context.using(training_overrides={}, grad_enabled=False)


def check_batch_size(batch_size: object) -> None:
    if not isinstance(batch_size, _WHOLE_NUMBER) or batch_size < 1:
        raise UsageError(f"expected a batch_size of at least 1, got {batch_size!r}")


def check_precision(precision: object) -> None:
    expect(precision in PRECISIONS, f"a precision among {', '.join(PRECISIONS)}", repr(precision))


def host_arrays(placement: Placement, batch: Sequence[Any]) -> list[Any]:
    """Returns contiguous arrays in the model's floating type. Integers and bytes stay as they are.

    So do `Rows` that the model's device can gather for itself.
    """
    backend, floats = placement
    usual = floats, INT64, UINT8
    return [
        array
        if (type(array) is np.ndarray and DTYPE_NAMES.get(array.dtype) in usual and array.flags.c_contiguous)
        or (type(array) is Rows and array.table.backend is backend)
        else np.asarray(as_array(array, floats=floats), order="C")
        for array in batch
    ]


def replay_batch(jit: Jit, batch: Sequence[np.ndarray], key: Hashable) -> Results | None:
    """Replays what `run_batch` traced for these shapes and this key.

    Returns None if no valid replay exists.
    """
    replay = jit.replay((key, context.autocast, *map(_shape_and_dtype, batch)))
    if replay is None:
        return None
    backend, specs = replay.cached.backend, replay.argument_specs
    try:
        return replay([Storage(backend, specs[place], backend.borrow(x)) for place, x in enumerate(batch)])
    except AllocationError as error:
        raise _with_advice(error, backend, batch) from None


def run_batch(
    jit: Jit,
    model: Module,
    placement: Placement,
    function: Callable[[list[Tensor]], tuple[list[Tensor], Any]],
    batch: Sequence[np.ndarray],
    input_count: int,
    key: Hashable,
    guards: Guards | None,
    **options: Any,
) -> Results:
    """Traces `function` on a batch from `host_arrays`, and runs it.

    The first `input_count` arrays are converted from uint8 to floats. `function` returns its result tensors,
    which must not be state that the step writes, and metadata about them.
    """
    backend, floats = placement
    tracer = jit.tracer(
        backend,
        # Ranks must run the same collectives, and parity wants the step as one program.
        always_compiles=ranks.count() > 1 or context.on_program is not None,
        inference=context.training_overrides is not None,
        samples=len(batch[0]),
        describe=model._dlcore_locate,
        **options,
    )
    held: list[Tensor] = []  # Only results that a live tensor holds become outputs.

    def traced() -> Results:
        tensors = []
        for position, (flat, array) in enumerate(zip(flats, batch, strict=True)):
            dtype = floats if position < input_count and flat.spec.dtype == UINT8 else flat.spec.dtype
            tensors.append(apply(shapes.batch_input, (Tensor(flat),), (array.shape, dtype)))
        held[:], description = function(tensors)
        return [result._storage for result in held], description

    try:
        for array in batch:
            check_size(array.shape)
        flats = [Storage(backend, Spec((x.size,), DTYPE_NAMES[x.dtype]), backend.borrow(x)) for x in batch]
        return jit.run(tracer, traced, flats, (key, context.autocast, *map(_shape_and_dtype, batch)), guards)
    except AllocationError as error:
        raise _with_advice(error, backend, batch) from None


def _with_advice(error: AllocationError, backend: Backend, batch: Sequence[np.ndarray]) -> OutOfMemoryError:
    """Suggests a smaller batch, unless the allocation failed outside a run, as for optimizer state."""
    if error.needed is None:
        return error
    return too_large(backend, error.needed, error.state_bytes, len(batch[0]))
