"""Runs a model on batches from the host, as recorded programs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore import ranks
from dlcore.backends.base import Backend
from dlcore.backends.rows import Rows
from dlcore.compiler.failure_flag import FailureFlag
from dlcore.compiler.replay import Guards, Recorded, Replayer, Results, changes
from dlcore.compiler.signals import uninterrupted
from dlcore.compiler.storage import DTYPE_NAMES, Storage
from dlcore.compiler.tracer import Tracer
from dlcore.context import context
from dlcore.data.batches import Source, open_source
from dlcore.data.matching import for_model
from dlcore.errors import UsageError
from dlcore.ir.dtypes import INT64, UINT8
from dlcore.nn.guards import guards_for
from dlcore.nn.inspecting import leaving_unchanged
from dlcore.nn.joining import JoinedOutput
from dlcore.nn.nesting import Structure, flatten, unflatten
from dlcore.nn.tree import placement_of
from dlcore.ops.conversion import as_array
from dlcore.ops.core import apply
from dlcore.ops.rules import expect, shapes
from dlcore.ops.tensor import Tensor

if TYPE_CHECKING:
    from dlcore.nn.module import Module


type _Outputs = tuple[list[np.ndarray], Structure]
_WHOLE_NUMBER = int, np.integer


@contextmanager
def evaluating() -> Iterator[None]:
    """Evaluation mode with no gradients, for this thread alone, whatever mode the modules are in.

    A call of `train` or `eval` meanwhile takes effect, and lasts until the block ends.
    """
    with context.using(training_overrides={}, grad_enabled=False):
        yield


def check_batch_size(batch_size: object) -> None:
    if not isinstance(batch_size, _WHOLE_NUMBER) or batch_size < 1:
        raise UsageError(f"expected a batch_size of at least 1, got {batch_size!r}")


class Runner:
    """The recorded programs of one model. Copying or pickling gives an empty one."""

    def __init__(self, owner: Module | None = None, precision: str = "float32") -> None:
        self.owner: Callable[[], Module | None] = (lambda: None) if owner is None else weakref.ref(owner)
        self.replayer, self.precision = Replayer(), precision
        self._placement: tuple[int, tuple[Backend, str]] | None = None  # with the version it was found at

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, ()

    def placement(self, model: Module) -> tuple[Backend, str]:
        known = self._placement
        if known is None or known[0] != changes.version:
            known = self._placement = changes.version, placement_of(model)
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
        guards: Guards | None,
        failure_flag: FailureFlag | None = None,
    ) -> Results:
        """Runs `function` on a batch. In its first arrays, the model's `inputs`, bytes become floats."""
        backend, floats = self.placement(model)
        inference = context.training_overrides is not None
        # Ranks must run the same collectives, and a watcher wants the step as one program.
        must_compile = ranks.count() > 1 or context.on_program is not None
        admission = self.replayer.admissions["inference" if inference else "training"]
        tracer = Tracer(
            backend,
            self.replayer.plans,
            failure_flag=failure_flag,
            admission=None if must_compile else admission,
            inference=inference,
            samples=len(batch[0]),
            precision=self.precision,
            describe=model._dlcore_locate,
        )

        def on_flat(flats: list[Storage]) -> Recorded:
            tensors = []
            for position, (flat, array) in enumerate(zip(flats, batch, strict=True)):
                dtype = floats if position < inputs and flat.spec.dtype == UINT8 else flat.spec.dtype
                tensors.append(apply(shapes.batch_input, (Tensor(flat),), (array.shape, dtype)))
            return function(tensors)

        return self.replayer.record(tracer, on_flat, batch, key, guards)

    def predict(self, model: Module, x: Any, batch_size: int) -> Any:
        check_batch_size(batch_size)
        if type(x) is np.ndarray and x.ndim and len(x) <= batch_size:
            outputs, structure = self._predict_batch(model, [x])
        else:
            source = for_model(model, open_source(x, labelled=False), labelled=False)
            outputs, structure = self._predict_all(model, source, batch_size)
        return outputs[0] if structure is Tensor else unflatten(structure, iter(outputs))

    def _predict_all(self, model: Module, source: Source, batch_size: int) -> _Outputs:
        total = len(source)
        outputs, structure = self._predict_batch(model, source.inputs(slice(0, batch_size)))
        if total <= batch_size:
            return outputs, structure
        joined = [JoinedOutput(first, batch_size, total) for first in outputs]
        starts = range(batch_size, total, batch_size)
        with closing(source.batches(slice(start, start + batch_size) for start in starts)) as batches:
            for start, batch in zip(starts, batches, strict=True):
                outputs, found = self._predict_batch(model, batch[: source.input_count])
                expect(len(outputs) == len(joined), f"{len(joined)} outputs for every batch", len(outputs))
                expect(found == structure, "outputs in the same containers for every batch", "others")
                for whole, part in zip(joined, outputs, strict=True):
                    whole.put(part, start, min(batch_size, total - start))
        # A short last batch has shown which dimension follows the samples, but not the order of several rows.
        others = joined[0].array.shape[1:]
        is_ambiguous = len(joined) > 1 or batch_size in others or not others
        if (is_ambiguous and total % batch_size == 0) or any(x.rows_per_sample > 1 for x in joined):
            self._probe(model, source, joined, min(batch_size - 1, 8) if batch_size > 2 else batch_size + 1)
        return [whole.array for whole in joined], structure

    def _probe(self, model: Module, source: Source, joined: list[JoinedOutput], samples: int) -> None:
        """Checks the joined outputs against one batch of another size, with samples from all over."""
        indices = np.linspace(0, len(source) - 1, samples).astype(np.int64)
        try:
            with leaving_unchanged(model):
                outputs, _ = self._predict_batch(model, source.inputs(indices))
        except Exception:  # With samples of several shapes, or a fixed batch size, one call has no result.
            return
        for whole, part in zip(joined, outputs, strict=False):
            whole.compare(part, indices)

    def _predict_batch(self, model: Module, inputs: Sequence[Any]) -> _Outputs:
        batch = self.host_arrays(model, inputs)
        storages, structure = self.replayer.replay(batch, None) or uninterrupted(
            self._record_prediction, model, batch
        )
        return [storage.to_array() for storage in storages], structure

    def _record_prediction(self, model: Module, batch: list[np.ndarray]) -> Results:
        def forward(tensors: list[Tensor]) -> Recorded:
            outputs: list[Tensor] = []
            structure = flatten(model(*tensors), outputs)
            expect(outputs, "forward to return at least one tensor", "none")
            # An output may be state, whose storage the step overwrites.
            return Recorded([part._snapshot() for part in outputs], structure=structure)

        with evaluating():
            return self.record(model, forward, batch, len(batch), None, guards_for(model))
