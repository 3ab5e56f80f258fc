"""Defines elementwise losses, each by a formula for its term and one for its derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dlcore.compiler.op_graph import Check
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir import formula as f
from dlcore.ir.dtypes import INT64
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ops.rules import Result, expect, expect_floats, special
from dlcore.ops.rules.losses import per_term, reduce_terms

# Mixing or smoothing labels can round a little past 0 or 1.
PROBABILITY_SLACK = 1e-5
BAD_TARGETS_MESSAGE = "expected targets from 0 to 1, got {} outside that range"
_BAD_INPUTS_MESSAGE = (
    "expected probabilities from 0 to 1 as input, got {} outside that range: BCEWithLogitsLoss takes logits"
)
# As in PyTorch's BCELoss.
_LOWEST_LOG, _LEAST_VARIANCE = -100.0, 1e-12

type Slopes = tuple[Expr, Expr]  # by the output, and by the target


def _within_0_and_1(values: Value, message: str) -> Check:
    def is_outside(p: Expr) -> Expr:
        return (abs(p - 0.5) > 0.5 + PROBABILITY_SLACK).to(p.dtype)

    outside = build.total(build.elementwise(is_outside, values))
    return Check(build.elementwise(lambda n: n > 0, outside), build.cast(outside, INT64), UsageError, message)


@dataclass(frozen=True, eq=False)
class Paired:
    """A rule of (output, target, weight, extra, reduction). Both formulas take (output, target, extra).

    `messages` has one for each of the target and the output, as far as they must be probabilities.
    """

    term: Callable[[Expr, Expr, Expr], Expr]
    slopes: Callable[[Expr, Expr, Expr], Slopes]
    messages: Sequence[str] = ()

    def __call__(
        self, output: Value, target: Value, weight: Value | None, extra: Value | None, reduction: str
    ) -> Result:
        expect_floats(input=output)
        # A column against a flat list is the same thing. Broadcasting them would compare every pair.
        same = output.shape in (target.shape, (*target.shape, 1)) or target.shape == (*output.shape, 1)
        expect(same, f"a target of the input's shape {output.shape}", f"shape {target.shape}")
        wanted = build.cast(build.reshape(target, output.shape), output.dtype)
        operands = [output, wanted, *(_factor(x, output, target) for x in (extra, weight))]
        count = build.scalar(output.size, output.dtype)

        def backward(grad: Value) -> list[Value]:
            output_grad, target_grad = (
                build.elementwise(
                    lambda g, y, t, extra, w, by=by: g * w * self.slopes(y, t, extra)[by],
                    *(per_term(grad, count, reduction), *operands),
                )
                for by in range(2)
            )
            return [output_grad, build.reshape(target_grad, target.shape)]

        terms = build.elementwise(lambda y, t, extra, w: w * self.term(y, t, extra), *operands)
        checks = [_within_0_and_1(*pair) for pair in zip((wanted, output), self.messages, strict=False)]
        return Result(reduce_terms(terms, count, reduction), backward, checks=checks)


def _factor(factor: Value | None, output: Value, target: Value) -> Value:
    if factor is None:
        return build.full((), 1, output.dtype)
    if factor.shape == target.shape:
        factor = build.reshape(factor, output.shape)
    sizes = zip(reversed(factor.shape), reversed(output.shape), strict=False)
    fits = factor.ndim <= output.ndim and all(own in (1, size) for own, size in sizes)
    expect(fits, f"weights that broadcast to the input's shape {output.shape}", f"shape {factor.shape}")
    return build.cast(factor, output.dtype)


def _of_error(term: Callable[[Expr, Expr], Expr], slope: Callable[[Expr, Expr], Expr]) -> Paired:
    """A loss that depends on `output - target` alone."""
    return Paired(lambda y, t, k: term(y - t, k), lambda y, t, k: (slope(y - t, k), -slope(y - t, k)))


def _sign(error: Expr) -> Expr:
    return where(error > 0, 1.0, where(error < 0, -1.0, 0.0))


def _huber(error: Expr, delta: Expr) -> Expr:
    return where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))


def _smooth_l1(error: Expr, beta: Expr) -> Expr:
    return where(abs(error) < beta, 0.5 * error * error * (1 / beta), abs(error) - 0.5 * beta)


def _smooth_l1_slope(error: Expr, beta: Expr) -> Expr:
    return where((abs(error) >= beta) | (beta == 0), _sign(error), error * (1 / beta))


mse = _of_error(lambda e, _: e * e, lambda e, _: 2 * e)
l1 = _of_error(lambda e, _: abs(e), lambda e, _: _sign(e))
huber = _of_error(_huber, lambda e, delta: f.at_most(f.at_least(e, -delta), delta))
smooth_l1 = _of_error(_smooth_l1, _smooth_l1_slope)


def _logistic(x: Expr, t: Expr, pos_weight: Expr) -> Expr:
    """`(1 - t) softplus(x) + pos_weight t softplus(-x)`. An infinite logit on the right side costs 0."""
    wrong_share = where(x < 0, pos_weight * t, 1 - t)
    excess = where(wrong_share == 0, 0.0, wrong_share * abs(x))
    return excess + (1 - t + pos_weight * t) * special.log1p(f.exp(-abs(x)))


def _logistic_slopes(x: Expr, t: Expr, pos_weight: Expr) -> Slopes:
    """Both probabilities come from the odds: `1 - p` would lose the gradient of a confident answer."""
    odds = f.exp(-abs(x))
    by_logit = ((1 - t) * where(x < 0, odds, 1.0) - pos_weight * t * where(x < 0, 1.0, odds)) / (1 + odds)
    return by_logit, pos_weight * special.softplus(-x) - special.softplus(x)


def _logs(p: Expr) -> tuple[Expr, Expr]:
    p = f.at_most(f.at_least(p, 0.0), 1.0)
    return f.at_least(f.log(p), _LOWEST_LOG), f.at_least(special.log1p(-p), _LOWEST_LOG)


binary_cross_entropy_with_logits = Paired(_logistic, _logistic_slopes, [BAD_TARGETS_MESSAGE])
binary_cross_entropy = Paired(
    lambda p, t, _: (t - 1) * _logs(p)[1] - t * _logs(p)[0],
    lambda p, t, _: ((p - t) / f.at_least(p * (1 - p), _LEAST_VARIANCE), _logs(p)[1] - _logs(p)[0]),
    [BAD_TARGETS_MESSAGE, _BAD_INPUTS_MESSAGE],
)


def _mistake(score: Expr, t: Expr) -> Expr:
    return (score > 0).to(t.dtype) - t


perceptron = Paired(
    lambda score, t, _: _mistake(score, t) * score,
    lambda score, t, _: (_mistake(score, t), -score),
    [BAD_TARGETS_MESSAGE],
)
