"""Matrix products."""

from collections.abc import Hashable
from dataclasses import dataclass

from dlcore.backends.cpu.lowering import gemm
from dlcore.backends.cpu.lowering.gemm import ROW_BLOCK, Algorithm, Gemm, MatrixA, MatrixB, MatrixC, evenly
from dlcore.backends.cpu.lowering.jobs import Job, reads, writes
from dlcore.backends.cpu.target import PANEL
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import MatMul


@dataclass(frozen=True)
class _Matrices(Algorithm):
    op: MatMul
    stack: int
    rows: int
    depth: int
    columns: int
    prepares: bool

    @property
    def _right(self) -> MatrixB:
        row_stride, column_stride = (1, self.depth) if self.op.transpose_b else (self.columns, 1)
        shape = self.stack, self.depth, self.columns
        return gemm.panels_of(evenly(row_stride), shape, column_stride, self.depth * self.columns)

    @property
    def prepared_size(self) -> int:
        return self._right.packed_size if self.prepares else 0

    @property
    def prepared_form(self) -> Hashable:
        return self.op

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return [gemm.pack(self._right, b, prepared)]

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        row_stride, depth_stride = (1, self.rows) if self.op.transpose_a else (self.depth, 1)
        product = Gemm(
            MatrixA(reads(a), evenly(row_stride), evenly(depth_stride), self.rows * self.depth),
            self._right.packed_in(reads(b)) if self.prepares else self._right._replace(data=reads(b)),
            MatrixC(writes(output), evenly(self.columns), self.rows * self.columns),
            self.rows,
        )
        if 0 < self.prepared_size <= 2 * gemm.CACHED_FLOATS and self.rows >= ROW_BLOCK // 2:
            return [product.by_rows(samples=_sequences(a) or self.rows)]
        return product.by_depth_or_blocks(_sequences(a) if self.op.transpose_a else 0)


def _sequences(a: Value) -> int:
    """How many sequences a matrix holds, if its rows are their steps. These chain with what made them."""
    whole = a.root
    return whole.shape[0] if (a.ndim, whole.ndim) == (2, 3) and whole.shape[2] == a.shape[1] else 0


def is_better_transposed(op: MatMul, a: Shape, b: Shape) -> bool:
    """Whether the weight gradient of a layer with few inputs should have its outputs as columns."""
    if len(a) != 2 or not op.transpose_a or op.transpose_b:
        return False
    (depth, rows), columns = a, b[1]
    return depth >= gemm.DEPTH_BLOCK and columns <= PANEL // 2 and rows >= PANEL


def algorithm(op: MatMul, a: Shape, b: Shape, inference: bool) -> Algorithm:
    rows, depth = a[:-3:-1] if op.transpose_a else a[-2:]
    columns = b[-2 if op.transpose_b else -1]
    prepares = len(a) == 2 and not op.transpose_a and (inference or rows >= 4 * ROW_BLOCK)
    return _Matrices(op, a[0] if len(a) == 3 else 1, rows, depth, columns, prepares)
