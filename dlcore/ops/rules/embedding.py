"""Looks up a vector for each index."""

from dlcore.compiler.op_graph import Check
from dlcore.errors import Error, IndexingError, UsageError
from dlcore.ir import build
from dlcore.ir.dtypes import BOOL, FLOATS, INT64
from dlcore.ir.formula import floor, is_finite, where
from dlcore.ir.graph import Value
from dlcore.ir.primitives import Gather, ScatterAdd
from dlcore.ops.rules import Result, expect, expect_floats
from dlcore.ops.rules.indexing import range_check


def whole_numbers(
    x: Value, name: str, allowed: range, error: type[Error], message: str
) -> tuple[Value, list[Check]]:
    """Casts `x` to int64, and checks that it is `allowed`. Whole floats pass: models get bytes as floats."""
    expect(x.dtype != BOOL, f"integer {name}", BOOL)
    numbers, checks = build.cast(x, INT64), []
    if x.dtype in FLOATS:
        is_broken = build.elementwise(lambda x: (x != floor(x)) | ~is_finite(x), x)
        complaint = f"expected integer {name}, got {x.dtype} values that are not whole numbers"
        checks.append(range_check(build.full(x.shape, 0, INT64), is_broken, UsageError, complaint))
    bounds = (build.scalar(bound, INT64) for bound in (allowed.start, allowed.stop))
    is_outside = build.elementwise(lambda n, start, stop: (n < start) | (n >= stop), numbers, *bounds)
    return numbers, [*checks, range_check(numbers, is_outside, error, message)]


def embedding(indices: Value, weight: Value, padding_idx: int | None) -> Result:
    expect(weight.ndim == 2, "a weight of shape (num_embeddings, embedding_dim)", weight.shape)
    expect_floats(weight=weight)
    rows, width = weight.shape
    fits = padding_idx is None or -rows <= padding_idx < rows
    expect(fits, f"a padding_idx from {-rows} to {rows - 1}", padding_idx)
    message = f"expected indices from 0 to {rows - 1} for {rows} embeddings, got index {{}}"
    flat = build.reshape(indices, (indices.size,))
    flat, checks = whole_numbers(flat, "indices", range(rows), IndexingError, message)
    vectors = Gather()(weight, flat)

    def backward(grad: Value) -> list[Value | None]:
        targets = flat
        if padding_idx is not None:  # An index out of range adds nothing.
            padding = build.scalar(padding_idx % rows, INT64)
            targets = build.elementwise(
                lambda index, padding: where(index == padding, -1, index), flat, padding
            )
        return [None, ScatterAdd(rows)(build.reshape(grad, vectors.shape), targets)]

    return Result(build.reshape(vectors, (*indices.shape, width)), backward, checks=checks)
