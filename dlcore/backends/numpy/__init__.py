"""The reference backend: plain NumPy, one operation at a time."""

from collections.abc import Sequence

import numpy as np

from dlcore.backends.base import Backend, Buffer, Executable, is_registered
from dlcore.backends.numpy import (  # noqa: F401  (they register)
    arrays,
    collectives,
    convolution,
    indexing,
    pooling,
    recurrent,
    resampling,
)
from dlcore.backends.numpy.arrays import compute
from dlcore.ir.graph import Primitive, Program, Spec, Value
from dlcore.ir.layout import from_memory, to_memory


class NumpyBackend(Backend):
    """A buffer is a flat array in memory order."""

    name = "numpy"
    precisions = "float32", "bfloat16"

    def upload(self, array: np.ndarray) -> Buffer:
        return array.flatten()

    def borrow(self, array: np.ndarray) -> Buffer:
        return array.reshape(-1)

    def download(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        return buffer.copy()

    def host_array(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        return buffer

    def implements(self, primitive: Primitive) -> bool:
        return is_registered(compute, primitive)

    def bind(self, program: Program) -> Executable:
        last_reader = {value: op for op in program.ops for value in op.inputs}
        for value in program.results:
            last_reader.pop(value, None)

        def run(inputs: Sequence[Buffer], scalars: Sequence[float]) -> list[Buffer]:
            buffers = dict(zip(program.inputs, inputs, strict=True))
            held: dict[Value, np.ndarray] = {v: from_memory(flat, v.shape) for v, flat in buffers.items()}
            with np.errstate(all="ignore"):
                held |= {v: np.array(n, v.dtype) for v, n in zip(program.scalars, scalars, strict=True)}
                for op in program.ops:
                    results = compute(op.primitive, *(held[value] for value in op.inputs))
                    for value, result in zip(op.outputs, results, strict=True):
                        held[value] = np.asarray(result, value.dtype)
                    for value in op.inputs:
                        if last_reader.get(value) is op:
                            held.pop(value, None)
            # Results may be views of inputs, so all are copied out before any input changes.
            outputs = [to_memory(held[value]) for value in program.outputs]
            for target, flat in [(target, to_memory(held[new])) for target, new in program.writes.items()]:
                buffers[target][:] = flat
            return outputs

        return run

    def describe(self) -> dict[str, str]:
        return {"numpy": np.__version__}
