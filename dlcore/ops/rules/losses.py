"""Losses over classes, and the reductions that all losses share."""

import numpy as np

from dlcore.compiler.op_graph import Check
from dlcore.errors import UsageError
from dlcore.ir import build, layout
from dlcore.ir.dtypes import BOOL, FLOATS, INT32, INT64
from dlcore.ir.formula import Expr, exp, where
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Gather, Reduce, Softmax, reduced
from dlcore.ops.rules import Result, expect, expect_floats
from dlcore.ops.rules.indexing import range_check


def _share(total: Expr, count: Expr) -> Expr:
    """A mean over nothing is 0, so that a batch whose labels are all ignored does not end a run."""
    return where(count == 0, 0.0, total / count)


def reduce_terms(terms: Value, count: Value, reduction: str) -> Value:
    if reduction == "none":
        return terms
    return build.total(terms) if reduction == "sum" else build.elementwise(_share, build.total(terms), count)


def per_term(grad: Value, count: Value, reduction: str) -> Value:
    return build.elementwise(_share, grad, count) if reduction == "mean" else grad


def label_weights(labels: Value, weight: Value | None, ignore_index: int, dtype: str) -> Value:
    """Returns the weight of each label in a mean."""
    weights = build.scalar(1, dtype)
    if weight is not None:
        flat = build.view(build.cast(labels, INT64), (labels.size,))
        weights = build.view(Gather()(build.view(weight, (weight.size, 1)), flat), labels.shape)
    ignored = build.scalar(ignore_index, INT64)
    return build.elementwise(
        lambda label, ignored, w: where(label == ignored, 0.0, w), labels, ignored, weights
    )


def bad_label_message(classes: int) -> str:
    return f"expected labels from 0 to {classes - 1} for {classes} classes, got label {{}}"


class _Classes:
    """Where the classes lie in scores of shape (N, C, ...) or (C,)."""

    def __init__(self, scores: Value, weight: Value | None = None) -> None:
        expect_floats(input=scores, weight=weight)
        shape, axis = scores.shape, min(scores.ndim - 1, 1)
        expect(shape and shape[axis], "an input of shape (N, classes, ...)", f"shape {shape}")
        self.scores, self.axis, self.count = scores, axis, shape[axis]
        self.sample_shape: Shape = shape[:axis] + shape[axis + 1 :]
        self.column, self.positions = reduced(shape, (axis,)), build.positions(shape, axis)
        if weight is not None:
            expected = f"a weight for each of {self.count} classes"
            expect(weight.shape == (self.count,), expected, f"shape {weight.shape}")

    def labels(self, target: Value, ignore_index: int, otherwise: str = "") -> tuple[Value, Value, Check]:
        """The labels as a column, which of them count, and the check on their range."""
        fits = target.shape == self.sample_shape and target.dtype not in (BOOL, *FLOATS)
        expected = f"integer labels of shape {self.sample_shape}{otherwise}"
        expect(fits, expected, f"{target.dtype} of shape {target.shape}")
        labels = build.reshape(target, self.column)
        counted = build.elementwise(
            lambda label, other: label != other, labels, build.scalar(ignore_index, INT64)
        )
        is_bad = build.elementwise(
            lambda label, counted, n: counted & ((label < 0) | (label >= n)),
            *(labels, counted, build.scalar(self.count, INT64)),
        )
        return labels, counted, range_check(labels, is_bad, UsageError, bad_label_message(self.count))

    def scores_at(self, labels: Value) -> Value:
        """Each sample's score for one class. It reads no other scores."""
        stride, samples = layout.strides(self.scores.shape)[self.axis], np.arange(labels.size)
        starts = build.constant(samples // stride * stride * self.count + samples % stride)
        places = build.elementwise(
            lambda start, label, stride: start + label * stride,
            *(starts, build.view(labels, starts.shape), build.scalar(stride, INT64)),
        )
        return build.view(Gather()(build.view(self.scores, (self.scores.size, 1)), places), self.column)

    def term_grads(self, grad: Value, count: Value, reduction: str) -> Value:
        return build.reshape(grad, self.column) if reduction == "none" else per_term(grad, count, reduction)


def nll(log_p: Value, target: Value, weight: Value | None, ignore_index: int, reduction: str) -> Result:
    classes = _Classes(log_p, weight)
    labels, counted, check = classes.labels(target, ignore_index)
    weights = label_weights(labels, weight, ignore_index, log_p.dtype)
    count = build.total(weights)
    terms = build.elementwise(
        lambda counted, w, log_p: where(counted, -w * log_p, 0.0), counted, weights, classes.scores_at(labels)
    )

    def backward(grad: Value) -> list[Value]:
        grad = build.elementwise(lambda g, w: -g * w, classes.term_grads(grad, count, reduction), weights)
        narrow = (build.cast(x, INT32) for x in (labels, classes.positions))  # A vector holds twice as many.
        return [build.elementwise(lambda g, label, here: where(label == here, g, 0.0), grad, *narrow)]

    loss = reduce_terms(build.reshape(terms, classes.sample_shape), count, reduction)
    return Result(loss, backward, checks=[check])


def perceptron(scores: Value, target: Value, ignore_index: int, reduction: str) -> Result:
    """How far the winning class is ahead of the right one. A mistake moves the weights of those two alone."""
    classes = _Classes(scores)
    labels, counted, check = classes.labels(target, ignore_index)
    guesses = Reduce("argmax", (classes.axis,))(scores)
    count = build.total(build.cast(counted, scores.dtype))
    terms = build.elementwise(
        lambda counted, best, right: where(counted, best - right, 0.0),
        *(counted, classes.scores_at(guesses), classes.scores_at(labels)),
    )

    def slope(g: Expr, counted: Expr, guess: Expr, label: Expr, here: Expr) -> Expr:
        return where(counted, where(guess == here, g, 0.0) - where(label == here, g, 0.0), 0.0)

    def backward(grad: Value) -> list[Value]:
        grad = classes.term_grads(grad, count, reduction)
        return [build.elementwise(slope, grad, counted, guesses, labels, classes.positions)]

    loss = reduce_terms(build.reshape(terms, classes.sample_shape), count, reduction)
    return Result(loss, backward, checks=[check])


def cross_entropy(
    logits: Value, target: Value, weight: Value | None, smoothing: Value, ignore_index: int, reduction: str
) -> Result:
    """Both kinds of target become a share for each class; the loss is `-sum(share * log_softmax)`."""
    classes, dtype = _Classes(logits, weight), logits.dtype
    axis, positions = classes.axis, classes.positions
    class_weight = build.scalar(1, dtype) if weight is None else build.view(weight, positions.shape)
    is_soft = target.dtype in FLOATS and target.shape == logits.shape
    if is_soft:
        labels, counted, checks = build.cast(target, dtype), build.scalar(True, BOOL), []
        count = build.scalar(logits.size // classes.count, dtype)
    else:
        otherwise = f", or probabilities of shape {logits.shape}"
        labels, counted, check = classes.labels(target, ignore_index, otherwise)
        count, checks = build.total(label_weights(labels, weight, ignore_index, dtype)), [check]

    spread = build.elementwise(lambda e, n: e / n, smoothing, build.scalar(classes.count, dtype))

    def share(label: Expr, here: Expr, counted: Expr, w: Expr, e: Expr, spread: Expr) -> Expr:
        wanted = label * (1 - e) if is_soft else where(label == here, 1 - e, 0.0)
        return where(counted, w * (wanted + spread), 0.0)

    def shares() -> Value:
        """Made anew for each use, so that it fuses with that use and is never stored."""
        return build.elementwise(share, labels, positions, counted, class_weight, smoothing, spread)

    log_p = Softmax(axis, log=True)(logits)
    # A class with no share adds nothing, even at a logit of minus infinity.
    terms = build.elementwise(
        lambda share, log_p: where((share == 0) & (log_p == log_p), 0.0, -share * log_p), shares(), log_p
    )
    terms = build.reshape(build.reduce("sum", terms, (axis,)), classes.sample_shape)

    def backward(grad: Value) -> list[Value]:
        grad = classes.term_grads(grad, count, reduction)
        logits_grad = build.elementwise(
            lambda g, log_p, share, whole: g * (exp(log_p) * whole - share),
            *(grad, log_p, shares(), build.reduce("sum", shares(), (axis,))),
        )
        target_grad = build.elementwise(
            lambda g, log_p, w, e: -g * log_p * w * (1 - e), grad, log_p, class_weight, smoothing
        )
        return [logits_grad, target_grad]

    return Result(reduce_terms(terms, count, reduction), backward, checks=checks)
