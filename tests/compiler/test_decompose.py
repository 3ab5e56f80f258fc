"""A primitive with only a shape rule and a decomposition runs, differentiates and exports everywhere."""

from dataclasses import dataclass

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.compiler.passes.decompose import decompose
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.formula import sqrt
from dlcore.ir.graph import Primitive, Program, Spec, Value
from dlcore.ir.primitives import Softmax
from dlcore.ir.scan import Scan
from dlcore.ops.core import apply
from dlcore.ops.rules import Result
from tests.backends.oracle import run, sample
from tests.export.models import Function
from tests.export.runtime import Exported, check_export
from tests.pytorch import assert_close, compare, normal, torch


@dataclass(frozen=True)
class RmsNorm(Primitive):
    eps: float

    def specs(self, x):
        return [x.spec]

    def decompose(self, x):
        total = build.reduce("sum", build.elementwise(lambda x: x * x, x), (x.ndim - 1,))
        count = build.scalar(x.shape[-1], x.dtype)
        return [build.elementwise(lambda x, t, n: x / sqrt(t / n + self.eps), x, total, count)]


def rms_norm(x, eps=1e-6):
    return apply(rms_norm_rule, (x,), (eps,))


def rms_norm_rule(x, eps):
    return Result(RmsNorm(eps)(x))


class Nested(Primitive):
    """Decomposes into a primitive that no backend has, and one that only some have."""

    def specs(self, x):
        return [Spec((x.size,), x.dtype)]

    def decompose(self, x):
        return [Softmax(0, False)(build.reshape(RmsNorm(0.5)(x), (x.size,)))]


def expected_rms_norm(x, eps=1e-6):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=eps)


@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 4, 5)], ids=str)
def test_a_new_primitive_runs_and_has_gradients(device, shape):
    assert not get_backend().implements(RmsNorm(1e-6))
    compare(lambda lib, x: rms_norm(x) if lib is dl else expected_rms_norm(x), shape)


def test_decomposition_is_recursive(device):
    def nested(lib, x):
        if lib is dl:
            return apply(lambda x: Result(Nested()(x)), (x.flatten(1),))
        return expected_rms_norm(x.flatten(1), 0.5).flatten().softmax(0)

    compare(nested, (2, 3, 4))


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 4)

    def forward(self, x):
        return rms_norm(self.linear(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_a_new_primitive_trains_and_passes_parity(device):
    model, x, y = Normalized(), normal(8, 6), normal(8, 4)
    trainer = dl.Trainer(model, nn.MSELoss(), dl.optim.SGD(model.parameters(), lr=0.1))
    losses = [float(trainer.step(x, y)) for _ in range(5)]
    assert losses[-1] < losses[0]
    assert_close(model.predict(x), expected_rms_norm(torch.tensor(model.linear.predict(x)).double()))
    dl.testing.assert_parity(model, x, y, loss=nn.MSELoss(), devices=("numpy", device))


def test_a_new_primitive_exports():
    exported = check_export(Function(lambda model, x: rms_norm(x)), (3, 7))
    x = normal(4, 3, 7)
    assert_close(exported(x)[0], expected_rms_norm(torch.tensor(x).double()))


def test_what_a_backend_implements_stays():
    x = Value(Spec((2, 3), "float32"))
    program = Program([x], [], [Nested()(x)])

    def kinds(implements):
        return {type(op.primitive) for op in decompose(program, implements).ops}

    assert decompose(program, lambda primitive: True) is program
    assert kinds(get_backend("numpy").implements) & {Nested, RmsNorm, Softmax} == {Softmax}
    assert RmsNorm in kinds(lambda primitive: isinstance(primitive, RmsNorm))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", ["sum", "product", "max", "linear"])
def test_the_scan_agrees_with_its_decomposition(kind, reverse):
    def both(*inputs):
        scan = Scan(kind, reverse)
        return [build.elementwise(lambda a, b: abs(a - b) < 1e-4, scan(*inputs), *scan.decompose(*inputs))]

    arrays = [sample((2, 11, 3), seed=seed) for seed in range(1 + (kind == "linear"))]
    assert run("numpy", both, *arrays)[0].all()


class Opaque(Primitive):
    def specs(self, x):
        return [x.spec]


class Wrong(Opaque):
    def decompose(self, x):
        return [build.total(x)]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"Wrong\.decompose gives"):
        apply(lambda x: Result(Wrong()(x)), (dl.tensor(np.ones(3)),))
    with pytest.raises(UsageError, match="cannot export Opaque"):
        Exported(Function(lambda model, x: apply(lambda x: Result(Opaque()(x), None), (x,))), (3,))
