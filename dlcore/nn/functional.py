"""The layers' computations as functions, with the signatures of `torch.nn.functional`."""

# ruff: noqa: F401  (the other families of functions are gathered here)

from typing import Any

from dlcore.compiler.finite_check import StateName
from dlcore.context import context
from dlcore.nn.activation import *  # noqa: F403
from dlcore.nn.arguments import check, conv_padding, fraction, non_negative, pair, whole
from dlcore.nn.attention import scaled_dot_product_attention
from dlcore.nn.dropout import dropout, dropout1d, dropout2d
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
from dlcore.nn.sequence_functions import (
    adaptive_avg_pool1d,
    adaptive_max_pool1d,
    avg_pool1d,
    conv1d,
    embedding,
    max_pool1d,
)
from dlcore.ops.core import apply
from dlcore.ops.rules import convolution, linalg, normalization, pooling
from dlcore.ops.tensor import Tensor

type Size = int | tuple[int, ...] | list[int]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None and isinstance(weight, Tensor) and weight.ndim == 1:
        return linear(input, weight.unsqueeze(0)).squeeze(-1)
    return apply(linalg.linear, (input, weight, bias))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """With `padding="same"` the output has `ceil(size / stride)` cells, and spare padding goes at the end."""
    settings = (
        pair("conv2d", "stride", stride),
        conv_padding("conv2d", padding),
        pair("conv2d", "dilation", dilation),
        whole("conv2d", "groups", groups),
    )
    return apply(convolution.conv2d, (input, weight, bias), settings)


def pool_window(owner: str, kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Any, ...]:
    """The three as pairs. The stride is the kernel's size unless it is given."""
    kernel, cells = pair(owner, "kernel_size", kernel_size), pair(owner, "padding", padding, 0)
    fits = 2 * cells[0] <= kernel[0] and 2 * cells[1] <= kernel[1]
    check(owner, "padding", padding, fits, "at most half the kernel size")
    return kernel, kernel if stride is None else pair(owner, "stride", stride), cells


def _with_indices(result: Any) -> Any:
    return tuple(result) if isinstance(result, list) else result


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window = pool_window("max_pool2d", kernel_size, stride, padding)
    settings = (*window, pair("max_pool2d", "dilation", dilation), ceil_mode, return_indices)
    return _with_indices(apply(pooling.max_pool2d, (input,), settings))


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    divisor = None if divisor_override is None else whole("avg_pool2d", "divisor_override", divisor_override)
    settings = (
        *pool_window("avg_pool2d", kernel_size, stride, padding),
        ceil_mode,
        count_include_pad,
        divisor,
    )
    return apply(pooling.avg_pool2d, (input,), settings)


def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    sizes = pair("adaptive_max_pool2d", "output_size", output_size, allow_none=True)
    return _with_indices(apply(pooling.adaptive_max_pool2d, (input,), (sizes, return_indices)))


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    sizes = pair("adaptive_avg_pool2d", "output_size", output_size, allow_none=True)
    return apply(pooling.adaptive_avg_pool2d, (input,), (sizes,))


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
