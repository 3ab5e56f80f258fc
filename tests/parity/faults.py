"""Devices with a fault planted in one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dlcore import backends
from dlcore.backends import get_backend
from dlcore.backends.base import Backend
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.formula import where
from dlcore.ir.graph import Op, Program, Value
from dlcore.ir.rewrite import Replace, rewrite


class Twin(Backend):
    """Another device with the same kernels."""

    name = "twin"

    def __init__(self, device: str = "numpy") -> None:
        self.real = get_backend(device)

    def upload(self, array):
        return self.real.upload(array)

    def download(self, buffer, spec):
        return self.real.download(buffer, spec)

    def implements(self, primitive):
        return self.real.implements(primitive)

    def takes_narrow(self, op):
        return self.real.takes_narrow(op)

    def lower(self, program, inference):
        return self.real.lower(program, inference)

    def bind(self, program):
        return self.real.bind(program)

    def fuses_sum(self, shape, axes):
        return self.real.fuses_sum(shape, axes)

    def describe(self):
        return self.real.describe()


def install(monkeypatch, backend: Backend) -> None:
    """Lets the device be found by its name."""
    monkeypatch.setitem(backends._opened, backend.name, backend)


class Faulty(Twin):
    """Applies `fault` to every operation of the programs that `when` picks."""

    name = "faulty"

    def __init__(
        self,
        fault: Replace,
        device: str = "numpy",
        when: Callable[[Program, bool], bool] = lambda program, inference: True,
    ) -> None:
        super().__init__(device)
        self.fault, self.when = fault, when

    def lower(self, program, inference):
        planted = rewrite(program, self.fault) if self.when(program, inference) else program
        return super().lower(planted, inference)


def changing(indices: Callable[[Op], bool], change: Callable[[Value], Value]) -> Replace:
    """A fault in the first result of the operations that `indices` chooses."""

    def fault(op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        if not indices(op):
            return None
        first, *others = Op(op.primitive, inputs).outputs
        return [change(first), *others]

    return fault


def is_second_conv(op: Op) -> bool:
    return isinstance(op.primitive, p.Conv) and op.primitive.conv.in_channels > 1


def a_thousandth_more(x: Value) -> Value:
    return build.elementwise(lambda x: x * 1.001, x)


def one_nan(x: Value) -> Value:
    flat = build.view(x, (x.size,))
    spoiled = build.elementwise(
        lambda x, at: where(at == 5, float("nan"), x), flat, build.positions(flat.shape, 0)
    )
    return build.view(spoiled, x.shape)


def last_of_equals_wins(op: Op, inputs: list[Value]) -> Sequence[Value] | None:
    """Pools the image upside down. The maxima are right, and so is every winner that has no equal."""
    if not isinstance(op.primitive, p.MaxPool):
        return None

    def turned(x: Value) -> Value:
        return p.Slice((0, 0, x.shape[2] - 1, x.shape[3] - 1), (1, 1, -1, -1), x.shape)(x)

    maxima, indices = map(turned, Op(op.primitive, [turned(inputs[0])]).outputs)
    last = op.primitive.rows.size * op.primitive.columns.size - 1
    return [maxima, build.elementwise(lambda winner: last - winner, indices)]


def is_relu_gradient(op: Op) -> bool:
    """Whether it tests `y <= 0`."""
    steps = op.primitive.formula.steps if isinstance(op.primitive, p.Elementwise) else ()
    return any(step.op == "le" and steps[step.args[1]].op == "constant" for step in steps)


def zero_passes_relu(op: Op, inputs: list[Value]) -> Sequence[Value] | None:
    if not is_relu_gradient(op):
        return None
    formula = op.primitive.formula
    steps = tuple(step._replace(op="lt") if step.op == "le" else step for step in formula.steps)
    return Op(replace(op.primitive, formula=replace(formula, steps=steps)), inputs).outputs
