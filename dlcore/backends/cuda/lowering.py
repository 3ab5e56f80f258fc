"""Gives each product and convolution its algorithm and precision, before formulas are fused."""

from collections.abc import Sequence

from dlcore.backends.cuda.algorithms import algorithm_for
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.graph import Op, Program, Spec, Value
from dlcore.ir.rewrite import rewrite

PRECISIONS = ("float32", "tf32", "bfloat16")


class _MomentsOfNarrow(p.Moments):
    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(spec.shape, FLOAT32) for spec in super().specs(*inputs)]


class _Lowering:
    """Conversions to and from bfloat16 are formulas, so they fuse with their neighbours."""

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._rounded: dict[Value, Value] = {}
        self._exact: dict[Value, Value] = {}  # the results that were bfloat16 to begin with

    def __call__(self, op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        if isinstance(op.primitive, p.Moments) and inputs[0] in self._exact:
            return Op(_MomentsOfNarrow(), [self._exact[inputs[0]]]).outputs
        if not isinstance(op.primitive, p.MatMul | p.Conv | p.ConvInputGrad | p.ConvWeightGrad):
            return None
        if not all(x.size for x in (*inputs, *op.outputs)):  # cuBLAS does not promise to handle these.
            return [build.full(op.outputs[0].shape, 0, FLOAT32)]
        operands = map(self._narrow, inputs) if self._precision == "bfloat16" else inputs
        result = algorithm_for(op.primitive, self._precision).applied(*operands)
        if result.dtype == FLOAT32:
            return [result]
        wide = build.cast(result, FLOAT32)
        self._exact[wide] = self._rounded[wide] = result
        return [wide]

    def _narrow(self, x: Value) -> Value:
        if x.root not in self._rounded:
            self._rounded[x.root] = build.cast(x.root, BFLOAT16)
        return build.view(self._rounded[x.root], x.shape)


def lower(program: Program) -> Program:
    return rewrite(program, _Lowering(program.precision))
