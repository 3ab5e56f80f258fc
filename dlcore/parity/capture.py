"""Takes a training step and a prediction on a copy of a model, and keeps the programs that ran."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends import get_backend
from dlcore.compiler.bind import Compiled
from dlcore.compiler.passes.autocast import autocast
from dlcore.compiler.passes.decompose import decompose
from dlcore.compiler.storage import RuntimeScalar, Storage
from dlcore.context import context
from dlcore.data.batches import Arrays
from dlcore.errors import DivergenceError
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.graph import Op, Program, Value, View
from dlcore.nn.module import Module
from dlcore.nn.nesting import arrays_in
from dlcore.nn.runner import check_precision
from dlcore.ops import random
from dlcore.ops.rules import expect
from dlcore.optim.optimizer import Optimizer
from dlcore.train.standardizing import fit_statistics
from dlcore.train.steps import Loss
from dlcore.train.trainer import Trainer

PHASES = FORWARD, BACKWARD, UPDATE, PREDICT = "forward", "backward", "update", "predict"
# The parts of a step that are no layer of the model.
INPUT, LOSS, OPTIMIZER = "(input)", "(loss)", "(optimizer)"


class Place(NamedTuple):
    layer: str
    phase: str


class CapturedRun(NamedTuple):
    """Holds an unfused program, with the contents that its inputs and scalars had."""

    program: Program
    invariant: frozenset[Value]
    given: dict[Value, np.ndarray]
    is_tf32: bool = False  # A device may then round the factors of products, which no operation shows.


def constants_of(program: Program) -> dict[Value, np.ndarray]:
    """Returns the contents of each constant that the program reads."""
    return {x: x.constant for op in program.ops for x in op.inputs if x.constant is not None}


class Capture(NamedTuple):
    """A step is several runs if `forward` reads a value, or if the optimizer has a `step` of its own."""

    runs: list[CapturedRun]
    places: dict[Op, Place]  # of every operation that runs a kernel, in order
    kinds: dict[str, str]  # each layer's class
    divergence: DivergenceError | None


class _Labelled(Module):
    """Gives every operation of the model and the loss an origin, so that the rest is the trainer's."""

    def __init__(self, model: Module, loss: Module) -> None:
        self.model, self.loss = model, loss

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)

    def _dlcore_locate(self, modules: Sequence[Module | None]) -> list[tuple[str, str]]:
        of_loss = set(map(id, self.loss.modules()))
        unnamed = ["" if module is None else f"({type(module).__name__})" for module in modules]
        return [
            (LOSS if id(module) in of_loss else path or name, description)
            for module, name, (path, description) in zip(
                modules, unnamed, self.model._dlcore_locate(modules), strict=True
            )
        ]


class _LossFunction(Module):
    _dlcore_takes_any_input = True

    def __init__(self, function: Loss) -> None:
        self.function = function

    def forward(self, output: Any, target: Any) -> Any:
        return self.function(output, target)


def _copies(model: Module, loss: Loss, optimizer: Optimizer) -> tuple[Module, Loss, Optimizer]:
    """`deepcopy` leaves functions as they are, but a loss with a penalty on the weights names the model."""
    copies: dict[int, Any] = {}
    model, loss, optimizer = deepcopy((model, loss, optimizer), copies)
    if not isinstance(loss, FunctionType):
        return model, loss, optimizer

    def copy_of(value: Any) -> Any:
        if type(value) is list and value and all(id(item) in copies for item in value):
            return [copies[id(item)] for item in value]
        return copies.get(id(value), value)

    names = {name: copy_of(value) for name, value in loss.__globals__.items()}
    cells = tuple(CellType(copy_of(cell.cell_contents)) for cell in loss.__closure__ or ())
    rebound = FunctionType(loss.__code__, names, loss.__name__, loss.__defaults__, cells)
    rebound.__kwdefaults__ = loss.__kwdefaults__
    return model, rebound, optimizer


@contextmanager
def _watching(precision: str) -> Iterator[list[CapturedRun]]:
    runs: list[CapturedRun] = []

    def see(compiled: Compiled, inputs: Sequence[Storage], scalars: Sequence[float]) -> None:
        program = compiled.recorded
        if precision == BFLOAT16:  # Every device then gets the same roundings, written out.
            program = autocast(
                replace(decompose(program, get_backend("numpy").implements), precision=precision)
            )
        given = {v: s.to_array() for v, s in zip(program.inputs, inputs, strict=True)}
        with np.errstate(over="ignore"):
            given |= {v: np.array(n, v.dtype) for v, n in zip(program.scalars, scalars, strict=True)}
        given |= constants_of(program)
        runs.append(CapturedRun(program, frozenset(compiled.invariant), given, precision == "tf32"))

    context.on_program = see
    try:
        yield runs
    finally:
        context.on_program = None


def _kernel_ops(runs: list[CapturedRun]) -> list[Op]:
    return [op for run in runs for op in run.program.ops if not isinstance(op.primitive, View)]


def _training_places(ops: list[Op]) -> dict[Op, Place]:
    """The trainer's own operations, which have no origin, come before, between and after the two passes."""
    stretches = iter(
        [(INPUT, FORWARD), ("", FORWARD), (LOSS, FORWARD), ("", BACKWARD), (OPTIMIZER, UPDATE)],
    )
    places, (layer, phase) = {}, next(stretches)
    for op in ops:
        if bool(op.origin) == bool(layer):
            layer, phase = next(stretches, (layer, phase))
        places[op] = Place(op.origin or layer, phase)
    return places


def capture_step(
    model: Module, x: Any, y: Any, loss: Loss, optimizer: Optimizer, warm_up: bool, precision: str = FLOAT32
) -> Capture:
    """With `warm_up`, the second step is kept: in the first, momentum is zero and hides its own terms."""
    check_precision(precision)
    batch = Arrays(x, y)
    expect(len(batch), "a batch with at least one sample", "none")
    model, loss, optimizer = _copies(model, loss, optimizer)
    if not model.training:
        model.train()
    labelled = _Labelled(model, loss if isinstance(loss, Module) else _LossFunction(loss))
    trainer = Trainer(labelled, labelled.loss, optimizer)
    divergence = None
    # With a stream of its own, a model that draws in evaluation mode leaves the global one where it was.
    with context.using(random_stream=random.Stream(RuntimeScalar(trainer.seed), RuntimeScalar(0))):
        fit_statistics(model, batch)
        if warm_up:
            with suppress(DivergenceError):  # It changes nothing, so the next step fails in the same way.
                trainer.step(x, y).numpy()
        with _watching(precision) as predicting:
            predicted = arrays_in(labelled.predict(x, len(batch)))
        if any(np.isnan(part).any() for part in predicted):
            divergence = DivergenceError("the model's prediction has NaN in it")
        with _watching(precision) as training:
            try:
                trainer.step(x, y).numpy()
            except DivergenceError as error:
                divergence = error
    places = _training_places(_kernel_ops(training))
    places |= {op: Place(op.origin or INPUT, PREDICT) for op in _kernel_ops(predicting)}
    kinds = {path: type(module).__name__ for path, module in model.named_modules()}
    kinds |= {LOSS: getattr(loss, "__name__", type(loss).__name__), OPTIMIZER: type(optimizer).__name__}
    return Capture(training + predicting, places, kinds, divergence)
