"""The layers' computations as functions, with the signatures of `torch.nn.functional`."""

# ruff: noqa: F401  (the other families of functions are gathered here)

from typing import Any

from dlcore.nn.arguments import check, conv_padding, fraction, non_negative, pair, whole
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
from dlcore.nn.sequence_functions import (
    adaptive_avg_pool1d,
    adaptive_max_pool1d,
    avg_pool1d,
    conv1d,
    embedding,
    max_pool1d,
)
from dlcore.ops import random
from dlcore.ops.core import apply
from dlcore.ops.rules import (
    convolution,
    draws,
    normalization,
    pointwise,
    pooling,
    products,
    reductions,
)
from dlcore.ops.tensor import Tensor

Size = int | tuple[int, ...] | list[int]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply(products.linear, (input, weight, bias))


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
    kernel, pad = pair(owner, "kernel_size", kernel_size), pair(owner, "padding", padding, 0)
    fits = 2 * pad[0] <= kernel[0] and 2 * pad[1] <= kernel[1]
    check(owner, "padding", padding, fits, "at most half the kernel size")
    return kernel, kernel if stride is None else pair(owner, "stride", stride), pad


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
    return result[0]


def _result(input: Tensor, output: Tensor, inplace: bool) -> Tensor:
    """In place, `input` takes the new value. The tensor that a view came from keeps its own."""
    if not inplace or not isinstance(input, Tensor):
        return output
    if input._base is not None and input._base[1] is None:
        input._base = None
    return input._write(output)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
    p = fraction("dropout", "p", p)
    if not training:
        return input
    draw = random.next_draw()  # Also when `p` is 0, so that other layers' masks do not depend on it.
    if not p:
        return input
    return _result(input, apply(draws.dropout, (*draw, input, p, 1 / (1 - p) if p < 1 else 0.0)), inplace)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _result(input, apply(pointwise.relu, (input,)), inplace)


def sigmoid(input: Tensor) -> Tensor:
    return apply(pointwise.sigmoid, (input,))


def tanh(input: Tensor) -> Tensor:
    return apply(pointwise.tanh, (input,))


def _softmax(input: Tensor, dim: int | None, log: bool) -> Tensor:
    if dim is None:  # PyTorch's choice.
        dim = 0 if input.ndim in (0, 1, 3) else 1
    return apply(reductions.softmax, (input,), (dim, log))


def softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return _softmax(input, dim, False)


def log_softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return _softmax(input, dim, True)
