"""The part of `functional` that works on sequences: embedding, and convolution and pooling along one axis."""

from typing import Any

import numpy as np

from dlcore.nn.arguments import check, conv_padding, whole
from dlcore.ops.core import apply
from dlcore.ops.rules import embedding as lookup
from dlcore.ops.rules import signals
from dlcore.ops.tensor import Tensor

type Length = int | tuple[int, ...] | list[int]


def single(owner: str, name: str, value: Any, least: int = 1) -> int:
    """A whole number, given alone or in a tuple of one."""
    return whole(
        owner, name, value[0] if isinstance(value, tuple | list) and len(value) == 1 else value, least
    )


def signal_padding(owner: str, padding: Any) -> Any:
    return conv_padding(owner, padding) if isinstance(padding, str) else single(owner, "padding", padding, 0)


def signal_window(owner: str, kernel_size: Length, stride: Length | None, padding: Length) -> tuple[int, ...]:
    """The three as numbers. The stride is the kernel's size unless it is given."""
    kernel, pad = single(owner, "kernel_size", kernel_size), single(owner, "padding", padding, 0)
    check(owner, "padding", padding, 2 * pad <= kernel, "at most half the kernel size")
    return kernel, kernel if stride is None else single(owner, "stride", stride), pad


def check_embedding(
    owner: str, padding_idx: Any, max_norm: Any, scale_grad_by_freq: bool, sparse: bool
) -> None:
    is_index = isinstance(padding_idx, int | np.integer | None) and not isinstance(padding_idx, bool)
    check(owner, "padding_idx", padding_idx, is_index, "an integer or None")
    check(owner, "max_norm", max_norm, max_norm is None, "None, since renormalising is not supported")
    check(owner, "scale_grad_by_freq", scale_grad_by_freq, not scale_grad_by_freq, "False")
    check(owner, "sparse", sparse, not sparse, "False, since gradients are dense")


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of `weight` for each index. Row `padding_idx` gets no gradient."""
    check_embedding("embedding", padding_idx, max_norm, scale_grad_by_freq, sparse)
    return apply(lookup.embedding, (input, weight), (padding_idx,))


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Length = 1,
    padding: Length | str = 0,
    dilation: Length = 1,
    groups: int = 1,
) -> Tensor:
    steps = single("conv1d", "stride", stride), signal_padding("conv1d", padding)
    settings = (*steps, single("conv1d", "dilation", dilation), whole("conv1d", "groups", groups))
    return apply(signals.conv1d, (input, weight, bias), settings)


def max_pool1d(
    input: Tensor,
    kernel_size: Length,
    stride: Length | None = None,
    padding: Length = 0,
    dilation: Length = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window = signal_window("max_pool1d", kernel_size, stride, padding)
    settings = (*window, single("max_pool1d", "dilation", dilation), ceil_mode, return_indices)
    result = apply(signals.max_pool1d, (input,), settings)
    return tuple(result) if return_indices else result


def avg_pool1d(
    input: Tensor,
    kernel_size: Length,
    stride: Length | None = None,
    padding: Length = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    window = signal_window("avg_pool1d", kernel_size, stride, padding)
    return apply(signals.avg_pool1d, (input,), (*window, ceil_mode, count_include_pad))


def adaptive_max_pool1d(input: Tensor, output_size: Length, return_indices: bool = False) -> Any:
    size = single("adaptive_max_pool1d", "output_size", output_size)
    result = apply(signals.adaptive_max_pool1d, (input,), (size, return_indices))
    return tuple(result) if return_indices else result


def adaptive_avg_pool1d(input: Tensor, output_size: Length) -> Tensor:
    size = single("adaptive_avg_pool1d", "output_size", output_size)
    return apply(signals.adaptive_avg_pool1d, (input,), (size,))
