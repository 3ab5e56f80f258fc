"""Records a model's `forward` in evaluation mode, without running it and without changing the model."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

from dlcore.compiler.cache import ProgramCache
from dlcore.compiler.inline import Inlined, inline
from dlcore.compiler.storage import Storage
from dlcore.compiler.tracer import Tracer
from dlcore.data.preparation import preparation_of
from dlcore.errors import Error
from dlcore.ir.dtypes import FLOATS, INT64, UINT8
from dlcore.ir.graph import Spec, Value, check_size
from dlcore.nn.arguments import check, whole
from dlcore.nn.module import Module
from dlcore.nn.runner import evaluating
from dlcore.nn.tree import placement_of
from dlcore.ops.conversion import dtype_name
from dlcore.ops.tensor import Tensor

_MOST_GUESSED_INPUTS = 5  # Each one doubles the ways to choose between floats and integers.


class DryRunTracer(Tracer):
    """Traces on inputs that have no buffers, so that a batch of any size takes no memory."""

    def __init__(self, model: Module) -> None:
        backend, self.floats = placement_of(model)
        names = {id(module): (path, type(module).__name__) for path, module in model.named_modules()}
        super().__init__(
            backend, ProgramCache(), describe=lambda owners: [names.get(id(x), ("", "")) for x in owners]
        )
        self.model, self.progress = model, 0
        self.given: list[Storage] = []
        self.changed: list[Storage] = []  # what `forward` would have overwritten

    def record(self, samples: Sequence[Spec], batch: int, then: Callable[[Any], Any]) -> Any:
        """Calls the model, and returns what `then` makes of its output while the tracer still holds it."""
        with self, evaluating():
            for shape, dtype in samples:
                check_size((batch, *shape))
                self.given.append(
                    Storage(self.backend, Spec((batch, *shape), dtype), None, self, ~len(self.given))
                )
                self.inputs[self.given[-1]] = self.given[-1].slot
            tensors = map(Tensor, self.given)
            output = self.model(*(x.to(dtype=self.floats) if x.dtype == UINT8 else x for x in tensors))
            self.changed += self.writes.values()
            return then(output)

    def __exit__(self, *failure: Any) -> None:
        self.progress = len(self.calls)
        super().__exit__(Exception)  # As a step that failed, it leaves no trace.

    def graph(self) -> tuple[dict[Value, Storage], Inlined]:
        """Returns the inputs and the operations recorded so far, unfused."""
        inputs = {Value(storage.spec): storage for storage in self.inputs}
        return inputs, inline(list(inputs), self.pending(), len(self.calls))


class Samples(NamedTuple):
    """Describes one sample of each input. A dtype of None is still to be found."""

    shapes: list[tuple[int, ...]]
    dtypes: list[str | None]

    @staticmethod
    def parse(owner: str, model: Module, input_shape: Any, dtypes: Any) -> "Samples":
        check(owner, "model", type(model), isinstance(model, Module), "a dlcore.nn.Module")
        if input_shape is None and (preparation := preparation_of(model)):
            input_shape = preparation.input_shape
        expected = "the shape of one sample, or a list with one for each input"
        check(owner, "input_shape", input_shape, isinstance(input_shape, tuple | list), expected)
        is_several = input_shape and all(isinstance(shape, tuple | list) for shape in input_shape)
        shapes = [
            tuple(whole(owner, "each size in input_shape", size) for size in shape)
            for shape in (input_shape if is_several else [input_shape])
        ]
        listed = dtypes if isinstance(dtypes, tuple | list) else [dtypes] * len(shapes)
        check(owner, "dtypes", dtypes, len(listed) == len(shapes), f"one for each of {len(shapes)} inputs")
        return Samples(shapes, [None if dtype is None else dtype_name(dtype) for dtype in listed])

    def first_that_fits(
        self, new_tracer: Callable[[], DryRunTracer], batch: int, then: Callable[[Any, Any], Any]
    ) -> tuple[list[Spec], Any]:
        """Records with floats or, where the model refuses those, integers. `then` gets tracer and output."""
        floats = new_tracer().floats
        guesses = (floats, INT64) if self.dtypes.count(None) <= _MOST_GUESSED_INPUTS else (floats,)
        choices = product(*([dtype] if dtype else guesses for dtype in self.dtypes))
        failures = []
        for dtypes in sorted(choices, key=lambda dtypes: sum(dtype not in FLOATS for dtype in dtypes)):
            specs, tracer = list(map(Spec, self.shapes, dtypes)), new_tracer()
            try:
                return specs, tracer.record(specs, batch, lambda output: then(tracer, output))  # noqa: B023
            except Error as error:
                failures.append((tracer.progress, error))
        raise max(failures, key=lambda failure: failure[0])[1]


def tensors_in(output: Any) -> dict[str, Tensor]:
    """Finds the tensors in what a `forward` returned, under names such as "", "_1_0" or "_logits"."""
    if isinstance(output, Tensor):
        return {"": output}
    parts = (
        output.items()
        if isinstance(output, dict)
        else enumerate(output)
        if isinstance(output, tuple | list)
        else ()
    )
    return {f"_{key}{rest}": tensor for key, part in parts for rest, tensor in tensors_in(part).items()}
