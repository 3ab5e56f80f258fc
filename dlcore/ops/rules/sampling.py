"""Operations that draw random numbers. Their first three operands say which draw: see `ir.philox`."""

from math import pi, prod

from dlcore.context import context
from dlcore.ir import build, casts
from dlcore.ir import formula as f
from dlcore.ir.graph import Value, check_size
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Random, Slice
from dlcore.ops.rules import Result, expect_floats


def draw(shape: Shape, seed: Value, step: Value, ordinal: Value) -> Value:
    """Floats in [0, 1), with the samples along dimension 0. Every rule draws through this.

    A sample gets the same ones whichever rank has it.
    """
    share = context.shard
    if share is None or not share.samples or not shape or shape[0] % share.samples:
        return Random(shape)(seed, step, ordinal)
    each = prod(shape) // share.samples
    check_size((sum(share.counts), each))
    return Random(shape, share.first * each)(seed, step, ordinal)


def uniform(seed: Value, step: Value, ordinal: Value, like: Value, middle: Value, width: Value) -> Result:
    expect_floats(tensor=like)
    # For a range centred on zero this rounds once, so it is the same with or without a fused multiply-add.
    draws = draw(like.shape, seed, step, ordinal)
    narrow = like.producer.inputs[0].dtype if like.producer and casts.is_widening(like.producer) else None

    def scaled(u: f.Expr, middle: f.Expr, width: f.Expr) -> f.Expr:
        x = (u - 0.5) * width + middle
        if narrow is None:
            return x
        # As in PyTorch, a draw that rounds up to the end of the range goes to its start.
        return f.where(x.to(narrow) == (middle + width / 2).to(narrow), middle - width / 2, x)

    return Result(build.elementwise(scaled, draws, middle, width))


def normal(seed: Value, step: Value, ordinal: Value, like: Value, mean: Value, std: Value) -> Result:
    """Box and Muller's transform of two uniform draws an element."""
    expect_floats(tensor=like)
    shape, size = like.shape, like.size
    pairs = draw((size, 2), seed, step, ordinal)
    u, v = (build.view(Slice((0, column), (1, 1), (size, 1))(pairs), shape) for column in range(2))

    def transform(u: f.Expr, v: f.Expr, mean: f.Expr, std: f.Expr) -> f.Expr:
        return f.sqrt(-2 * f.log(1 - u)) * f.cos(2 * pi * v) * std + mean

    return Result(build.elementwise(transform, u, v, mean, std))


def dropout(seed: Value, step: Value, ordinal: Value, x: Value, p: Value, scale: Value) -> Result:
    expect_floats(input=x)
    keep = build.elementwise(lambda u, p: u >= p.to(u.dtype), draw(x.shape, seed, step, ordinal), p)

    def masked(values: Value) -> Value:
        # A product, not a choice, so that dropping a NaN does not hide it.
        return build.elementwise(lambda x, keep, scale: x * f.where(keep, scale, 0.0), values, keep, scale)

    return Result(masked(x), lambda grad: [None, None, None, masked(grad)])
