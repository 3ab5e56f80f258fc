"""Defines scaled dot-product attention and its gradient, as primitives that a backend may fuse.

Both take the same operands: query[N, H, L, E], key[N, K, S, E], value[N, K, S, V] and a scalar scale. K
divides H, and each head of keys serves H / K consecutive heads of queries. With `has_mask`, a bool or float
mask follows, which has four dimensions and broadcasts to [N, H, L, S]. With dropout, the draw's seed, step
and ordinal come last, and then the probability of dropping.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from operator import add, mul

from dlcore.ir import build
from dlcore.ir.derivatives import Grads, vjp
from dlcore.ir.dtypes import BOOL, FLOAT32, INT32, promote
from dlcore.ir.formula import exp, log, where
from dlcore.ir.graph import Op, Primitive, Spec, Value
from dlcore.ir.primitives import MatMul, Random


@dataclass(frozen=True)
class Attention(Primitive):
    """Computes attention: operands -> (output[N, H, L, V], peak[N, H, L, 1], log_total[N, H, L, 1]).

    The last two add up to each row's log-sum-exp, from which the gradient recomputes the weights. They stay
    apart since a mask of -1e9 would round `log_total` away, and are at least float32. `peak` is only a shift,
    and counts as a constant. A row whose scores are all -inf has zeros in all three.

    Dropout's draws are those of `Random` for the [N, H, L, S] weights in row-major order, from `first_draw`.
    With `is_bfloat16` the operands were widened from that, and a kernel may round the weights to it as well.
    """

    is_causal: bool = False
    has_mask: bool = False
    first_draw: int | None = None  # None for no dropout
    is_bfloat16: bool = False

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        query, _, value = inputs[:3]
        statistic = Spec((*query.shape[:3], 1), promote(query.dtype, FLOAT32))
        return [Spec((*query.shape[:3], value.shape[3]), query.dtype), statistic, statistic]

    def decompose(self, *inputs: Value) -> Sequence[Value]:
        terms = _Terms(self, inputs)
        scores = terms.scores
        if scores.shape[3]:
            peak = build.elementwise(lambda m: where(m == -inf, 0.0, m), build.reduce("max", scores, (3,)))
        else:
            peak = build.full((*scores.shape[:3], 1), 0, scores.dtype)
        powers = build.elementwise(lambda score, peak: exp(score - peak), scores, peak)
        total = build.elementwise(lambda t: where(t == 0, 1.0, t), build.reduce("sum", powers, (3,)))
        # Dividing after the product saves a pass over the weights.
        output = build.elementwise(lambda y, t: y / t, _per_query(terms.dropped(powers), terms.value), total)
        return [build.cast(output, inputs[0].dtype), peak, build.elementwise(log, total)]


@dataclass(frozen=True)
class AttentionGrad(Primitive):
    """Maps (output gradient, delta, peak, log_total, *operands) to the floating operands' gradients.

    `delta` is each row's sum of the output times its gradient. The results are for the query, the key, the
    value and, if it is a float, the mask.
    """

    attention: Attention

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        operands = inputs[4:]
        masks = [operands[4]] if self.attention.has_mask and operands[4].dtype != BOOL else []
        return [x.spec for x in (*operands[:3], *masks)]

    def decompose(self, *inputs: Value) -> Sequence[Value]:
        grad, delta, peak, log_total, *operands = inputs
        terms, grad = _Terms(self.attention, operands), build.cast(grad, peak.dtype)
        weights = build.elementwise(lambda s, peak, rest: exp(s - peak - rest), terms.scores, peak, log_total)
        weights_grad = terms.dropped(_per_query(grad, terms.value, transpose=True))
        scores_grad = build.elementwise(lambda w, g, delta: w * (g - delta), weights, weights_grad, delta)
        grads = [
            build.elementwise(mul, _per_query(scores_grad, terms.key), terms.scale),
            _per_key(scores_grad, terms.scaled_query, terms.key),
            _per_key(terms.dropped(weights), grad, terms.value),
            scores_grad,
        ]
        pairs = zip(grads, self.specs(*inputs), strict=False)
        return [build.cast(build.sum_to(g, spec.shape), spec.dtype) for g, spec in pairs]


@vjp.register
def _attention(
    primitive: Attention, op: Op, grad: Value | None, _: Value | None, of_total: Value | None
) -> Grads:
    output, peak, log_total = op.outputs
    grad = grad or build.full(output.shape, 0, output.dtype)
    products = build.elementwise(lambda g, y: g.to(peak.dtype) * y.to(peak.dtype), grad, output)
    delta = build.reduce("sum", products, (3,))
    if of_total is not None:  # Only a second derivative has one.
        delta = build.elementwise(lambda delta, g: delta - g, delta, of_total)
    grads = Op(AttentionGrad(primitive), [grad, delta, peak, log_total, *op.inputs]).outputs
    return [*grads[:3], None, *grads[3:]]


class _Terms:
    """Builds what the forward and backward passes both compute, in float32 at least."""

    def __init__(self, attention: Attention, operands: Sequence[Value]) -> None:
        dtype = promote(operands[0].dtype, FLOAT32)
        query, self.key, self.value, self.scale = (build.cast(x, dtype) for x in operands[:4])
        self.scaled_query = build.elementwise(mul, query, self.scale)
        scores = _per_query(self.scaled_query, self.key, transpose=True)
        if attention.has_mask:
            mask = operands[4]
            if mask.dtype == BOOL:
                mask = build.elementwise(lambda is_kept: where(is_kept, 0.0, -inf), mask)
            scores = build.elementwise(add, scores, build.cast(mask, dtype))
        if attention.is_causal:
            rows, columns = (build.cast(build.positions(scores.shape, axis), INT32) for axis in (2, 3))
            scores = build.elementwise(lambda s, i, j: where(j <= i, s, -inf), scores, rows, columns)
        self.scores, self._dropout = scores, None
        if attention.first_draw is not None:
            *stream, probability = operands[-4:]
            draws = build.reshape(Random((scores.size,), attention.first_draw)(*stream), scores.shape)
            scale = build.elementwise(lambda p: where(p < 1, 1 / (1 - p.to(dtype)), 0.0), probability)
            self._dropout = draws, probability, scale

    def dropped(self, weights: Value) -> Value:
        if self._dropout is None:
            return weights
        return build.elementwise(
            lambda w, u, p, scale: w * where(u >= p.to(u.dtype), scale, 0.0), weights, *self._dropout
        )


def _stacked(x: Value, keys: Value) -> Value:
    """Gives `x` one matrix for each head of `keys`, by joining the rows of the heads that share it."""
    samples, heads, rows, columns = x.shape
    return build.reshape(x, (samples * keys.shape[1], heads // max(keys.shape[1], 1) * rows, columns))


def _per_query(x: Value, keys: Value, transpose: bool = False) -> Value:
    """Multiplies x[N, H, L, .] by its heads of keys or values."""
    product = MatMul(transpose_b=transpose)(_stacked(x, keys), _stacked(keys, keys))
    return build.reshape(product, (*x.shape[:3], product.shape[-1]))


def _per_key(weights: Value, x: Value, keys: Value) -> Value:
    """Sums the rows of x[N, H, L, .] under weights[N, H, L, S], into the shape of `keys`."""
    return build.reshape(MatMul(transpose_a=True)(_stacked(weights, keys), _stacked(x, keys)), keys.shape)
