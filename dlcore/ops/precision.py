"""Traces a rule on float16 or bfloat16 operands, or under autocast. No rule needs code for either.

As in PyTorch, an operation computes in float32 throughout and rounds each result once. So a mean does not
overflow in float16, and batch norm keeps its statistics in float32.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from dlcore.errors import UsageError
from dlcore.ir import build, casts
from dlcore.ir import primitives as p
from dlcore.ir.attention import Attention
from dlcore.ir.dtypes import FLOAT32, FLOAT64, FLOATS, NARROW_FLOATS, promote
from dlcore.ir.formula import ARITHMETIC, REAL
from dlcore.ir.graph import Op, Spec, Value, View, ops_behind
from dlcore.ops.autocast import Policy
from dlcore.ops.rules import PythonScalar, Result, derived, expect, pointwise

type Rule = Callable[..., Result]
type Operands = Sequence[Value | None]

# Their weights and statistics may be float32 whatever the input is, and their result follows the input.
_NORMS = "batch_norm", "group_norm", "layer_norm"
# PyTorch's lists of what autocast leaves in float32. Those for a GPU add to those for a CPU.
_FLOAT32_MODULES = "losses", "paired_losses"
_FLOAT32_ON_GPU: set[Any] = {
    *("total", "_accumulate", "_norm", "softmax", "group_norm", "layer_norm"),
    *(pointwise.exp, pointwise.expm1, pointwise.log, pointwise.log1p),
    *(pointwise.power, pointwise.square, pointwise.cube, pointwise.fourth_power),
}


def trace_rule(
    rule: Rule, operands: Operands, settings: tuple[Hashable, ...], policy: Policy | None
) -> Result:
    """Returns `rule(*operands, *settings)`, with the casts that narrow floats and `policy` need."""
    floats = [x.dtype for x in operands if x and _is_float_tensor(x)]
    narrow = any(dtype in NARROW_FLOATS for dtype in floats)
    if not narrow and policy is None:
        return rule(*operands, *settings)
    wide = _in_float32(rule, operands, settings)
    outputs = [wide.output, *wide.extras]
    ops = ops_behind(outputs)
    if len(floats) > 1 and any(_is_product(op) for op in ops):
        if policy is not None and FLOAT64 not in floats:
            operands = [build.cast(x, policy.dtype) if x and _is_float_tensor(x) else x for x in operands]
        return _product(rule, operands, settings, ops)
    if not narrow or (policy is not None and _stays_float32(rule, policy)):
        return wide
    if all(map(_is_exact, ops)):
        return rule(*operands, *settings)
    if _name(rule) in _NORMS:
        return _rounded(wide, [floats[0], *[promote(*floats)] * len(wide.extras)])
    if len(set(floats)) == 1 and FLOAT32 not in settings:
        return _rounded(wide, floats[:1] * len(outputs))
    try:
        return _rounded(wide, _result_dtypes(rule, operands, settings))
    except UsageError:
        if policy is None:
            raise
        return wide  # Autocast promotes operands that must have one dtype.


def _is_float_tensor(x: Value) -> bool:
    return x.dtype in FLOATS and not isinstance(x, PythonScalar)


def _name(rule: Rule) -> Any:
    return getattr(rule, "__name__", rule)


def _is_product(op: Op) -> bool:
    """Returns whether `op` is a matrix product, a convolution or attention, or decomposes into one."""
    if isinstance(op.primitive, (*casts.PRODUCTS, Attention)):  # Its scores may be too many to decompose.
        return True
    parts = op.primitive.decompose(*op.inputs)
    return parts is not None and any(map(_is_product, ops_behind(parts, op.inputs)))


def _stays_float32(rule: Rule, policy: Policy) -> bool:
    is_loss = rule.__module__.rpartition(".")[2] in _FLOAT32_MODULES
    return is_loss or (not policy.has_cpu_lists and _name(rule) in _FLOAT32_ON_GPU)


def _is_exact(op: Op) -> bool:
    """Returns whether the operation only moves, selects or compares floats, which needs no wider type."""
    if isinstance(op.primitive, p.Elementwise):
        steps = op.primitive.formula.steps
        return not any(step.dtype in FLOATS and step.op in (*ARITHMETIC, *REAL) for step in steps)
    return isinstance(op.primitive, View | p.Copy | p.Gather) or all(
        y.dtype not in FLOATS for y in op.outputs
    )


def _in_float32(rule: Rule, operands: Operands, settings: tuple[Hashable, ...]) -> Result:
    return rule(*(x and casts.widened(x) for x in operands), *settings)


def _product(rule: Rule, operands: Operands, settings: tuple[Hashable, ...], ops: list[Op]) -> Result:
    dtype, *others = dict.fromkeys(x.dtype for x in operands if x and _is_float_tensor(x))
    expect(not others, "operands of one dtype (or use dlcore.autocast)", " and ".join([dtype, *others]))
    # A convolution's own result is rounded, before any bias is added: tensor-core kernels store no other.
    if any(isinstance(op.primitive, p.Conv | p.ConvInputGrad) for op in ops):
        return rule(*operands, *settings)
    wide = _in_float32(rule, operands, settings)
    return _rounded(wide, [dtype] * (1 + len(wide.extras)))


def _result_dtypes(rule: Rule, operands: Operands, settings: tuple[Hashable, ...]) -> list[str]:
    """Returns the rule's result dtypes on the operands as they are. Raises if their dtypes do not mix."""
    scalar = Spec((), promote(*(x.dtype for x in operands if x and _is_float_tensor(x))))
    given = [
        PythonScalar(scalar) if isinstance(x, PythonScalar) and x.dtype in FLOATS else x for x in operands
    ]
    result = rule(*given, *settings)
    return [y.dtype for y in (result.output, *result.extras)]


def _rounded(wide: Result, dtypes: Sequence[str]) -> Result:
    """Rounds the float32 outputs, each to its dtype."""
    output, *extras = (
        build.cast(y, dtype) if y.dtype == FLOAT32 and dtype in NARROW_FLOATS else y
        for y, dtype in zip((wide.output, *wide.extras), dtypes, strict=True)
    )
    backward = wide.backward
    if backward is None or backward is derived:
        return wide._replace(output=output, extras=extras)
    return wide._replace(
        output=output, extras=extras, backward=lambda *grads: backward(*map(casts.widened, grads))
    )
