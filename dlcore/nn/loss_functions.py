"""The losses of `nn.functional`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from dlcore.nn.arguments import check, fraction, integer, non_negative, positive, reduction_of
from dlcore.ops.autograd import Node
from dlcore.ops.core import apply
from dlcore.ops.functions import as_tensor
from dlcore.ops.rules import losses, paired_losses
from dlcore.ops.tensor import Tensor

USUALLY_IGNORED = -100

# What a classification loss takes its input for. Logits and probabilities are yes-or-no decisions.
ScoreKind = Literal["classes", "logits", "probabilities"]
_SCORE_KINDS: dict[Any, ScoreKind] = {
    losses.cross_entropy: "classes",
    losses.nll: "classes",
    losses.perceptron: "classes",
    paired_losses.binary_cross_entropy_with_logits: "logits",
    paired_losses.perceptron: "logits",
    paired_losses.binary_cross_entropy: "probabilities",
}


class LossCall(NamedTuple):
    """One call of a loss in this file, with its tensors as they were at that moment."""

    kind: ScoreKind | None  # None for a regression loss
    input: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    result: Tensor

    @property
    def has_labels(self) -> bool:
        """Whether the target holds class indices."""
        return self.kind == "classes" and self.target.dtype.kind != "f"


_observer: ContextVar[tuple[list[LossCall], bool] | None] = ContextVar("loss_observer", default=None)


@contextmanager
def observing_losses(is_training: bool) -> Iterator[list[LossCall]]:
    """Lists the losses that this thread calls meanwhile, so that a trainer can weight and score them.

    Outside training each result starts an autograd graph, which shows how the results are combined.
    """
    calls: list[LossCall] = []
    token = _observer.set((calls, is_training))
    try:
        yield calls
    finally:
        _observer.reset(token)


def _loss(owner: str, rule: Any, operands: tuple[Any, ...], how: tuple[Any, ...], *settings: Any) -> Tensor:
    """`operands` begin with the input and the target, and `how` is (reduction, size_average, reduce)."""
    check(owner, "target", operands[1], operands[1] is not None, "a tensor")
    for factor in operands[2:]:
        is_trained = isinstance(factor, Tensor) and factor.requires_grad
        check(owner, "requires_grad of a weight", True, not is_trained, "False, since it gets no gradient")
    reduction = reduction_of(owner, *how)
    result = apply(rule, operands, (*settings, reduction))
    if (observer := _observer.get()) is not None:
        calls, is_training = observer
        if not is_training and reduction != "none" and result._node is None:
            result = Tensor(result._storage, Node(None, [], [], [], None))
        input, target, weight = (_snapshot(x) for x in [*operands, None][:3])
        ignored = settings[0] if settings else USUALLY_IGNORED
        calls.append(
            LossCall(_SCORE_KINDS.get(rule), input, target, weight, ignored, reduction, _snapshot(result))
        )
    return result


def _snapshot(x: Any) -> Any:
    """A tensor that later in-place operations on `x` leave alone."""
    x = x if x is None else as_tensor(x)
    return x if x is None else Tensor(x._storage, x._node)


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
