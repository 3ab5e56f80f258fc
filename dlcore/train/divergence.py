"""Finds where a failed step's NaN or infinity came from, by replaying its programs one operation at a time.

A value that is not finite inherits its cause from an operand that was not finite either. So a mask of minus
infinity, or a missing value that the model handles, is blamed only if it really reaches the loss.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.numpy.arrays import compute
from dlcore.compiler.finite_check import StateName, Write
from dlcore.compiler.step_log import Executed
from dlcore.compiler.storage import Storage
from dlcore.ir.dtypes import FLOATS, is_float
from dlcore.ir.graph import Op, Value, ops_behind
from dlcore.ir.primitives import Elementwise, Reduce

_LOWER_THE_RATE = "Lower the learning rate, or check what is computed there"


class FailedBatch(NamedTuple):
    arrays: Sequence[np.ndarray]
    input_count: int
    indices: np.ndarray | None  # of its samples in the user's data


class Diagnosis(NamedTuple):
    what: str
    cause: str
    advice: str
    layer_path: str = ""


class _Cause(NamedTuple):
    serial: int  # Inputs have -1, so they come before every operation.
    has_nan: bool
    text: str
    advice: str
    layer_path: str = ""


def _flaw(array: np.ndarray) -> str | None:
    if not is_float(array) or np.isfinite(array).all():
        return None
    return "NaN" if np.isnan(array).any() else "infinity"


def _largest(arrays: Sequence[np.ndarray]) -> float:
    floats = filter(is_float, arrays)
    return max((float(abs(array[np.isfinite(array)]).max(initial=0)) for array in floats), default=0.0)


def _place(layer: tuple[str, str]) -> str:
    path, description = layer
    return f"layer '{path}', {description}" if path else description or "the loss function"


def _bad_sample(batch: FailedBatch, place: int) -> _Cause | None:
    array = batch.arrays[place]
    if (flaw := _flaw(array)) is None:
        return None
    row, *within = np.argwhere(np.isnan(array) if flaw == "NaN" else np.isinf(array))[0].tolist()
    sample = f"{row} of the batch" if batch.indices is None else f"{batch.indices[row]} of the data"
    part = f"input {place}" if place < batch.input_count else f"target {place - batch.input_count}"
    text = f"sample {sample} has {flaw} in {part}" + (f", at {within}" if within else "")
    return _Cause(-1, flaw == "NaN", text, "Repair or remove that sample")


def _results(op: Op, operands: list[np.ndarray]) -> Sequence[np.ndarray]:
    results = compute(op.primitive, *operands)
    if (
        isinstance(op.primitive, Elementwise) and op.primitive.sum_axes
    ):  # Only fusion splits these for the reference.
        return [compute(Reduce("sum", op.primitive.sum_axes), result)[0] for result in results]
    return results


class _Replay:
    def __init__(self, names: Mapping[Storage, str]) -> None:
        self._names = names
        self.arrays: dict[Value, np.ndarray] = {}
        self.causes: dict[Value, _Cause | None] = {}
        self._scalars: dict[Value, float] = {}  # as Python had them: a rate of 1e39 is infinite in float32
        # A `forward` that reads a value splits its step, and buffers carry causes from part to part.
        self._by_buffer: dict[int, _Cause | None] = {}

    def run(
        self, executed: Executed, batch: FailedBatch | None, is_last: bool, state: Sequence[Write]
    ) -> None:
        program, layers, watched, _ = executed.debug_info()
        self._load(executed, batch)
        wanted = [*watched, *(write.new for write in state)] if is_last else program.outputs
        ops = ops_behind(wanted)
        forward = set(ops_behind(watched[:1]) if is_last else ops)
        backward = set(ops_behind(watched) if is_last else ()) - forward
        last_reader = {value: op for op in ops for value in op.inputs if value not in wanted}
        for op in ops:
            layer = layers.get(op, ("", ""))
            # What feeds neither the loss nor a gradient is a layer's running statistic, or else the update.
            is_update = op not in forward and op not in backward and not any(layer)
            source = f"the {'backward' if op in backward else 'forward'} pass of {_place(layer)}"
            self._apply(op, "the optimizer's update" if is_update else source, layer[0])
            for value in op.inputs:
                if last_reader.get(value) is op:
                    self.arrays.pop(value, None)
        for value, buffer in zip(program.outputs, executed.outputs, strict=False):
            self._by_buffer[id(buffer)] = self.causes.get(value)

    def _load(self, executed: Executed, batch: FailedBatch | None) -> None:
        """The batch, if this part has it, is the first of the inputs."""
        program = executed.debug_info().program
        self.arrays = {
            v: np.array(n, v.dtype) for v, n in zip(program.scalars, executed.scalars, strict=True)
        }
        self._scalars = dict(zip(program.scalars, executed.scalars, strict=True))
        if batch is not None:
            for place, (value, array) in enumerate(zip(program.inputs, batch.arrays, strict=False)):
                self.arrays[value], self.causes[value] = array.reshape(-1), _bad_sample(batch, place)
        for value, storage in zip(reversed(program.inputs), reversed(executed.inputs), strict=False):
            if value not in self.arrays:
                self.arrays[value] = storage.to_array()
                self.causes[value] = self._by_buffer.get(id(storage.buffer))
                if storage in self._names and (flaw := _flaw(self.arrays[value])):
                    text = f"'{self._names[storage]}' held {flaw} before the step"
                    self.causes[value] = _Cause(-1, flaw == "NaN", text, "Go back to earlier weights")

    def _apply(self, op: Op, source: str, layer_path: str) -> None:
        operands = [self.arrays[v] if v.constant is None else v.constant for v in op.inputs]
        inherited = [cause for value in op.inputs if (cause := self.causes.get(value))]
        for value, result in zip(op.outputs, _results(op, operands), strict=True):
            self.arrays[value] = np.asarray(result, value.dtype)
            if (flaw := _flaw(self.arrays[value])) is None:
                continue
            if inherited:
                cause = min(inherited, key=lambda cause: (not cause.has_nan, cause.serial))
            else:
                scalars = np.array([self._scalars.get(v, 0.0) for v in op.inputs if v.dtype in FLOATS])
                text = (
                    f"the first {flaw} came from {source}, "
                    f"whose finite operands were as large as {_largest([*operands, scalars]):.2g}"
                )
                cause = _Cause(op.serial, False, text, _LOWER_THE_RATE, layer_path)
            self.causes[value] = cause._replace(has_nan=flaw == "NaN")


def overflow_of(suspects: Sequence[StateName], names: Mapping[Storage, str]) -> str:
    """Says that one of these tensors overflows, naming each as the model's `state_dict` does."""

    def described(tensor: Any, entry: str) -> str:
        if tensor is None:
            return f"the optimizer's '{entry}'"
        key = tensor if isinstance(tensor, str) else names.get(tensor._storage)
        own = f"'{key}'" if key else f"a tensor of shape {tensor.shape} outside the model"
        return f"the optimizer's '{entry}' for {own}" if entry else own

    return f"{' or '.join(described(*name) for name in suspects)} would become NaN or infinite"


def investigate(
    parts: Sequence[Executed], batch: FailedBatch, names: Mapping[Storage, str], suspects: Sequence[StateName]
) -> Diagnosis | None:
    """Explains a failed step. `suspects` is the state that overflowed, if the loss and gradients passed.

    Returns None if the replay stays finite, as it may at the very edge of overflow.
    """
    replay = _Replay(names)
    # Steps on other layers of the same shapes share a program, so `suspects` may be another step's names.
    named = set(suspects)
    state = sorted(parts[-1].debug_info().state, key=lambda write: write.name not in named) if named else []
    with np.errstate(all="ignore"):
        for part in parts:
            replay.run(part, batch if part is parts[0] else None, part is parts[-1], state)
        if suspects:
            for write in state:
                if cause := replay.causes.get(write.new):
                    what = overflow_of([write.name], names)
                    return Diagnosis(what, cause.text, cause.advice, cause.layer_path)
            return None
        debug_info = parts[-1].debug_info()
        loss, *grads = debug_info.watched
        for what, values in (("the loss", [loss]), ("a gradient", grads)):
            if causes := [cause for value in values if (cause := replay.causes.get(value))]:
                first = min(causes)
                return Diagnosis(f"{what} is NaN or infinite", first.text, first.advice, first.layer_path)
        arrays = {grad: replay.arrays[grad] for grad in grads if grad in replay.arrays}
        if np.isfinite(sum(np.sum(array * array) for array in arrays.values())):
            return None
    worst = max(arrays, key=lambda grad: _largest([arrays[grad]]))
    layer = debug_info.layers.get(worst.producer, ("", "")) if worst.producer else ("", "")
    return Diagnosis(
        f"the gradients are finite, but too large to square in {worst.dtype}",
        f"the largest, {_largest([arrays[worst]]):.2g}, is in {_place(layer)}",
        "Lower the learning rate, or scale the data",
        layer[0],
    )
