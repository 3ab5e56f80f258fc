"""Matrix products."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import prod

from dlcore.backends.cpu.lowering import gemm
from dlcore.backends.cpu.lowering.gemm import (
    ROW_BLOCK,
    BlockedGemm,
    CpuAlgorithm,
    MatrixA,
    MatrixB,
    MatrixC,
    evenly,
)
from dlcore.backends.cpu.lowering.jobs import Job, reads, writes
from dlcore.backends.cpu.target import PANEL
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import MatMul, MatMulStrides, MatrixStrides


@dataclass(frozen=True)
class _StridedGemm(CpuAlgorithm):
    """Runs a `MatMul` on the GEMM kernel, with one group for each matrix of the batch."""

    strides: MatMulStrides
    prepacks: bool

    @property
    def _b(self) -> MatrixB:
        batch, _, k, n, _, b, _ = self.strides
        (row_stride, column_stride), (group_stride, outer_stride) = _steps(b), _batch_steps(b)
        panels = gemm.panels_of(evenly(row_stride), (prod(batch), k, n), column_stride, group_stride)
        return panels._replace(inner_groups=batch[1], outer_stride=outer_stride) if batch[1:] else panels

    @property
    def prepared_size(self) -> int:
        return self._b.packed_size if self.prepacks else 0

    @property
    def prepared_form(self) -> Hashable:
        return self.strides.k, self.strides.n, self.strides.b

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return [gemm.pack(self._b, b, prepared, source_offset=self.strides.b.offset)]

    def apply(self, a: Value, b: Value, output: Value) -> list[Job]:
        batch, m, k, n, a_at, b_at, c_at = self.strides
        samples = _samples(batch, a)

        def goes_by_sample(x: Value, place: MatrixStrides) -> bool:
            return bool(batch) and place.batch_strides[0] * batch[0] == x.size

        a_ref = reads(a, goes_by_sample(a, a_at), a_at.offset)
        b_ref = reads(b, goes_by_sample(b, b_at), 0 if self.prepacks else b_at.offset)
        c_ref = writes(output, goes_by_sample(output, c_at))
        blocked = BlockedGemm(
            MatrixA(a_ref, evenly(_steps(a_at)[0]), evenly(_steps(a_at)[1]), *_batch_steps(a_at)),
            self._b.packed_in(b_ref) if self.prepacks else self._b._replace(data=b_ref),
            MatrixC(c_ref, evenly(c_at.row_stride), *_batch_steps(c_at)),
            m,
        )
        if batch:
            return blocked.split_k_or_by_blocks() if blocked.suits_split_k else [blocked.by_blocks(samples)]
        # Only a whole buffer can be cut into samples.
        sequences = _sequences(a, a_at.row_stride) if a.size == m * k else 0
        if 0 < self.prepared_size <= 2 * gemm.CACHED_FLOATS and m >= ROW_BLOCK // 2:
            return [blocked.by_rows(samples=sequences or (m if a.size == m * k else 0))]
        sums_over_rows = a_at.transposed and not b_at.transposed and b.size == k * n
        return blocked.split_k_or_by_blocks(sequences if sums_over_rows else 0)


def _steps(matrix: MatrixStrides) -> tuple[int, int]:
    """Returns the strides between an operand's rows, and between its columns."""
    return (1, matrix.row_stride) if matrix.transposed else (matrix.row_stride, 1)


def _batch_steps(matrix: MatrixStrides) -> tuple[int, int]:
    """Returns the strides of the inner batch axis, and of the outer one."""
    outer, inner = (0, 0, *matrix.batch_strides)[-2:]
    return inner, outer


def _samples(batch: Shape, a: Value) -> int:
    """Guesses how many samples a batch of matrices holds, so that the product chains with its neighbours."""
    if len(batch) == 1 and a.root.ndim > 2 and batch[0] % a.root.shape[0] == 0:
        return a.root.shape[0]
    return batch[0] if batch else 0


def _sequences(a: Value, row_length: int) -> int:
    """Counts the sequences in a matrix whose rows are their steps, so that it chains with what made them."""
    whole = a.root
    return whole.shape[0] if whole.ndim > 2 and prod(whole.shape[1:]) % row_length == 0 else 0


def is_better_transposed(op: MatMul, a: Shape, b: Shape) -> bool:
    """Whether the weight gradient of a layer with few inputs should have its outputs as columns."""
    if len(a) != 2 or not op.transpose_a or op.transpose_b:
        return False
    (k, m), n = a, b[1]
    return k >= gemm.K_BLOCK and n <= PANEL // 2 and m >= PANEL


def algorithm(op: MatMul, a: Shape, b: Shape, inference: bool) -> CpuAlgorithm:
    strides = op.strides_for(a, b)
    is_reused = inference or strides.m >= 4 * ROW_BLOCK
    return _StridedGemm(strides, not strides.batch and not strides.a.transposed and is_reused)
