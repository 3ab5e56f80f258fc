"""Matrix products, and what the algorithms of convolution share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.target import Gemm, Matrix
from dlcore.errors import DeviceError
from dlcore.ir.dtypes import BFLOAT16, ITEMSIZE
from dlcore.ir.graph import MAX_ELEMENTS, Op, Primitive, Spec, Value
from dlcore.ir.primitives import MatrixStrides
from dlcore.ir.windows import ConvShape

# A convolution takes its batch in chunks whose workspace has at most this many elements, or one image each.
WORKSPACE_ELEMENTS = 64 << 20
_MOST_KEPT_BYTES = 256 << 20  # of all the workspaces that last from a forward pass to the backward one


@dataclass(frozen=True)
class Algorithm(Primitive):
    """Computes `op`, a GEMM or a pass of convolution with no empty operand. Sums are float32."""

    op: Any
    precision: str
    dtype: str  # of the result

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.op.specs(*inputs)[0].shape, self.dtype)]

    def applied(self, a: Value, b: Value) -> Value:
        """Returns the result, with any operations that put weights in the algorithm's own form."""
        return self(a, b)

    def gemm(self, *sizes_and_matrices: Any, accumulate: bool = False) -> Gemm:
        gemm = Gemm(*sizes_and_matrices)
        return gemm._replace(
            accumulate=accumulate, precision=self.precision, is_narrow=self.dtype == BFLOAT16
        )


class CublasMatMul(Algorithm):
    """Runs a `MatMul` in cuBLAS."""


@schedule.register
def _multiply(how: CublasMatMul, plan: Plan, op: Op) -> None:
    """Plans the calls. cuBLAS takes one batch stride, so the shorter of two batch axes is unrolled."""
    (a, b), (c,) = op.inputs, op.outputs
    batch, m, k, n, *places = how.op.strides_for(a.shape, b.shape)
    sizes = (1, 1, *batch)[-2:]
    unrolled, batched = (0, 1) if sizes[0] <= sizes[1] else (1, 0)

    def located(place: MatrixStrides, call: int) -> Matrix:
        strides = (0, 0, *place.batch_strides)[-2:]
        offset = place.offset + call * strides[unrolled]
        return Matrix(place.row_stride, strides[batched], offset, place.transposed)

    for call in range(sizes[unrolled]):
        plan.gemm(how.gemm(sizes[batched], m, k, n, *(located(place, call) for place in places)), a, b, c)


def transposed(matrix: Matrix) -> Matrix:
    return matrix._replace(transposed=True)


def lanes_for(channels: int, dtype: str) -> int:
    """Returns as many channels as make a 16-byte load, or 1 if they do not divide evenly."""
    lanes = 16 // ITEMSIZE[dtype]
    return lanes if channels % lanes == 0 else 1


class Chunk(NamedTuple):
    first_image: int
    images: int


def chunks(conv: ConvShape, per_image: int) -> list[Chunk]:
    """Splits the batch to fit a workspace with `per_image` elements an image.

    The first chunk is the largest.
    """
    if per_image > MAX_ELEMENTS:
        raise DeviceError(
            f"on a GPU, convolving one image of shape {conv.input[1:]} takes a workspace of {per_image:,} "
            f"elements, and the limit is {MAX_ELEMENTS:,}: use smaller images"
        )
    most = max(1, WORKSPACE_ELEMENTS // per_image)
    return [Chunk(first, min(most, conv.batch - first)) for first in range(0, conv.batch, most)]


class Workspace:
    """Holds images laid out for cuBLAS, a chunk at a time.

    The weight gradient may reuse the forward pass's.
    """

    def __init__(self, plan: Plan, contents: Hashable, parts: list[Chunk], fresh: Slot) -> None:
        earlier = plan.workspaces.pop(contents, None)
        self.is_filled, self.slot = False, fresh
        if earlier is not None and plan.kept_bytes + earlier.nbytes <= _MOST_KEPT_BYTES:
            self.is_filled, self.slot = True, earlier
            plan.kept_bytes += earlier.nbytes
        elif len(parts) == 1:
            plan.workspaces[contents] = fresh
