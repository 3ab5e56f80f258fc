"""The layers' computations as functions, with the signatures of `torch.nn.functional`."""

# ruff: noqa: F401  (the other families of functions are gathered here)

from dlcore.compiler.finite_check import StateName
from dlcore.context import context
from dlcore.nn.activation import *  # noqa: F403
from dlcore.nn.arguments import check, fraction, non_negative
from dlcore.nn.attention import scaled_dot_product_attention
from dlcore.nn.dropout import dropout, dropout1d, dropout2d
from dlcore.nn.embedding import embedding
from dlcore.nn.encoding import one_hot, pad
from dlcore.nn.loss_functions import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    nll_loss,
    perceptron_loss,
    smooth_l1_loss,
)
from dlcore.nn.sample_norms import group_norm, layer_norm
from dlcore.nn.spatial_functions import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    conv1d,
    conv2d,
    conv3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from dlcore.ops.core import apply
from dlcore.ops.rules import linalg, normalization
from dlcore.ops.tensor import Tensor


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None and isinstance(weight, Tensor) and weight.ndim == 1:
        return linear(input, weight.unsqueeze(0)).squeeze(-1)
    return apply(linalg.linear, (input, weight, bias))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """In training, also updates the running statistics. `momentum=None` averages over all counted batches."""
    can_average = running_mean is None or num_batches_tracked is not None
    check("batch_norm", "momentum", momentum, momentum is not None or can_average, "a number")
    rate = -1.0 if momentum is None else fraction("batch_norm", "momentum", momentum)
    numbers = rate, non_negative("batch_norm", "eps", eps)
    operands = (input, running_mean, running_var, weight, bias, *numbers, num_batches_tracked)
    result = apply(normalization.batch_norm, operands, (training,))
    if type(result) is not list:
        return result
    states = [state for state in (running_mean, running_var, num_batches_tracked) if state is not None]
    for state, new in zip(states, result[1:], strict=True):
        state._store(new._storage)
    if (tracer := context.tracer) is not None:
        tracer.must_be_finite |= {s._holder(): StateName(s) for s in states if s is not num_batches_tracked}
    return result[0]
