"""Recognises and builds the casts between float32 and the narrow floats."""

from collections.abc import Sequence
from dataclasses import replace

from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32, NARROW_FLOATS, compute_dtype
from dlcore.ir.formula import Expr, Formula
from dlcore.ir.graph import Op, Value, View

# The primitives that tensor cores compute.
PRODUCTS = p.MatMul, p.Conv, p.ConvInputGrad, p.ConvWeightGrad


def is_cast(op: Op | None) -> bool:
    """Returns whether `op` does nothing but convert one array to another dtype."""
    return (
        op is not None
        and isinstance(op.primitive, p.Elementwise)
        and [step.op for step in op.primitive.formula.steps] == ["input", "cast"]
        and op.primitive.formula.results == (1,)
        and op.inputs[0].shape == op.primitive.shape == op.outputs[0].shape
    )


def is_widening(op: Op | None) -> bool:
    """Returns whether `op` converts a narrow float to float32, which loses nothing."""
    return op is not None and is_cast(op) and op.inputs[0].dtype in NARROW_FLOATS


def widened(x: Value) -> Value:
    """Returns `x` in the dtype that its arithmetic is done in."""
    return build.cast(x, compute_dtype(x.dtype))


def narrow_source(x: Value, dtype: str) -> Value | None:
    """Returns `x` as `dtype` if it was widened from that and has at most been moved since. Otherwise None."""
    op = x.producer
    if x.dtype != FLOAT32 or op is None:
        return None
    if is_widening(op):
        return op.inputs[0] if op.inputs[0].dtype == dtype else None
    if isinstance(op.primitive, View | p.Copy) and len(op.inputs) == 1:
        source = narrow_source(op.inputs[0], dtype)
        return source and op.primitive(source)
    return None


def retyped(op: p.Elementwise, inputs: Sequence[Value], result_dtypes: Sequence[str]) -> Sequence[Value]:
    """Applies `op` to inputs of other dtypes than it was traced for, and converts its results."""
    formula, to = op.formula, Expr.to

    def converted(*operands: Expr) -> list[Expr]:
        return list(map(to, formula(*map(to, operands, formula.input_dtypes)), result_dtypes))

    return Op(replace(op, formula=Formula.trace(converted, [x.dtype for x in inputs])), inputs).outputs
