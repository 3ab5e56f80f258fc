"""Functions of `nn.functional` that lay values out anew: padding, and one-hot rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.dtypes import BOOL, FLOATS, INT64
from dlcore.ir.graph import Value, check_size
from dlcore.ir.layout import Shape
from dlcore.nn.arguments import check, integer, is_number, whole
from dlcore.ops.core import apply
from dlcore.ops.rules import Result, expect, indexing
from dlcore.ops.rules.losses import bad_label_message
from dlcore.ops.tensor import Tensor

# NumPy's name for each mode, and by how much its widest padding exceeds the size that is padded.
_COPYING_MODES: dict[str, tuple[Any, float]] = {
    "reflect": ("reflect", -1),
    "replicate": ("edge", float("inf")),
    "circular": ("wrap", 0),
}


def _surrounded(x: Value, value: Value, starts: Shape, shape: Shape) -> Result:
    ground = build.elementwise(lambda value: value.to(x.dtype), value, shape=shape)
    output, backward, *_ = indexing.put_slice(ground, x, starts, (1,) * x.ndim, x.shape, x.shape)
    assert backward is not None
    return Result(output, lambda grad: backward(grad)[1:])


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` has the cells to add before and after the last dimension, then the one before it, and so on.

    A negative number removes cells. `mode` is "constant", "reflect", "replicate" or "circular".
    """
    modes = ("constant", *_COPYING_MODES)
    check("pad", "mode", mode, mode in modes, f"one of {', '.join(modes)}")
    usable = is_number(value) and (mode == "constant" or not value)
    check("pad", "value", value, value is None or usable, 'a number, and only for the mode "constant"')
    fits = isinstance(pad, tuple | list) and len(pad) % 2 == 0 and len(pad) <= 2 * input.ndim
    check("pad", "pad", pad, fits, f"two numbers for each of at most {input.ndim} dimensions")
    cells = [integer("pad", "each number in pad", n) for n in pad] + [0] * (2 * input.ndim - len(pad))
    sides = list(zip(input.shape, cells[-2::-2], cells[::-2], strict=True))
    fits = all(size + min(before, 0) + min(after, 0) >= 0 for size, before, after in sides)
    check("pad", "pad", pad, fits, f"numbers that remove no more than the shape {input.shape} has")
    check_size(tuple(map(sum, sides)))
    if mode != "constant":
        return _pad_by_copying(input, sides, mode) if any(cells) else input.clone()
    kept = input[tuple(slice(max(-before, 0), size + min(after, 0)) for size, before, after in sides)]
    settings = tuple(max(before, 0) for _, before, _ in sides), tuple(map(sum, sides))
    return apply(_surrounded, (kept, kept._cast_value(value or 0)), settings)


def _pad_by_copying(input: Tensor, sides: list[tuple[int, int, int]], mode: str) -> Tensor:
    how, excess = _COPYING_MODES[mode]
    for axis, (size, before, after) in enumerate(sides):
        if before or after:
            places = np.arange(size)
            if mode == "circular":  # It wraps what is left after cropping, while the others crop last.
                places = places[max(-before, 0) : size + min(after, 0)]
                before, after = max(before, 0), max(after, 0)
            fits = len(places) and max(before, after) <= len(places) + excess
            expected = f"within what {len(places)} cells give in the mode {mode}"
            check("pad", "pad", sides[axis][1:], fits, expected)
            sources = np.pad(places, (max(before, 0), max(after, 0)), how)
            input = input[(*[slice(None)] * axis, sources[max(-before, 0) : len(sources) + min(after, 0)])]
    return input


def _one_hot(labels: Value, classes: int) -> Result:
    expect(labels.dtype not in (BOOL, *FLOATS), "integer labels", labels.dtype)
    check_size((max(labels.size, 1), classes))
    is_bad = build.elementwise(
        lambda label, n: (label < 0) | (label >= n), labels, build.scalar(classes, INT64)
    )
    column, positions = build.reshape(labels, (*labels.shape, 1)), build.positions((classes,), 0)
    rows = build.elementwise(lambda label, here: (label == here).to(INT64), column, positions)
    return Result(rows, checks=[indexing.range_check(labels, is_bad, UsageError, bad_label_message(classes))])


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Adds a last dimension that has a 1 at each label. By default, the largest label is the last class."""
    if num_classes == -1:
        num_classes = max(int(tensor.max()), 0) + 1
    return apply(_one_hot, (tensor,), (whole("one_hot", "num_classes", num_classes),))
