"""Convolution and pooling along one axis: a signal is an image that is one cell high."""

from collections.abc import Callable

from dlcore.ir import build
from dlcore.ir.graph import Value
from dlcore.ops.rules import Result, convolution, expect, pooling


def _as_row(x: Value) -> Value:
    return build.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _as_signal(x: Value) -> Value:
    return build.reshape(x, (*x.shape[:-2], x.shape[-1]))


def _check(x: Value, kernel: int = 1, dilation: int = 1, spare: int = 0) -> None:
    """A window may overhang the signal by `spare` cells."""
    expect(x.ndim in (2, 3) and all(x.shape[-2:]), "an input of shape (N, C, L)", f"shape {x.shape}")
    least = (kernel - 1) * dilation + 1 - spare
    expect(x.shape[-1] >= least, f"an input of length at least {least}", f"shape {x.shape}")


def _on_signals(result: Result) -> Result:
    def backward(grad: Value) -> list[Value | None]:
        assert result.backward
        return [_as_signal(g) if g and g.ndim > 1 else g for g in result.backward(_as_row(grad))]

    return Result(_as_signal(result.output), backward, list(map(_as_signal, result.extras)))


def conv1d(
    x: Value, weight: Value, bias: Value | None, stride: int, padding: int | str, dilation: int, groups: int
) -> Result:
    expect(weight.ndim == 3 and weight.size, "a weight of shape (out, in / groups, length)", weight.shape)
    if padding == "same":
        _check(x)
    else:
        _check(x, weight.shape[2], dilation, 0 if isinstance(padding, str) else 2 * padding)
    channels = weight.shape[1] * groups
    expect(x.shape[-2] == channels, f"an input of shape (N, {channels}, L)", f"shape {x.shape}")
    settings = (1, stride), padding if isinstance(padding, str) else (0, padding), (1, dilation), groups
    return _on_signals(convolution.conv2d(_as_row(x), _as_row(weight), bias, *settings))


def max_pool1d(
    x: Value, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool, with_indices: bool
) -> Result:
    _check(x, kernel, dilation, 2 * padding + ceil_mode * (stride - 1))
    window = (1, kernel), (1, stride), (0, padding), (1, dilation)
    return _on_signals(pooling.max_pool2d(_as_row(x), *window, ceil_mode, with_indices))


def avg_pool1d(
    x: Value, kernel: int, stride: int, padding: int, ceil_mode: bool, count_padding: bool
) -> Result:
    _check(x, kernel, 1, 2 * padding + ceil_mode * (stride - 1))
    window = (1, kernel), (1, stride), (0, padding)
    return _on_signals(pooling.avg_pool2d(_as_row(x), *window, ceil_mode, count_padding, None))


def _adaptive(rule: Callable[..., Result]) -> Callable[..., Result]:
    def on_signals(x: Value, size: int, *settings: bool) -> Result:
        _check(x)
        return _on_signals(rule(_as_row(x), (1, size), *settings))

    return on_signals


adaptive_max_pool1d = _adaptive(pooling.adaptive_max_pool2d)
adaptive_avg_pool1d = _adaptive(pooling.adaptive_avg_pool2d)
