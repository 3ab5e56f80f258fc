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
from dlcore.nn.inspecting import leaving_unchanged
from dlcore.nn.joining import JoinedOutput
from dlcore.ops.conversion import as_array
from dlcore.ops.core import apply
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.rules import expect, shapes
from dlcore.ops.tensor import Tensor
from dlcore.program.guard import Guard
from dlcore.program.replay import Recorded, Replayer, changes
from dlcore.program.storage import DTYPE_NAMES, Storage
from dlcore.program.tape import Tape

if TYPE_CHECKING:
    from dlcore.nn.module import Module


class _Evaluation(threading.local):
    # In `evaluating`, the modules that `forward` has put into training mode, by id. Otherwise None.
    overrides: dict[int, Module] | None = None


evaluation = _Evaluation()


@contextmanager
def evaluating() -> Iterator[None]:
    """Evaluation mode with no gradients, for this thread alone, whatever mode the modules are in.

    A call of `train` or `eval` meanwhile takes effect, and lasts until the block ends.
    """
    outer, evaluation.overrides = evaluation.overrides, {}
    try:
        with no_grad():
            yield
    finally:
        evaluation.overrides = outer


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
            inference=evaluation.overrides is not None,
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
        joined = [JoinedOutput(first, batch_size, total) for first in outputs]
        starts = range(batch_size, total, batch_size)
        with closing(source.batches(slice(start, start + batch_size) for start in starts)) as batches:
            for start, batch in zip(starts, batches, strict=True):
                outputs = self._predict_batch(model, batch[: source.input_count])
                expect(len(outputs) == len(joined), f"{len(joined)} outputs for every batch", len(outputs))
                for whole, part in zip(joined, outputs, strict=True):
                    whole.put(part, start, min(batch_size, total - start))
        # A short last batch has shown which dimension follows the samples, but not the order of several rows.
        others = joined[0].array.shape[1:]
        is_ambiguous = len(joined) > 1 or batch_size in others or not others
        if (is_ambiguous and total % batch_size == 0) or any(x.rows_per_sample > 1 for x in joined):
            self._probe(model, source, joined, min(batch_size - 1, 8) if batch_size > 2 else batch_size + 1)
        return [whole.array for whole in joined]

    def _probe(self, model: Module, source: Source, joined: list[JoinedOutput], samples: int) -> None:
        """Checks the joined outputs against one batch of another size, with samples from all over."""
        indices = np.linspace(0, len(source) - 1, samples).astype(np.int64)
        try:
            with leaving_unchanged(model):
                outputs = self._predict_batch(model, source.inputs(indices))
        except Exception:  # With samples of several shapes, or a fixed batch size, one call has no result.
            return
        for whole, part in zip(joined, outputs, strict=False):
            whole.compare(part, indices)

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
                return Recorded([part._snapshot() for part in outputs])

            with evaluating():
                results = self.record(model, forward, batch, len(batch), None, is_built_in(model))
        return [result.to_array() for result in results]
