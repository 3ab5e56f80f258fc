"""Matrix products."""

from dataclasses import dataclass
from typing import Any

from dlcore.backends.cpu.jobs import Job, reads, writes
from dlcore.backends.cpu.plans import products
from dlcore.backends.cpu.plans.products import Algorithm, Panels, Product, Splitter, evenly
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import MatMul


@dataclass(frozen=True)
class _Matrices:
    op: MatMul
    stack: int
    rows: int
    depth: int
    columns: int
    prepares: bool

    def _b(self, data: Any) -> Panels:
        row_stride, column_stride = (1, self.depth) if self.op.transpose_b else (self.columns, 1)
        return products.panels_of(
            data, evenly(row_stride), self.columns, column_stride, self.depth * self.columns
        )

    @property
    def prepared_size(self) -> int:
        return products.packed_size(self._b(0), self.depth, self.stack) if self.prepares else 0

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return [products.pack(self._b(reads(b)), self.depth, self.stack, writes(prepared))]

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        panels = products.as_packed(self._b(0), reads(b), self.depth) if self.prepares else self._b(reads(b))
        row_stride, depth_stride = (1, self.rows) if self.op.transpose_a else (self.depth, 1)
        product = Product(
            *(reads(a), evenly(row_stride), evenly(depth_stride), self.rows * self.depth),
            panels,
            *(writes(output), evenly(self.columns), self.rows * self.columns),
            *(self.rows, self.depth, self.stack * panels.per_group),
        )
        is_plain = self.stack == 1 and not self.op.transpose_a
        b_is_small = self.depth * self.columns <= 2 * products.CACHED_FLOATS
        if is_plain and b_is_small and self.prepares and self.rows >= products.ROW_BLOCK // 2:
            return [Splitter(product, samples=self.rows).by_rows()]
        return Splitter(product).jobs()


def choose(op: MatMul, a: Shape, b: Shape, inference: bool) -> Algorithm:
    rows, depth = a[:-3:-1] if op.transpose_a else a[-2:]
    columns = b[-2 if op.transpose_b else -1]
    prepares = len(a) == 2 and (inference or (rows >= 4 * products.ROW_BLOCK and not op.transpose_a))
    return _Matrices(op, a[0] if len(a) == 3 else 1, rows, depth, columns, prepares)
