"""Makes a large batch of colour images channels-last, in one pass with the formula that reads it."""

from math import prod

from dlcore.backends.cuda.kernel import file_source
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.printing import Printed, Stored
from dlcore.backends.cuda.lowering.sweeps import is_large
from dlcore.ir import layout
from dlcore.ir import primitives as p
from dlcore.ir.formula import Formula
from dlcore.ir.graph import Op, Value

_LANES = 8
_MOST_CHANNELS = 4  # A thread holds a pack of each.


def is_interleaving(op: Op) -> bool:
    shape = op.outputs[0].shape
    if not isinstance(op.primitive, p.Copy) or layout.is_row_major(shape):
        return False
    if not (is_large(shape) and shape[1] <= _MOST_CHANNELS and prod(shape[2:]) % _LANES == 0):
        return False
    move, *others = op.primitive.transfers([x.shape for x in op.inputs], shape)
    (from_planes,) = p.Reshape(shape).transfers([(prod(shape),)], shape)
    return not others and not move.source.offset and move.loops() == from_planes.loops()


def can_read_planes(reader: Op, images: Value) -> bool:
    """Whether `reader` is a formula with one result, whose other operands are the same at every pixel."""
    formula = reader.primitive
    if not isinstance(formula, p.Elementwise) or formula.sum_axes or formula.shape != images.shape:
        return False
    others = (x for x in reader.inputs if x is not images)
    return len(reader.outputs) == 1 and all(prod(x.shape[2:]) == 1 for x in others)


def interleave(plan: Plan, op: Op) -> None:
    """Plans the transpose. `op` is the copy itself, or a formula in which it is inlined."""
    (images,) = op.outputs
    batch, channels, pixels = shape = (*images.shape[:2], prod(images.shape[2:]))
    if isinstance(op.primitive, p.Elementwise):
        formula = op.primitive.formula
        inputs = [
            Stored(x.producer.inputs[0], shape)
            if x.producer and x in plan.inlined
            else Stored(x, x.shape[:3])
            for x in op.inputs
        ]
    else:
        formula, inputs = Formula.trace(lambda x: x, [images.dtype]), [Stored(op.inputs[0], shape)]
    printed = Printed(formula, shape, _LANES, inputs, is_sized=True)
    source = file_source("interleave.cu", images.dtype, LANES=_LANES, CHANNELS=channels, PIXELS=pixels)
    body = f"{printed.setup}\ninterleave(i, &out0[0], {printed.function});"
    kernel = printed.kernel("interleave", source, printed.outputs, body)
    plan.launch(kernel, batch * pixels // _LANES, **printed.arguments_with([images]))
