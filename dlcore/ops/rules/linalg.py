"""Matrix products."""

from math import prod

from dlcore.ir import build
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import MatMul
from dlcore.ops.rules import Result, expect, expect_floats


def linear(x: Value, weight: Value, bias: Value | None) -> Result:
    expect(weight.ndim == 2, "a weight of shape (out_features, in_features)", weight.shape)
    outputs, inputs = weight.shape
    expect(
        x.shape[-1:] == (inputs,),
        f"an input with {inputs} features in its last dimension",
        f"shape {x.shape}",
    )
    expect_floats(input=x, weight=weight, bias=bias)
    rows = build.reshape(x, (prod(x.shape[:-1]), inputs))
    y = build.reshape(MatMul(transpose_b=True)(rows, weight), (*x.shape[:-1], outputs))
    if bias is not None:  # In the result's own shape, so that it fuses with what follows.
        expect(bias.shape == (outputs,), f"a bias of shape ({outputs},)", bias.shape)
        y = build.elementwise(lambda y, bias: y + bias, y, bias)

    def backward(grad: Value) -> list[Value]:
        """Sums the bias's gradient last, unlike the derived one, so that a GPU can merge that launch."""
        grad_rows = build.reshape(grad, (rows.shape[0], outputs))
        x_grad = build.reshape(MatMul()(grad_rows, weight), x.shape)
        return [x_grad, MatMul(transpose_a=True)(grad_rows, rows), build.sum_to(grad, (outputs,))]

    return Result(y, backward)


def matmul(a: Value, b: Value) -> Result:
    """Multiplies as `numpy.matmul` does: a vector counts as a row or a column, and stacks broadcast."""
    expect(b is not None, "a tensor to multiply by", None)
    got = f"shapes {a.shape} and {b.shape}"
    expect(a.shape and b.shape, "two tensors with at least one dimension each", got)
    expect_floats(**{"left operand": a, "right operand": b})
    a_shape = a.shape if a.ndim > 1 else (1, *a.shape)
    b_shape = b.shape if b.ndim > 1 else (*b.shape, 1)
    expect(a_shape[-1] == b_shape[-2], "as many columns on the left as rows on the right", got)
    stack = build.broadcast_shape(a_shape[:-2], b_shape[:-2])

    def stacked(x: Value, shape: Shape) -> Value:
        whole = build.expand(build.reshape(x, shape), stack + shape[-2:])
        return build.reshape(whole, (prod(stack), *shape[-2:]))

    if len(b_shape) == 2:  # One tall product beats a stack of small ones.
        product = MatMul()(build.reshape(a, (prod(a_shape[:-1]), a_shape[-1])), build.view(b, b_shape))
    else:
        product = MatMul()(stacked(a, a_shape), stacked(b, b_shape))
    return Result(build.reshape(product, stack + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())))
