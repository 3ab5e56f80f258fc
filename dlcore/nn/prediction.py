"""Implements `Module.predict`: runs a model on arrays or a dataset in batches, and joins the outputs."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from dlcore.compiler.jit import Jit, Results
from dlcore.compiler.signals import uninterrupted
from dlcore.data.batches import Source, open_source
from dlcore.data.matching import for_model
from dlcore.nn.guards import guards_for
from dlcore.nn.inspecting import leaving_unchanged
from dlcore.nn.joining import JoinedOutput
from dlcore.nn.nesting import Structure, flatten, unflatten
from dlcore.nn.runner import (
    Placement,
    check_batch_size,
    check_precision,
    evaluating,
    host_arrays,
    replay_batch,
    run_batch,
)
from dlcore.nn.tree import Module, placement_of
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor

type _Outputs = tuple[list[np.ndarray], Structure]
type _RunBatch = Callable[[Sequence[Any]], _Outputs]


def predict(jit: Jit, model: Module, x: Any, batch_size: int, precision: str) -> Any:
    if type(batch_size) is not int or batch_size < 1:
        check_batch_size(batch_size)
    if type(x) is np.ndarray and x.ndim and len(x) <= batch_size:
        outputs, structure = _predict_batch(jit, model, precision, [x])
    else:
        source = for_model(model, open_source(x, labelled=False), labelled=False)
        outputs, structure = _predict_all(
            partial(_predict_batch, jit, model, precision), model, source, batch_size
        )
    return outputs[0] if structure is Tensor else unflatten(structure, iter(outputs))


def _predict_batch(jit: Jit, model: Module, precision: str, inputs: Sequence[Any]) -> _Outputs:
    is_plain = len(inputs) == 1 and type(inputs[0]) is np.ndarray and inputs[0].flags.c_contiguous
    # An array that needs no conversion finds its replay with no look at the model's tensors.
    results = replay_batch(jit, inputs, precision) if is_plain else None
    if results is None:
        placement = placement_of(model)
        batch = host_arrays(placement, inputs)
        if not (is_plain and batch[0] is inputs[0]):
            results = replay_batch(jit, batch, precision)
        results = results or uninterrupted(_trace_batch, jit, model, placement, precision, batch)
    return [storage.to_array() for storage in results[0]], results[1]


def _trace_batch(
    jit: Jit, model: Module, placement: Placement, precision: str, batch: list[np.ndarray]
) -> Results:
    def forward(tensors: list[Tensor]) -> tuple[list[Tensor], Structure]:
        outputs: list[Tensor] = []
        structure = flatten(model(*tensors), outputs)
        expect(outputs, "forward to return at least one tensor", "none")
        # An output may be state, whose storage the step overwrites.
        return [part._snapshot() for part in outputs], structure

    check_precision(precision)
    with evaluating():
        return run_batch(
            jit,
            model,
            placement,
            forward,
            batch,
            len(batch),
            precision,
            guards_for(model),
            precision=precision,
        )


def _predict_all(run: _RunBatch, model: Module, source: Source, batch_size: int) -> _Outputs:
    total = len(source)
    outputs, structure = run(source.inputs(slice(0, batch_size)))
    if total <= batch_size:
        return outputs, structure
    joined = [JoinedOutput(first, batch_size, total) for first in outputs]
    starts = range(batch_size, total, batch_size)
    with closing(source.batches(slice(start, start + batch_size) for start in starts)) as batches:
        for start, batch in zip(starts, batches, strict=True):
            outputs, found = run(batch[: source.input_count])
            expect(len(outputs) == len(joined), f"{len(joined)} outputs for every batch", len(outputs))
            expect(found == structure, "outputs in the same containers for every batch", "others")
            for whole, part in zip(joined, outputs, strict=True):
                whole.put(part, start, min(batch_size, total - start))
    # A short last batch has shown which dimension follows the samples, but not the order of several rows.
    others = joined[0].array.shape[1:]
    is_ambiguous = len(joined) > 1 or batch_size in others or not others
    if (is_ambiguous and total % batch_size == 0) or any(x.rows_per_sample > 1 for x in joined):
        _probe(run, model, source, joined, min(batch_size - 1, 8) if batch_size > 2 else batch_size + 1)
    return [whole.array for whole in joined], structure


def _probe(run: _RunBatch, model: Module, source: Source, joined: list[JoinedOutput], samples: int) -> None:
    """Checks the joined outputs against one batch of another size, with samples from all over."""
    indices = np.linspace(0, len(source) - 1, samples).astype(np.int64)
    try:
        with leaving_unchanged(model):
            outputs, _ = run(source.inputs(indices))
    except Exception:  # With samples of several shapes, or a fixed batch size, one call has no result.
        return
    for whole, part in zip(joined, outputs, strict=False):
        whole.compare(part, indices)
