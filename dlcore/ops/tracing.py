"""Traces a rule into its forward and backward op graphs, once for each signature."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

from dlcore.compiler.cache_size import rule_budget
from dlcore.compiler.op_graph import OpGraph
from dlcore.errors import GradientError
from dlcore.ir import build
from dlcore.ir.casts import is_widening
from dlcore.ir.derivatives import backpropagate
from dlcore.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64, compute_dtype, promote
from dlcore.ir.graph import Op, Spec, Value, View, ops_behind
from dlcore.ir.rewrite import copy_ops
from dlcore.ops.precision import trace_rule
from dlcore.ops.rules import PythonScalar, Result, derived, expect

# One entry for each operand. A tensor is (its spec, whether it needs a gradient); a number is `bool`,
# `int` or `float`, which take the tensors' precision, or the name of a dtype; `None` is an absent operand.
type Signature = tuple[Any, ...]


class Applied(OpGraph):
    """Extends a forward op graph with its rule, so that an exporter can pick a matching operator."""

    def __init__(self, rule: Any, operands: list[Any], settings: tuple[Any, ...], *op_graph: Any) -> None:
        super().__init__(*op_graph)
        self.rule, self.operands, self.settings = rule, operands, settings


class Traced:
    """Holds a rule's forward op graph for fixed shapes and dtypes, and its backward one if any."""

    # From (*saved, *the outputs' gradients) to a gradient for each operand in `differentiated`.
    backward: OpGraph | None = None
    saved: Sequence[int] = ()  # places among the forward op graph's inputs followed by its outputs
    differentiated: Sequence[int] = ()
    # Whether the backward pass reads intermediates that a second derivative must recompute from the inputs.
    recomputes = False

    def __init__(
        self, rule: Callable[..., Result], signature: Signature, settings: tuple[Any, ...], autocast: Any
    ) -> None:
        expect(signature[0] is not None, "a tensor as input", None)
        tensor_dtype = promote(BOOL, *(entry[0].dtype for entry in signature if isinstance(entry, tuple)))
        operands: list[Any] = [_operand(entry, tensor_dtype) for entry in signature]
        self.tensor_places = [place for place, entry in enumerate(signature) if isinstance(entry, tuple)]
        inputs = [operands[place] for place in self.tensor_places]
        scalars: list[Value] = [value for value in operands if isinstance(value, PythonScalar)]
        if getattr(rule, "__func__", None) is Traced.backward_rule:  # It has its forward call's casts.
            result = rule(*operands, *settings)
        else:
            result = trace_rule(rule, operands, settings, autocast)
        outputs = [result.output, *result.extras]
        self.results = len(outputs)  # how many of its outputs the caller sees; the rest are only saved
        self.with_gradient = result.with_gradient
        dtypes = [result.scalar_dtype or (INT64 if scalar.dtype == INT64 else None) for scalar in scalars]
        # The place of each scalar whose range is checked, and the dtype that it must fit.
        self.bounded = [(place, dtype) for place, dtype in enumerate(dtypes) if dtype]
        wanted = {place: operands[place] for place in self.tensor_places if signature[place][1]}
        hidden = self._trace_backward(result, wanted, inputs, scalars) if wanted else []
        self.forward = Applied(rule, operands, settings, inputs, scalars, outputs + hidden, result.checks)
        self._pruned: dict[tuple[bool, ...], OpGraph] = {}

    def _trace_backward(
        self, result: Result, wanted: dict[int, Value], inputs: list[Value], scalars: list[Value]
    ) -> list[Value]:
        """Sets `backward`, and returns the intermediates that the forward pass must save for it."""
        if result.backward is None or result.output.dtype not in FLOATS:
            return []
        outputs = [result.output, *result.extras]
        given, began = [Value(y.spec) for y in outputs[: result.with_gradient]], Op.next_serial()
        if result.backward is derived:
            seeds = list(zip(outputs, given, strict=False))
            found = dict(zip(wanted, backpropagate(seeds, list(wanted.values())), strict=True))
            if not any(found.values()):
                return []
        else:
            found = dict(enumerate(result.backward(*given)))
        grads = {place: build.cast(g, x.dtype) for place, x in wanted.items() if (g := found.get(place))}
        saved = _read_from_forward(list(grads.values()), [*given, *scalars], began)
        known = [value.root for value in (*inputs, *outputs)]
        hidden = [value for value in saved if value not in known]
        self.backward = OpGraph([*saved, *given], scalars, list(grads.values()))
        self.saved, self.differentiated = [(known + hidden).index(value) for value in saved], list(grads)
        untracked = [x for x in saved if x.dtype in FLOATS and x not in known[: len(inputs) + len(given)]]
        sources = set(wanted.values())
        self.recomputes = any(not sources.isdisjoint(op.inputs) for op in ops_behind(untracked))
        return hidden

    def pruned_backward(self, wanted: tuple[bool, ...]) -> OpGraph:
        """Returns `backward` with only the `wanted` gradients among its outputs."""
        assert self.backward is not None
        if wanted not in self._pruned:
            program = self.backward.program
            outputs = [grad for grad, is_wanted in zip(program.outputs, wanted, strict=True) if is_wanted]
            self._pruned[wanted] = OpGraph(program.inputs, program.scalars, outputs)
        return self._pruned[wanted]

    def backward_rule(self, *arguments: Any) -> Result:
        """Wraps the backward op graph as a rule, so that it can be differentiated again.

        Its operands are the saved tensors or, if it `recomputes`, the inputs; then the outputs' gradients,
        then the scalars. Its one setting is that of `pruned_backward`.
        """
        *operands, wanted = arguments
        if getattr(self.forward.rule, "is_once_differentiable", False):
            raise GradientError("a pointwise function that calls detach() has no second derivative")
        backward = self.pruned_backward(wanted).program
        sources = self.forward.program.inputs if self.recomputes else backward.inputs[: len(self.saved)]
        known = [*sources, *backward.inputs[len(self.saved) :], *backward.scalars]
        mapping = {
            value: build.cast(build.view(operand, value.shape), value.dtype)
            for value, operand in zip(known, operands, strict=True)
        }
        copy_ops(ops_behind(backward.outputs, known), mapping)
        first, *others = (mapping.get(grad, grad) for grad in backward.outputs)
        return Result(first, extras=others, with_gradient=1 + len(others))


@lru_cache(maxsize=4096)
def trace(
    rule: Callable[..., Result],
    signature: Signature,
    settings: tuple[Hashable, ...],
    shard: Hashable = None,
    autocast: Any = None,
) -> Traced:
    """Traces a rule, or finds it in the cache. `shard` and `autocast`, a `Policy`, are those in force."""
    return Traced(rule, signature, settings, autocast)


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
    """Returns the values from the forward pass that the backward pass reads, which must be saved."""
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
