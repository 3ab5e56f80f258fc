"""Turns a rule into its forward and backward op graphs, once for each signature."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from dlcore.compiler.cache_size import rule_budget
from dlcore.compiler.op_graph import OpGraph
from dlcore.ir import build
from dlcore.ir.casts import is_widening
from dlcore.ir.derivatives import backpropagate
from dlcore.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64, compute_dtype, promote
from dlcore.ir.graph import Op, Spec, Value, View
from dlcore.ops.precision import trace_rule
from dlcore.ops.rules import PythonScalar, Result, derived, expect

# One entry for each operand. A tensor is (its spec, whether it needs a gradient); a number is `bool`,
# `int` or `float`, which take the tensors' precision, or the name of a dtype; `None` is left out.
type Signature = tuple[Any, ...]


class Applied(OpGraph):
    """A rule's forward op graph. An exporter reads here which rule it is, to use an operator of that kind."""

    def __init__(self, rule: Any, operands: list[Any], settings: tuple[Any, ...], *op_graph: Any) -> None:
        super().__init__(*op_graph)
        self.rule, self.operands, self.settings = rule, operands, settings


class Traced(NamedTuple):
    forward: OpGraph
    results: int  # how many of its outputs the caller sees; the rest are only saved
    # From (*saved, *the outputs' gradients) to a gradient for each of `differentiated`.
    backward: OpGraph | None
    saved: list[int]  # places among the forward op graph's inputs followed by its outputs
    differentiated: list[int]  # operands
    with_gradient: int
    bounded: list[tuple[int, str]]  # the place of each number whose range is checked, and the dtype to fit


@lru_cache(maxsize=4096)
def trace(
    rule: Callable[..., Result],
    signature: Signature,
    settings: tuple[Hashable, ...],
    shard: Hashable = None,
    autocast: Any = None,
) -> Traced:
    """`shard` is the context's, which a rule may read. `autocast` is the `Policy` in force, if any."""
    expect(signature[0] is not None, "a tensor as input", None)
    tensor_dtype = promote(BOOL, *(entry[0].dtype for entry in signature if isinstance(entry, tuple)))
    operands: list[Any] = [_operand(entry, tensor_dtype) for entry in signature]
    inputs = [value for value, entry in zip(operands, signature, strict=True) if isinstance(entry, tuple)]
    scalars = [value for value in operands if value is not None and value not in inputs]
    result = trace_rule(rule, operands, settings, autocast)
    outputs = [result.output, *result.extras]
    forward = partial(Applied, rule, operands, settings, inputs, scalars)
    dtypes = [result.scalar_dtype or (INT64 if number.dtype == INT64 else None) for number in scalars]
    bounded = [(place, dtype) for place, dtype in enumerate(dtypes) if dtype]
    wanted = [place for place, entry in enumerate(signature) if isinstance(entry, tuple) and entry[1]]
    if not wanted or result.backward is None or result.output.dtype not in FLOATS:
        return Traced(forward(outputs, result.checks), len(outputs), None, [], [], 1, bounded)

    given, backward_began = [Value(y.spec) for y in outputs[: result.with_gradient]], Op.next_serial()
    if result.backward is derived:
        seeds = list(zip(outputs, given, strict=False))
        found = dict(zip(wanted, backpropagate(seeds, [operands[place] for place in wanted]), strict=True))
        if not any(found.values()):
            return Traced(forward(outputs, result.checks), len(outputs), None, [], [], 1, bounded)
    else:
        found = dict(enumerate(result.backward(*given)))
    grads = {place: build.cast(g, operands[place].dtype) for place in wanted if (g := found.get(place))}
    saved = _read_from_forward(list(grads.values()), [*given, *scalars], backward_began)
    known = [value.root for value in (*inputs, *outputs)]
    hidden = [value for value in saved if value not in known]
    return Traced(
        forward(outputs + hidden, result.checks),
        len(outputs),
        OpGraph([*saved, *given], scalars, list(grads.values())),
        [(known + hidden).index(value) for value in saved],
        list(grads),
        len(given),
        bounded,
    )


rule_budget.on_full.append(trace.cache_clear)


def _operand(entry: Any, tensor_dtype: str) -> Value | None:
    if entry is None:
        return None
    if isinstance(entry, tuple):
        return Value(entry[0])
    if not isinstance(entry, str):
        entry = (
            compute_dtype(tensor_dtype)
            if tensor_dtype in FLOATS
            else {bool: BOOL, int: INT64, float: FLOAT32}[entry]
        )
    return PythonScalar(Spec((), entry))


def _read_from_forward(grads: Sequence[Value], given: Sequence[Value], began: int) -> list[Value]:
    """The values that the backward pass needs and that were made before it began."""
    saved: list[Value] = []
    pending, seen = list(grads), set(given)
    while pending:
        value = pending.pop()
        if value in seen or value.constant is not None:
            continue
        seen.add(value)
        op = value.producer
        if op is not None and (op.serial > began or isinstance(op.primitive, View) or is_widening(op)):
            pending.extend(op.inputs)
        else:
            saved.append(value)
    return saved
