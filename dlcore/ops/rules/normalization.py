"""Batch normalisation, and standardising by fixed statistics."""

from collections.abc import Sequence
from math import prod

import numpy as np

from dlcore.context import context
from dlcore.ir import build
from dlcore.ir.formula import Expr, sqrt, where
from dlcore.ir.graph import Op, Value
from dlcore.ir.primitives import Moments, Pad, Slice, reduced
from dlcore.ops.rules import Result, expect, expect_floats
from dlcore.ops.shard import Shard, if_counted, summed_over_ranks


def _moments(x: Value) -> Sequence[Value]:
    """Returns each channel's mean and biased variance, with the rank of `x`."""
    images = x if x.ndim in (2, 4) else build.reshape(x, (*x.shape[:2], 1, prod(x.shape[2:])))
    return [build.view(v, reduced(x.shape, (0, *range(2, x.ndim)))) for v in Op(Moments(), [images]).outputs]


def _per_channel(values: Value | None, x: Value, default: float = 0.0) -> Value:
    if values is None:
        return build.scalar(default, x.dtype)
    expected = f"an input with {values.size} channels in dimension 1"
    expect(values.ndim == 1 and x.shape[1:2] == values.shape, expected, f"shape {x.shape}")
    return build.view(values, tuple(size if axis == 1 else 1 for axis, size in enumerate(x.shape)))


def _scales(variance: Expr, eps: Expr, weight: Expr) -> tuple[Expr, Expr]:
    inv_std = 1.0 / sqrt(variance + eps)
    return inv_std, weight * inv_std


def _running(
    old_mean: Expr, old_variance: Expr, mean: Expr, variance: Expr, count: Expr, rate: Expr
) -> tuple[Expr, Expr]:
    unbiased = variance * count / (count - 1)
    return old_mean * (1 - rate) + mean * rate, old_variance * (1 - rate) + unbiased * rate


def _of_whole_batch(mean: Value, variance: Value, shard: Shard) -> tuple[Value, Value]:
    """Combines the moments of all ranks. Each fills one row of a table, which one all-reduce shares."""
    table, start = (len(shard.counts), mean.size), (shard.rank, 0)
    rows = (Pad(start, (1, 1), table)(build.view(own, (1, mean.size))) for own in (mean, variance))
    means, variances = summed_over_ranks(*rows)
    parts = build.constant(np.array(shard.counts, mean.dtype)[:, None] / sum(shard.counts))
    # From the first rank's mean, so that a large one costs no digits.
    first = Slice((0, 0), (1, 1), (1, mean.size))(means)
    (shift,) = build.elementwise_multi(
        lambda m, first, part: (m - first) * part, means, first, parts, sum_axes=(0,)
    )
    middle = build.elementwise(lambda first, shift: first + shift, first, shift)
    (spread,) = build.elementwise_multi(
        lambda m, v, middle, part: (v + (m - middle) * (m - middle)) * part,
        *(means, variances, middle, parts),
        sum_axes=(0,),
    )
    return build.view(middle, mean.shape), build.view(spread, mean.shape)


def batch_norm(
    x: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None,
    bias: Value | None,
    momentum: Value,
    eps: Value,
    batches: Value | None,
    training: bool,
) -> Result:
    """Normalises each channel. In training, the extras are the new running statistics and count of `batches`.

    A negative momentum asks for the plain average over all batches.
    """
    expect(x.ndim >= 2, "an input of shape (N, C, ...)", f"shape {x.shape}")
    expect_floats(input=x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    tracked = running_mean is not None and running_var is not None
    expect(tracked or (training and running_mean is running_var), "running_mean and running_var", None)
    axes, channels = (0, *range(2, x.ndim)), x.shape[1:2]
    gain, shift = _per_channel(weight, x, 1.0), _per_channel(bias, x)
    mean, variance = _per_channel(running_mean, x), _per_channel(running_var, x)
    values, shard, extras = x.size // max(x.shape[1], 1), context.shard if training else None, []
    if shard is not None:
        values = values * sum(shard.counts) // max(shard.samples, 1)
    count = build.scalar(values, x.dtype)
    if training:
        expect(values > 1, "more than one value per channel in training", f"shape {x.shape}")
        old, (mean, variance) = (mean, variance), _moments(x)
        if shard is not None:
            mean, variance = _of_whole_batch(mean, variance, shard)
        if batches is not None:
            batches = build.elementwise(lambda n: n + 1, batches)
            momentum = build.elementwise(lambda m, n: where(m < 0, 1 / n.to(m.dtype), m), momentum, batches)
        if tracked:
            extras = [
                build.view(v, channels)
                for v in build.elementwise_multi(_running, *old, mean, variance, count, momentum)
            ]
            extras += [] if batches is None else [batches]
    inv_std, scale = build.elementwise_multi(_scales, variance, eps, gain, shape=reduced(x.shape, axes))
    y = build.elementwise(lambda x, mean, scale, shift: (x - mean) * scale + shift, x, mean, scale, shift)

    def backward(grad: Value) -> list[Value | None]:
        total, moment = build.elementwise_multi(
            lambda g, x, mean: (g, g * (x - mean)), grad, x, mean, sum_axes=axes
        )
        # The parameters' gradients stay this rank's own: all of those are added up later.
        of_batch = (total, moment) if shard is None else summed_over_ranks(total, moment)
        gain_grad, offset, factor = build.elementwise_multi(
            lambda own, total, moment, r, n: (own * r, total / n, moment * r * r / n),
            *(moment, *of_batch, inv_std, count),
        )
        if training:
            x_grad = build.elementwise(
                lambda g, x, mean, offset, factor, scale: (g - offset - (x - mean) * factor) * scale,
                *(grad, x, mean, offset, factor, if_counted(scale)),
            )
        else:
            x_grad = build.elementwise(lambda g, scale: g * scale, grad, scale)
        parameter_grads = build.view(gain_grad, channels), build.view(total, channels)
        return [x_grad, None, None, *parameter_grads]

    return Result(y, backward, extras)


def standardize(x: Value, mean: Value, std: Value) -> Result:
    """Computes `(x - mean) / std` for any dtype. A single mean and std serve all channels."""
    if mean.size == 1 and x.shape:
        mean, std = build.view(mean, ()), build.view(std, ())
    else:
        mean, std = _per_channel(mean, x), _per_channel(std, x)
    return Result(
        build.elementwise(lambda x, mean, std: (x - mean) / std, x, mean, std),
        lambda grad: [build.elementwise(lambda g, std: g / std, grad, std)],
    )
