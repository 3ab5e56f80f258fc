"""The losses of `nn.functional`."""

from typing import Any

from dlcore.nn.arguments import check, fraction, integer, non_negative, positive, reduction_of
from dlcore.nn.loss_calls import ScoreKind, observed
from dlcore.ops.core import apply
from dlcore.ops.rules import losses, paired_losses
from dlcore.ops.tensor import Tensor

USUALLY_IGNORED = -100

_SCORE_KINDS: dict[Any, ScoreKind] = {
    losses.cross_entropy: "classes",
    losses.nll: "classes",
    losses.perceptron: "classes",
    paired_losses.binary_cross_entropy_with_logits: "logits",
    paired_losses.perceptron: "logits",
    paired_losses.binary_cross_entropy: "probabilities",
}


def _loss(
    owner: str, rule: Any, operands: tuple[Any, ...], how: tuple[Any, ...], ignore_index: int | None = None
) -> Tensor:
    """`operands` begin with the input and the target, and `how` is (reduction, size_average, reduce)."""
    check(owner, "target", operands[1], operands[1] is not None, "a tensor")
    for factor in operands[2:]:
        is_trained = isinstance(factor, Tensor) and factor.requires_grad
        check(owner, "requires_grad of a weight", True, not is_trained, "False, since it gets no gradient")
    reduction = reduction_of(owner, *how)
    result = apply(rule, operands, (reduction,) if ignore_index is None else (ignore_index, reduction))
    ignored = USUALLY_IGNORED if ignore_index is None else ignore_index
    return observed(result, _SCORE_KINDS.get(rule), operands, ignored, reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = USUALLY_IGNORED,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Takes logits, and either integer labels or a probability for each class."""
    name, how = "cross_entropy", (reduction, size_average, reduce)
    operands = input, target, weight, fraction(name, "label_smoothing", label_smoothing)
    return _loss(name, losses.cross_entropy, operands, how, integer(name, "ignore_index", ignore_index))


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = USUALLY_IGNORED,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """Takes log-probabilities and integer labels."""
    ignored = integer("nll_loss", "ignore_index", ignore_index)
    return _loss("nll_loss", losses.nll, (input, target, weight), (reduction, size_average, reduce), ignored)


def perceptron_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """The loss whose gradient is the perceptron's rule: see `nn.PerceptronLoss`."""
    scores, labels = list(getattr(input, "shape", ())), list(getattr(target, "shape", ()))
    if len(scores) > 1 and scores[1] > 1 and scores != labels:
        return _loss("perceptron_loss", losses.perceptron, (input, target), (reduction,), USUALLY_IGNORED)
    return _loss("perceptron_loss", paired_losses.perceptron, (input, target, None, None), (reduction,))


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """Takes probabilities. `binary_cross_entropy_with_logits` is more accurate."""
    rule, how = paired_losses.binary_cross_entropy, (reduction, size_average, reduce)
    return _loss("binary_cross_entropy", rule, (input, target, weight, None), how)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    rule, how = paired_losses.binary_cross_entropy_with_logits, (reduction, size_average, reduce)
    return _loss("binary_cross_entropy_with_logits", rule, (input, target, weight, pos_weight), how)


def mse_loss(
    input: Tensor, target: Tensor, size_average: None = None, reduce: None = None, reduction: str = "mean"
) -> Tensor:
    how = reduction, size_average, reduce
    return _loss("mse_loss", paired_losses.mse, (input, target, None, None), how)


def l1_loss(
    input: Tensor, target: Tensor, size_average: None = None, reduce: None = None, reduction: str = "mean"
) -> Tensor:
    return _loss("l1_loss", paired_losses.l1, (input, target, None, None), (reduction, size_average, reduce))


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    operands = input, target, None, positive("huber_loss", "delta", delta)
    return _loss("huber_loss", paired_losses.huber, operands, (reduction,))


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    operands = input, target, None, non_negative("smooth_l1_loss", "beta", beta)
    return _loss("smooth_l1_loss", paired_losses.smooth_l1, operands, (reduction, size_average, reduce))
