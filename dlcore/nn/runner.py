"""Runs a model on batches from the host, as recorded programs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore.backends.base import Backend
from dlcore.backends.rows import Rows
from dlcore.data.batches import Source, open_source
from dlcore.data.matching import for_model
from dlcore.errors import UsageError
from dlcore.ir.dtypes import INT64, UINT8
from dlcore.ops.autograd import no_grad
from dlcore.ops.core import apply, as_array
from dlcore.ops.rules import expect, shapes
from dlcore.ops.tensor import Tensor
from dlcore.program.guard import Guard
from dlcore.program.replay import Recorded, Replayer, changes
from dlcore.program.storage import DTYPE_NAMES, Storage
from dlcore.program.tape import Tape

if TYPE_CHECKING:
    from dlcore.nn.module import Module


class _Evaluation(threading.local):
    active = False


evaluation = _Evaluation()


@contextmanager
def evaluating() -> Iterator[None]:
    """Evaluation mode with no gradients, for this thread alone, whatever mode the modules are in."""
    outer, evaluation.active = evaluation.active, True
    try:
        with no_grad():
            yield
    finally:
        evaluation.active = outer


def has_built_in_forward(module: Module) -> bool:
    is_ours = type(module).forward.__module__.startswith("dlcore.") and "forward" not in vars(module)
    return is_ours and not module._calls_users_code


def is_built_in(function: object) -> bool:
    """Whether this is a tree of dlcore's own modules, whose `forward` depends only on their attributes."""
    return hasattr(function, "named_modules") and all(
        type(module).__module__.startswith("dlcore.") and has_built_in_forward(module)
        for _, module in function.named_modules()
    )


def check_batch_size(batch_size: object) -> None:
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise UsageError(f"expected a batch_size of at least 1, got {batch_size!r}")


class _Joined:
    """One output for all the samples, filled in batch by batch."""

    def __init__(self, first: np.ndarray, samples: int, total: int) -> None:
        if samples == 1 and not first.ndim:
            first = first[None]
        has_rows = first.ndim and len(first) and len(first) % samples == 0
        expected = f"outputs with a row for each of the {samples} samples in a batch"
        expect(has_rows, expected, f"shape {first.shape}")
        self.rows_per_sample = len(first) // samples
        self.array = np.empty((total * self.rows_per_sample, *first.shape[1:]), first.dtype)
        self.put(first, 0, samples)

    def put(self, part: np.ndarray, start: int, samples: int) -> None:
        place = self.array[start * self.rows_per_sample : (start + samples) * self.rows_per_sample]
        if len(place) == 1 and part.shape == place.shape[1:]:  # `squeeze()` took a lone sample's dimension.
            part = part[None]
        if part.shape != place.shape or part.dtype != place.dtype:
            expected, got = (f"{array.dtype} of shape {array.shape}" for array in (place, part))
            raise UsageError(f"expected an output like the first batch's, {expected}, got {got}")
        place[...] = part


class Runner:
    """The recorded programs of one model. Copying or pickling gives an empty one."""

    def __init__(self, precision: str = "float32") -> None:
        self.replayer, self.precision = Replayer(), precision
        self._placement: tuple[int, tuple[Backend, str]] | None = None  # with the version it was found at
        self._returns_tuple: dict[Hashable, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, ()

    def placement(self, model: Module) -> tuple[Backend, str]:
        known = self._placement
        if known is None or known[0] != changes.version:
            known = self._placement = changes.version, model.placement()
        return known[1]

    def host_arrays(self, model: Module, batch: Sequence[Any]) -> list[Any]:
        """Contiguous arrays in the model's floating type. Integers and bytes stay as they are.

        So do `Rows` that the model's device can cut for itself.
        """
        backend, floats = self.placement(model)
        usual = floats, INT64, UINT8
        return [
            array
            if (
                type(array) is np.ndarray
                and DTYPE_NAMES.get(array.dtype) in usual
                and array.flags.c_contiguous
            )
            or (type(array) is Rows and array.table.backend is backend)
            else np.asarray(as_array(array, floats=floats), order="C")
            for array in batch
        ]

    def record(
        self,
        model: Module,
        function: Callable[[list[Tensor]], Recorded],
        batch: list[np.ndarray],
        inputs: int,
        key: Hashable,
        is_fixed: bool,
        guard: Guard | None = None,
    ) -> list[Storage]:
        """Runs `function` on a batch. In its first arrays, the model's `inputs`, bytes become floats."""
        backend, floats = self.placement(model)
        tape = Tape(
            backend,
            self.replayer.plans,
            guard=guard,
            inference=evaluation.active,
            samples=len(batch[0]),
            precision=self.precision,
            describe=model.locate,
        )

        def on_flat(flats: list[Storage]) -> Recorded:
            tensors = []
            for position, (flat, array) in enumerate(zip(flats, batch, strict=True)):
                dtype = floats if position < inputs and flat.spec.dtype == UINT8 else flat.spec.dtype
                tensors.append(apply(shapes.batch_input, (Tensor(flat),), (array.shape, dtype)))
            return function(tensors)

        return self.replayer.record(tape, on_flat, batch, key, is_fixed)

    def predict(self, model: Module, x: Any, batch_size: int) -> Any:
        check_batch_size(batch_size)
        if type(x) is np.ndarray and x.ndim and len(x) <= batch_size:
            outputs = self._predict_batch(model, [x])
        else:
            source = for_model(model, open_source(x, labelled=False), labelled=False)
            outputs = self._predict_all(model, source, batch_size)
        return tuple(outputs) if self._returns_tuple[len(outputs)] else outputs[0]

    def _predict_all(self, model: Module, source: Source, batch_size: int) -> list[np.ndarray]:
        total = len(source)
        outputs = self._predict_batch(model, source.inputs(slice(0, batch_size)))
        if total <= batch_size:
            return outputs
        joined = [_Joined(first, batch_size, total) for first in outputs]
        starts = range(batch_size, total, batch_size)
        with closing(source.batches(slice(start, start + batch_size) for start in starts)) as batches:
            for start, batch in zip(starts, batches, strict=True):
                outputs = self._predict_batch(model, batch[: source.input_count])
                expect(len(outputs) == len(joined), f"{len(joined)} outputs for every batch", len(outputs))
                for whole, part in zip(joined, outputs, strict=True):
                    whole.put(part, start, min(batch_size, total - start))
        return [whole.array for whole in joined]

    def _predict_batch(self, model: Module, inputs: Sequence[Any]) -> list[np.ndarray]:
        batch = self.host_arrays(model, inputs)
        results = self.replayer.replay(batch, None)
        if results is None:

            def forward(tensors: list[Tensor]) -> Recorded:
                output = model(*tensors)
                outputs = output if isinstance(output, tuple | list) else [output]
                valid = all(isinstance(part, Tensor) for part in outputs)
                expect(valid, "forward to return a tensor or a tuple of tensors", type(output).__name__)
                self._returns_tuple[len(outputs)] = outputs is output
                # An output may be state, whose storage the step overwrites.
                return Recorded([part.detach() for part in outputs])

            with evaluating():
                results = self.record(model, forward, batch, len(batch), None, is_built_in(model))
        return [result.to_array() for result in results]
