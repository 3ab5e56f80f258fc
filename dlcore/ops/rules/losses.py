"""Loss functions."""

from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.dtypes import BOOL, FLOATS, INT64
from dlcore.ir.formula import Expr, exp, where
from dlcore.ir.graph import Value
from dlcore.ir.primitives import Gather, Softmax, reduced
from dlcore.ops.rules import Result, expect, expect_floats
from dlcore.ops.rules.indexing import range_check


def _share(total: Expr, count: Expr) -> Expr:
    """A mean over nothing is 0, so that a batch whose labels are all ignored does not end a run."""
    return where(count == 0, 0.0, total / count)


def _reduce(terms: Value, count: Value, reduction: str) -> Value:
    if reduction == "none":
        return terms
    return build.total(terms) if reduction == "sum" else build.map1(_share, build.total(terms), count)


def _per_term(grad: Value, count: Value, reduction: str) -> Value:
    return build.map1(_share, grad, count) if reduction == "mean" else grad


def mse(output: Value, target: Value, reduction: str) -> Result:
    expect_floats(input=output)
    # A column against a flat list is the same thing. Broadcasting them would compare every pair.
    same = output.shape in (target.shape, (*target.shape, 1)) or target.shape == (*output.shape, 1)
    expect(same, f"a target of the input's shape {output.shape}", f"shape {target.shape}")
    errors = build.map1(lambda y, t: y - t.to(y.dtype), output, build.reshape(target, output.shape))
    count = build.scalar(output.size, output.dtype)

    def backward(grad: Value) -> list[Value]:
        output_grad = build.map1(lambda g, e: 2 * g * e, _per_term(grad, count, reduction), errors)
        return [output_grad, build.reshape(build.map1(lambda g: -g, output_grad), target.shape)]

    return Result(_reduce(build.map1(lambda e: e * e, errors), count, reduction), backward)


def label_weights(labels: Value, weight: Value | None, ignore_index: int, dtype: str) -> Value:
    """How much each label counts in a mean."""
    weights = build.scalar(1, dtype)
    if weight is not None:
        flat = build.view(build.cast(labels, INT64), (labels.size,))
        weights = build.view(Gather()(build.view(weight, (weight.size, 1)), flat), labels.shape)
    ignored = build.scalar(ignore_index, INT64)
    return build.map1(lambda label, ignored, w: where(label == ignored, 0.0, w), labels, ignored, weights)


def bad_label_message(classes: int) -> str:
    return f"expected labels from 0 to {classes - 1} for {classes} classes, got label {{}}"


def cross_entropy(
    logits: Value, target: Value, weight: Value | None, smoothing: Value, ignore_index: int, reduction: str
) -> Result:
    """Both kinds of target become a share for each class; the loss is `-sum(share * log_softmax)`."""
    expect_floats(input=logits, weight=weight)
    axis = min(logits.ndim - 1, 1)
    expect(
        logits.shape and logits.shape[axis], "an input of shape (N, classes, ...)", f"shape {logits.shape}"
    )
    classes, dtype = logits.shape[axis], logits.dtype
    sample_shape, column = logits.shape[:axis] + logits.shape[axis + 1 :], reduced(logits.shape, (axis,))
    positions = build.positions(logits.shape, axis)
    class_weight = build.scalar(1, dtype)
    if weight is not None:
        expect(weight.shape == (classes,), f"a weight for each of {classes} classes", f"shape {weight.shape}")
        class_weight = build.view(weight, positions.shape)

    is_soft = target.dtype in FLOATS
    expected = f"integer labels of shape {sample_shape}, or probabilities of shape {logits.shape}"
    fits = target.shape == (logits.shape if is_soft else sample_shape) and target.dtype != BOOL
    expect(fits, expected, f"{target.dtype} of shape {target.shape}")
    if is_soft:
        wanted, counted, checks = build.cast(target, dtype), build.scalar(True, BOOL), []
        count = build.scalar(logits.size // classes, dtype)
    else:
        labels = build.reshape(target, column)
        wanted = build.map1(lambda label, here: (label == here).to(dtype), labels, positions)
        counted = build.map1(
            lambda label, ignored: label != ignored, labels, build.scalar(ignore_index, INT64)
        )
        count = build.total(label_weights(labels, weight, ignore_index, dtype))
        is_bad = build.map1(
            lambda label, counted, n: counted & ((label < 0) | (label >= n)),
            *(labels, counted, build.scalar(classes, INT64)),
        )
        checks = [range_check(labels, is_bad, UsageError, bad_label_message(classes))]

    shares = build.map1(
        lambda wanted, counted, w, e, n: where(counted, w * (wanted * (1 - e) + e / n), 0.0),
        *(wanted, counted, class_weight, smoothing, build.scalar(classes, dtype)),
    )
    log_p = Softmax(axis, log=True)(logits)
    # A class with no share adds nothing, even at a logit of minus infinity.
    terms = build.map1(
        lambda share, log_p: where((share == 0) & (log_p == log_p), 0.0, -share * log_p), shares, log_p
    )
    if reduction == "none":
        terms = build.reshape(build.reduce("sum", terms, (axis,)), sample_shape)

    def backward(grad: Value) -> list[Value]:
        grad = build.reshape(grad, column) if reduction == "none" else _per_term(grad, count, reduction)
        logits_grad = build.map1(
            lambda g, log_p, share, whole: g * (exp(log_p) * whole - share),
            *(grad, log_p, shares, build.reduce("sum", shares, (axis,))),
        )
        target_grad = build.map1(
            lambda g, log_p, w, e: -g * log_p * w * (1 - e), grad, log_p, class_weight, smoothing
        )
        return [logits_grad, target_grad]

    return Result(_reduce(terms, count, reduction), backward, checks=checks)
