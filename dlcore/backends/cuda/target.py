"""What lowering and the runtime both know of a GPU: its capability, launch grids and library calls."""

from typing import Literal, NamedTuple

from dlcore.ir.windows import ConvShape

Version = tuple[int, int]

# The first compute capability with tensor cores for tf32 and bfloat16. Older GPUs train in float32.
TENSOR_CORE_CAPABILITY = (8, 0)


class Grid(NamedTuple):
    """The launch grid of a cooperative kernel: `blocks` thread blocks, each of shape `block`."""

    blocks: int
    block: tuple[int, int, int]


class Matrix(NamedTuple):
    """The strides and offset of a batch of row-major matrices in an array, in elements."""

    row_stride: int
    stack_stride: int
    offset: int = 0
    transposed: bool = False


class Gemm(NamedTuple):
    """A batched GEMM: `stack` times (rows, k) @ (k, columns), into or added to `c`. No size is 0.

    `a` and `b` hold bfloat16 if that is the precision, and `c` if it `is_narrow`. The rest is float32.
    """

    stack: int
    rows: int
    k: int
    columns: int
    a: Matrix
    b: Matrix
    c: Matrix
    accumulate: bool = False
    precision: str = "float32"
    is_narrow: bool = False


class CudnnConvPass(NamedTuple):
    """One pass of a convolution, on channels-last arrays that all have one `dtype`. No size is 0.

    `result` names what it computes from the other two: the output "y", or the gradient of the input "x" or
    of the weights "w". Sums are float32, and float32 factors may be rounded to tf32.
    """

    conv: ConvShape
    result: Literal["x", "w", "y"]
    dtype: str


class CudnnEngine(NamedTuple):
    """The way in which cuDNN computes a pass. `name` gives cuDNN's version, and the engine with its knobs."""

    conv_pass: CudnnConvPass
    name: str
    workspace_bytes: int
