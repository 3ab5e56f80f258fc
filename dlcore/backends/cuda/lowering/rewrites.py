"""Gives each product and convolution its algorithm, and each array its type, before formulas are fused."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dlcore.backends.cuda.lowering.autocast import rounded_values
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.implicit_gemm import moments_beside
from dlcore.backends.cuda.lowering.pooling import CompactMaxPool, fits_a_byte
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.formula import Expr, Formula
from dlcore.ir.graph import Op, Primitive, Program, Spec, Value
from dlcore.ir.rewrite import rewrite

PRECISIONS = ("float32", "tf32", "bfloat16")

# Given a product or a pass of convolution, the precision, and whether its result's moments are wanted.
type Chooser = Callable[[Primitive, str, bool], Algorithm]


class _Widening(Primitive):
    """Mixed into an operation whose kernel reads bfloat16 and gives float32."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(spec.shape, FLOAT32) for spec in super().specs(*inputs)]


class _MomentsOfNarrow(_Widening, p.Moments): ...


class _MaxPoolGradOfNarrow(_Widening, p.MaxPoolGrad): ...


class _AvgPoolOfNarrow(_Widening, p.AvgPool): ...


class _AvgPoolGradOfNarrow(_Widening, p.AvgPoolGrad): ...


_OF_NARROW: dict[type, type] = {
    p.Moments: _MomentsOfNarrow,
    p.MaxPoolGrad: _MaxPoolGradOfNarrow,
    p.AvgPool: _AvgPoolOfNarrow,
    p.AvgPoolGrad: _AvgPoolGradOfNarrow,
}


class _Lowering:
    """Conversions to and from bfloat16 are formulas, so they fuse with their neighbours."""

    def __init__(self, program: Program, algorithm_for: Chooser) -> None:
        self._algorithm_for = algorithm_for
        self._precision, self._users, self._results = program.precision, program.users(), set(program.results)
        self._to_round = rounded_values(program) if program.precision == "bfloat16" else set()
        self._rounded: dict[Value, Value] = {}
        self._exact: dict[Value, Value] = {}  # the results that were bfloat16 to begin with

    def __call__(self, op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        primitive = op.primitive
        if isinstance(primitive, p.MatMul | p.Conv | p.ConvInputGrad | p.ConvWeightGrad):
            return [self._product(op, inputs)]
        stored = [build.view(self._exact[x.root], x.shape) if x.root in self._exact else x for x in inputs]
        if isinstance(primitive, p.Moments) and (moments := moments_beside(stored[0])):
            return moments
        if isinstance(primitive, p.MaxPool):
            primitive = self._max_pool(op)
        elif isinstance(primitive, p.Elementwise) and (
            stored != inputs or self._to_round.intersection(op.outputs)
        ):
            primitive = self._map(op, stored)
        elif type(primitive) in _OF_NARROW and stored != inputs:
            primitive = _OF_NARROW[type(primitive)](**vars(primitive))
        else:
            return None
        outputs = zip(op.outputs, Op(primitive, stored).outputs, strict=True)
        return [self._widened(new) if old.dtype == FLOAT32 else new for old, new in outputs]

    def _product(self, op: Op, inputs: list[Value]) -> Value:
        if not all(x.size for x in (*inputs, *op.outputs)):  # cuBLAS does not promise to handle these.
            return build.full(op.outputs[0].shape, 0, FLOAT32)
        operands = map(self._narrow, inputs) if self._precision == "bfloat16" else inputs
        is_normalised = any(isinstance(user.primitive, p.Moments) for user in self._users[op.outputs[0]])
        how = self._algorithm_for(
            op.primitive, self._precision, is_normalised and type(op.primitive) is p.Conv
        )
        return self._widened(how.applied(*operands))

    def _max_pool(self, op: Op) -> p.MaxPool:
        pool, (_, indices) = op.primitive, op.outputs
        gradient = p.MaxPoolGrad(pool.rows, pool.columns)
        is_private = indices not in self._results and all(
            r.primitive == gradient for r in self._users[indices]
        )
        return CompactMaxPool(pool.rows, pool.columns) if is_private and fits_a_byte(pool) else pool

    def _map(self, op: Op, stored: list[Value]) -> p.Elementwise:
        def converted(*operands: Expr) -> list[Expr]:
            formula = op.primitive.formula
            results = formula(*map(Expr.to, operands, formula.input_dtypes))
            pairs = zip(results, op.outputs, strict=True)
            return [result.to(BFLOAT16) if y in self._to_round else result for result, y in pairs]

        return replace(op.primitive, formula=Formula.trace(converted, [x.dtype for x in stored]))

    def _widened(self, result: Value) -> Value:
        """What stands for a result in the rest of the program. It is dropped if nothing needs float32."""
        if result.dtype != BFLOAT16:
            return result
        wide = build.cast(result, FLOAT32)
        self._exact[wide] = self._rounded[wide] = result
        return wide

    def _narrow(self, x: Value) -> Value:
        if x.root not in self._rounded:
            self._rounded[x.root] = build.cast(x.root, BFLOAT16)
        return build.view(self._rounded[x.root], x.shape)


def lower(program: Program, algorithm_for: Chooser) -> Program:
    return rewrite(program, _Lowering(program, algorithm_for))
